"""The dataset raises, or its samples do not collate."""

import collections
import dataclasses
import importlib
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.faults.kit import (
    BAD,
    INDICES,
    LARGE,
    Made,
    Samples,
    Stream,
    assert_says,
    assert_whole,
    error_of,
    indices_in,
    loader_of,
    outcomes,
    printed,
    sample,
    shown,
    slow_but,
)

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
Pair = collections.namedtuple("Pair", "image label")


class DecodeError(Exception):
    pass


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(path, line)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


class Unprintable(Exception):
    def __str__(self):
        raise NotImplementedError


def raising(kind, *arguments):
    def read_the_file():
        raise kind(*arguments)

    return read_the_file


def torch_loader(dataset, workers, **options):
    if not isinstance(dataset, data.IterableDataset):
        options["sampler"] = INDICES
    return data.DataLoader(dataset, 4, num_workers=workers, **options)


def summary(loader):
    return [type(got) if isinstance(got, Exception) else indices_in([got]) for got in outcomes(loader)]


ERRORS = {
    "ValueError": (ValueError, "damaged"),
    "no arguments": (AssertionError,),
    "KeyError": (KeyError, "label"),
    "IndexError": (IndexError, "past the end"),
    "FileNotFoundError": (FileNotFoundError, 2, "No such file or directory", "cat.jpg"),
    "UnicodeDecodeError": (UnicodeDecodeError, "utf-8", b"\xff", 0, 1, "invalid start byte"),
    "MemoryError": (MemoryError,),
    "the user's": (DecodeError, "damaged"),
    "two arguments": (TwoArguments, "labels.csv", 7),
    "frozen": (Frozen, "damaged"),
    "very long": (ValueError, "x" * 1_000_000),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "name", slow_but(["ValueError", "KeyError", "FileNotFoundError", "two arguments", "frozen"], ERRORS)
)
def test_an_error_keeps_torchs_type_and_its_traceback_and_gains_the_index(name, workers):
    dataset = Samples(raising(*ERRORS[name]))
    theirs, ours = outcomes(torch_loader(dataset, workers))[3], outcomes(loader_of(dataset, workers))[3]
    assert type(ours) is type(theirs), shown(ours)
    assert_says("".join(traceback.format_exception(type(ours), ours, ours.__traceback__)), "in read_the_file")
    assert_says(ours, f"index {BAD}")


@with_and_without_workers
def test_an_error_that_cannot_be_printed_keeps_its_type(workers):
    error_of(loader_of(Samples(raising(Unprintable)), workers), Unprintable)


def test_without_workers_the_loop_gets_the_very_exception():
    error = FileNotFoundError(2, "No such file or directory", "cat.jpg")

    def fail():
        raise error

    assert error_of(loader_of(Samples(fail), 0), FileNotFoundError) is error
    assert (error.errno, error.filename) == (2, "cat.jpg")
    error.__traceback__ = None


