"""What cannot travel between processes: in a batch, in an index, or in the dataset under spawn and forkserver."""

import dataclasses
import functools
import multiprocessing
import pickle
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.faults.kit import (
    BAD,
    INDICES,
    Made,
    Samples,
    assert_says,
    assert_whole,
    error_of,
    loader_of,
    outcomes,
    printed,
    sample,
    shown,
    slow_but,
)
from tests.support import python


@dataclasses.dataclass
class Record:
    image: object
    handle: object


class Refuses:
    def __reduce__(self):
        raise ValueError("not for sending")


class CannotBeRebuilt:
    def __reduce__(self):
        return int, ("not a number",)


def local_object():
    class Local:
        pass

    return Local()


def nest(value, levels):
    for _ in range(levels):
        value = [value]
    return value


UNPICKLABLE = {
    "lambda": (lambda: {"decode": lambda: None}, "['decode']", "function"),
    "lock": (lambda: {"meta": [1, {"lock": threading.Lock()}]}, "['meta'][1]['lock']", "lock"),
    "generator": (lambda: {"frames": (frame for frame in "ab")}, "['frames']", "generator"),
    "open file": (lambda: {"file": sys.stdin}, "['file']", "TextIOWrapper"),
    "module": (lambda: {"backend": np}, "['backend']", "module"),
    "local class": (lambda: {"meta": local_object()}, "['meta']", "Local"),
    "dataclass field": (lambda: Record(sample(0), threading.Lock()), ".handle", "lock"),
    "own __reduce__": (lambda: {"meta": Refuses()}, "['meta']", "Refuses"),
    "in an object array": (lambda: {"meta": np.array([threading.Lock()])}, "['meta']", "lock"),
    "in a set": (lambda: {"meta": {threading.Lock()}}, "['meta']", "lock"),
    "tensor with a graph": (lambda: {"loss": torch.ones(2, requires_grad=True) * 2}, "['loss']", "Tensor"),
    "deep": (lambda: {"meta": nest(threading.Lock(), 30)}, "['meta'][0][0]", "lock"),
}


def assert_the_rest_is_whole(got):
    assert_whole(got, [index for index in INDICES if index // 4 != BAD // 4])


@pytest.mark.parametrize("name", slow_but(["lambda", "lock", "dataclass field", "tensor with a graph"], UNPICKLABLE))
def test_a_batch_that_cannot_be_pickled_raises_naming_the_field(name):
    make, path, kind = UNPICKLABLE[name]
    got = outcomes(loader_of(Samples(make), 1, collate_fn=list))
    assert_says(got.pop(3), f"batch[1]{path}", kind)
    assert_the_rest_is_whole(got)
    assert not printed()


def test_a_batch_that_cannot_be_unpickled_raises_at_its_turn():
    got = outcomes(loader_of(Samples(CannotBeRebuilt), collate_fn=list))
    assert_says(got.pop(3), "ValueError", "not a number")
    assert_the_rest_is_whole(got)


@pytest.mark.parametrize("position", [0, 20])
def test_an_index_that_cannot_be_pickled_raises(position):
    indices = list(INDICES)
    indices[position] = threading.Lock()
    assert_says(error_of(loader_of(Samples(), sampler=indices), TypeError), "lock")


def containing_itself(times=1):
    value = []
    value += [value] * times
    return value


class Endless:
    def __reduce__(self):
        return list, (Endless(),)


@pytest.mark.parametrize(
    ("make", "collate_fn", "workers"),
    [
        pytest.param(containing_itself, None, 0, id="collated, no workers"),
        pytest.param(containing_itself, None, 1, id="collated"),
        pytest.param(functools.partial(nest, 0, 100_000), list, 1, id="pickled"),
        pytest.param(Endless, list, 1, id="made as it is pickled"),
    ],
)
def test_a_batch_nested_without_end_is_a_recursion_error(make, collate_fn, workers):
    dataset = Made(lambda index: make() if index // 4 == BAD // 4 else sample(index))
    got = outcomes(loader_of(dataset, workers, collate_fn=collate_fn))
    error = got.pop(3)
    assert type(error) is RecursionError, shown(error)
    assert_the_rest_is_whole(got)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_only_refers_to_itself_is_delivered(workers):
    (batch,) = loader_of(Samples(), workers, sampler=[0], collate_fn=lambda rows: containing_itself(50))
    assert batch[49] is batch


def context_of(method):
    # One import of torch then serves every worker.
    multiprocessing.set_forkserver_preload(["devloader.loader", __name__])
    return method


def local_dataset():
    class Local(Samples):
        pass

    return Local()


class Composed(Samples):
    def __init__(self, *steps):
        super().__init__()
        self.transform = types.SimpleNamespace(steps=list(steps))


NOT_SHIPPABLE = {
    "local class": (lambda: (local_dataset(), {}), ["dataset", "Local"]),
    "lambda in the dataset": (lambda: (Composed(abs, lambda x: x), {}), ["dataset.transform.steps[1]", "<lambda>"]),
    "lock in the dataset": (lambda: (Composed(threading.Lock()), {}), ["dataset.transform.steps[0]", "lock"]),
    "collate_fn": (lambda: (Samples(), {"collate_fn": lambda rows: rows}), ["collate_fn", "<lambda>"]),
    "worker_init_fn": (lambda: (Samples(), {"worker_init_fn": lambda worker: None}), ["worker_init_fn", "<lambda>"]),
    "own __reduce__": (lambda: (Composed(Refuses()), {}), ["dataset.transform.steps[0]", "Refuses"]),
}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("name", NOT_SHIPPABLE)
def test_what_cannot_be_sent_to_a_new_worker_is_named(name, method):
    make, parts = NOT_SHIPPABLE[name]
    dataset, options = make()
    with pytest.raises((AttributeError, TypeError, ValueError, pickle.PicklingError)) as theirs:
        pickle.dumps((dataset, options))
    error = error_of(loader_of(dataset, multiprocessing_context=method, **options), theirs.type)
    assert_says(error, *parts, repr(method), "top level")


@pytest.mark.parametrize("method", slow_but(["forkserver"], ["spawn", "forkserver"]))
def test_a_notebooks_class_or_function_is_named(method):
    notebook = sys.modules["__main__"] = types.ModuleType("__main__")
    notebook.Samples = Samples
    exec("class Cats(Samples): pass\ndef pad(rows): return rows", vars(notebook))
    padded = notebook.Cats()
    padded.padding = bytes(1 << 20)  # more than a pipe holds: torch waits for ever to write it
    for dataset, collate_fn, name in [
        (notebook.Cats(), None, "Cats"),
        (padded, None, "Cats"),
        (Samples(), notebook.pad, "pad"),
    ]:
        loader = loader_of(dataset, 1, collate_fn=collate_fn, multiprocessing_context=context_of(method))
        assert_says(error_of(loader, RuntimeError), name, repr(method), "Move it into a module")
    assert_whole(loader_of(Samples(), 1, multiprocessing_context=method))


UNGUARDED = """
import sys, devloader
try:
    print(list(devloader.DataLoader(list(range(100_000)), num_workers=1, multiprocessing_context=sys.argv[1])))
except RuntimeError as error:
    if __name__ != "__main__":
        raise
    print(error)
"""


@pytest.mark.parametrize("method", slow_but(["spawn"], ["spawn", "forkserver"]))
def test_a_script_without_a_main_guard_is_told_so(method):
    Path("train.py").write_text(UNGUARDED)
    result = python("train.py", method, cwd=Path.cwd())
    assert result.returncode == 0, result.stderr
    assert_says(result.stdout, repr(method), 'if __name__ == "__main__":')