class Batched(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@with_and_without_workers
def test_the_index_is_named_however_samples_are_asked_for(workers):
    dataset = Samples(raising(DecodeError, "damaged"))
    loaders = [
        loader_of(dataset, workers, batch_size=None),
        loader_of(dataset, workers, collate_fn=list),
        loader_of(data.Subset(dataset, range(len(dataset))), workers),
        loader_of(data.ConcatDataset([dataset, dataset]), workers),
        loader_of(Batched(dataset.fault), workers),
        loader_of(Samples(), workers, collate_fn=lambda rows: [dataset[int(row[0])] for row in rows]),
    ]
    for loader in loaders:
        assert_says(error_of(loader, DecodeError), BAD)
    by_name = loader_of(Samples(dataset.fault, at="cat.jpg"), workers, sampler=["cat.jpg"])
    assert_says(error_of(by_name, DecodeError), "'cat.jpg'")
    assert_says(error_of(loader_of(data.TensorDataset(torch.zeros(BAD, 2)), workers), IndexError), f"index {BAD}")


@with_and_without_workers
@pytest.mark.parametrize(
    "style", slow_but(["map", "iterable"], ["map", "iterable", "ragged", "collate_fn", "worker_init_fn"])
)
def test_after_an_error_the_loop_goes_on_as_torchs_does(style, workers):
    def picky(rows):
        return data.default_collate([failing[int(row[0])] for row in rows])

    failing = Samples(raising(DecodeError), size=LARGE)
    dataset, options = {
        "map": (failing, {}),
        "iterable": (Stream(failing), {}),
        "ragged": (Samples(lambda: torch.zeros(3), size=LARGE), {}),
        "collate_fn": (Samples(), {"collate_fn": picky}),
        "worker_init_fn": (Samples(), {"worker_init_fn": lambda worker: failing[BAD + worker]}),
    }[style]

    ours, theirs = (summary(make(dataset, workers, **options)) for make in (loader_of, torch_loader))
    assert ours == theirs, (ours, theirs)


@with_and_without_workers
def test_an_error_in_the_sampler_costs_no_more_batches_than_with_torch(workers):
    class Failing:
        def __iter__(self):
            yield from INDICES
            raise DecodeError

    theirs = summary(data.DataLoader(Samples(), 4, sampler=Failing(), num_workers=workers))
    ours = summary(loader_of(Samples(), workers, sampler=Failing()))
    assert ours == theirs, (ours, theirs)


def holds_a_lock():
    raise DecodeError("damaged", threading.Lock())


def of_a_local_class():
    class LocalError(ValueError):
        pass

    raise LocalError("damaged")


def of_a_module_that_only_the_worker_has():
    Path("codec.py").write_text("class CodecError(ValueError): pass")
    sys.path.append(str(Path.cwd()))
    raise importlib.import_module("codec").CodecError("damaged")


@pytest.mark.parametrize(
    ("fault", "kind", "name"),
    [
        (holds_a_lock, DecodeError, "DecodeError"),
        (of_a_local_class, ValueError, "LocalError"),
        (of_a_module_that_only_the_worker_has, Exception, "CodecError"),
    ],
)
def test_an_exception_that_cannot_be_pickled_still_arrives(fault, kind, name):
    got = outcomes(loader_of(Samples(fault)))
    error = got.pop(3)
    assert isinstance(error, kind), shown(error)
    assert_says(error, name, "damaged", f"index {BAD}", f"in {fault.__name__}")
    assert_whole(got, [index for index in INDICES if index // 4 != BAD // 4])
    assert not printed()


class Exhausted(StopIteration):
    pass


@with_and_without_workers
@pytest.mark.parametrize("source", ["__getitem__", "subclass", "__getitems__", "unbatched", "collate_fn"])
def test_stop_iteration_from_a_map_style_dataset_is_a_chained_runtime_error(source, workers):
    stopping = Samples(lambda: next(iter(())))
    dataset, options = {
        "__getitem__": (stopping, {}),
        "subclass": (Samples(raising(Exhausted)), {}),
        "__getitems__": (Batched(stopping.fault), {}),
        "unbatched": (stopping, {"batch_size": None}),
        "collate_fn": (Samples(), {"collate_fn": lambda rows: [stopping[int(row[0])] for row in rows]}),
    }[source]
    loader = loader_of(dataset, workers, **options)
    got = outcomes(loader)
    assert len(got) == len(loader), f"the epoch ended after {len(got)} batches"
    (error,) = [item for item in got if isinstance(item, Exception)]
    assert type(error) is RuntimeError
    assert isinstance(error.__cause__, StopIteration)
    assert_says(error, "StopIteration")
    assert_says(shown(error) + shown(error.__cause__), BAD)


@pytest.mark.parametrize("dataset", [Samples(), Stream(Samples())], ids=["map", "iterable"])
def test_stop_iteration_from_worker_init_fn_does_not_pass_for_an_empty_epoch(dataset):
    error = error_of(loader_of(dataset, worker_init_fn=lambda worker: next(iter(()))), RuntimeError)
    assert isinstance(error.__cause__, StopIteration)


def odd_one(usual, odd, at=BAD):
    return Made(lambda index: odd if index == at else usual)


image, other = torch.zeros(3, 5), torch.zeros(3, 7)
MISMATCHES = {
    "tensors": (image, other, ["[3, 5]", "[3, 7]"]),
    "large tensors": (sample(0, LARGE), sample(0, LARGE + 1), [LARGE, LARGE + 1]),
    "dimensions": (image, image[0], ["[3, 5]", "[5]"]),
    "same size": (image, image.T, ["[3, 5]", "[5, 3]"]),
    "arrays": (np.zeros((3, 5)), np.zeros((3, 7)), ["[3, 5]", "[3, 7]"]),
    "array rows": (np.zeros((3, 5)), np.zeros((2, 5)), ["[3, 5]", "[2, 5]"]),
    "in a dict": ({"id": 1, "image": image}, {"id": 1, "image": other}, ["['image']", "[3, 5]", "[3, 7]"]),
    "deep": ({"a": [0, {"b": image}]}, {"a": [0, {"b": other}]}, ["['a'][1]['b']", "[3, 5]", "[3, 7]"]),
    "namedtuple": (Pair(image, 1), Pair(other, 1), [".image", "[3, 5]", "[3, 7]"]),
    "None sample": ({"image": image}, None, ["None", "dict"]),
    "None tensor": ({"mask": image}, {"mask": None}, ["['mask']", "None", "Tensor"]),
    "None number": ((image, 1), (image, None), ["[1]", "None", "int"]),
    "text for a number": ({"label": 1}, {"label": "cat"}, ["['label']", "str", "int"]),
    "missing key": ({"a": {"boxes": image, "id": 1}}, {"a": {"id": 1}}, ["['a']", "'boxes'"]),
    "list lengths": ({"tokens": [1, 2, 3]}, {"tokens": [1, 2]}, ["['tokens']", "3 items", "2 items"]),
    "behind a harmless mix": (
        {"label": 1, "image": image},
        {"label": torch.tensor(1), "image": other},
        ["['image']", "[3, 5]", "[3, 7]"],
    ),
}
USUAL = ["large tensors", "array rows", "deep", "None tensor", "missing key", "behind a harmless mix"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", slow_but(USUAL, MISMATCHES))
def test_samples_that_do_not_collate_are_named(name, workers):
    usual, odd, parts = MISMATCHES[name]
    dataset = odd_one(usual, odd)
    theirs = outcomes(torch_loader(dataset, workers))[3]
    ours = outcomes(loader_of(dataset, workers))[3]
    assert type(ours) is type(theirs), shown(ours)
    assert_says(ours, "index 112", f"index {BAD}", *parts)


@with_and_without_workers
def test_the_odd_sample_may_come_first(workers):
    dataset = odd_one({"mask": image}, {"mask": None}, at=112)
    assert_says(error_of(loader_of(dataset, workers), TypeError), "['mask']", "None", "index 112")


@with_and_without_workers
@pytest.mark.parametrize(("value", "kind"), [(Path("cat.jpg"), "PosixPath"), (np.array(["cat.jpg"]), "<U7")])
def test_a_field_that_no_sample_could_stack_is_named(value, kind, workers):
    dataset = Made(lambda index: {"image": image, "path": value})
    assert_says(error_of(loader_of(dataset, workers), TypeError), "['path']", kind, "100")


@with_and_without_workers
def test_a_mismatch_is_named_under_a_collate_fn_that_calls_default_collate(workers):
    dataset = odd_one({"image": image}, {"image": other})
    loader = loader_of(dataset, workers, collate_fn=lambda rows: data.default_collate(rows))
    assert_says(error_of(loader, RuntimeError), "['image']", "[3, 5]", "[3, 7]", BAD)


@with_and_without_workers
def test_a_mismatch_in_an_iterable_dataset_is_named_by_position(workers):
    loader = loader_of(Stream(odd_one({"image": image}, {"image": other})), workers)
    assert_says(error_of(loader, RuntimeError), "['image']", "[3, 5]", "[3, 7]", "position 1")
