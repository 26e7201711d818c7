"""The same batches as the installed torch, for drawn data and drawn arguments."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

import devloader
from tests.engine import recipes
from tests.engine.oracle import Made, assert_same, outcomes, unchanged

pytestmark = [
    pytest.mark.parametrize("effort", [1, pytest.param(20, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]
# A fork costs more than a batch, so a loader with workers gets many recipes at once.
runs = pytest.mark.parametrize(("workers", "examples", "at_once"), [(0, 120, 1), (1, 10, 12)], ids=["main", "worker"])


def check(examples, test, *strategies):
    # No shrinking: at two forks a try it would run into the time limit, and hide the example.
    settings(max_examples=examples, phases=[Phase.generate])(given(*strategies)(test))()


def several(strategy, count):
    return st.lists(strategy, min_size=count, max_size=count)


def calls_default_collate(samples):
    return data.default_collate(samples)


@runs
def test_default_collation(effort, workers, examples, at_once):
    def test(drawn, collate_fn):
        indices = [[(recipe, i) for i in range(size)] for recipe, size in drawn]
        dataset = Made(lambda index: index[0].make(index[1]))
        assert_same(dataset, batch_sampler=indices, collate_fn=collate_fn, num_workers=workers, raises=True)

    drawn = several(st.tuples(recipes.samples, st.sampled_from([2, 1, 4, 23, 24])), at_once)
    check(effort * examples, test, drawn, st.sampled_from([None, None, calls_default_collate]))


def test_any_batch_crosses_from_a_worker(effort):
    def test(drawn, collate_fn):
        dataset = Made(lambda i: drawn[i].make(i), len(drawn))
        assert_same(dataset, batch_size=None, collate_fn=collate_fn, num_workers=1, raises=collate_fn is None)

    check(effort * 12, test, several(recipes.batches, 12), st.sampled_from([unchanged, unchanged, None]))


ROWS = 6
_index = st.integers(0, ROWS - 1)
_odd_index = st.one_of(
    st.integers(-ROWS - 1, ROWS),
    _index.map(np.int64),
    st.sampled_from([True, 1.0, None, 2**63, slice(1, 3), (0,), [0, 1]]),
)
_index_lists = st.one_of(
    st.lists(_index, min_size=1, max_size=9),
    st.lists(_index | _odd_index, max_size=3),
    st.lists(_index, min_size=1, max_size=3).map(tuple),
    st.lists(_index, min_size=1, max_size=3).map(np.array),
)
_subsets = st.one_of(
    st.builds(
        lambda kind, rows: kind(rows),
        st.sampled_from([list, tuple, np.array, torch.tensor]),
        several(st.integers(-1, ROWS - 1), ROWS),
    ),
    st.just(range(ROWS)[::-1]),
)


@pytest.mark.parametrize(("workers", "examples"), [(0, 50), (1, 8)], ids=["main", "worker"])
def test_rows_of_a_tensor_dataset(effort, workers, examples):
    def test(columns, subsets, indices):
        dataset = data.TensorDataset(*(column.make(0) for column in columns))
        for subset in subsets:
            dataset = data.Subset(dataset, subset)
        assert_same(dataset, batch_sampler=indices, num_workers=workers, raises=True)

    column = recipes.tensors(
        recipes.shapes.map(lambda shape: (ROWS, *shape)), [None] * 6 + ["requires_grad", "subclass"]
    )
    columns = st.lists(column, min_size=1, max_size=2)
    check(effort * examples, test, columns, st.lists(_subsets, max_size=2), several(_index_lists, 8))


def draws(i):
    info = data.get_worker_info()
    worker = (info.id, info.num_workers, str(info.seed)) if info else ()
    return i, torch.rand(2), random.random(), np.random.rand(), worker


class Stream(data.IterableDataset):
    """Each worker has a share of a different length."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = data.get_worker_info()
        return map(draws, range(self.length // (1 + 2 * info.id) if info else self.length))


class Batched(Made):
    def __getitems__(self, indices):
        return [self.make(-index) for index in indices]


class LazySampler(data.Sampler):
    """Draws each index from the global generator when it is asked for it, so asking early shows."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (torch.randint(100, ()).item() for _ in range(self.length))


def reseed(worker_id):
    random.seed(torch.initial_seed() + 7 * worker_id)


@st.composite
def loaders(draw):
    length, kind = draw(st.integers(0, 14)), draw(st.sampled_from(["map", "iterable", "getitems"]))
    dataset = Stream(length) if kind == "iterable" else (Made if kind == "map" else Batched)(draws, length)
    arguments = {"batch_size": draw(st.sampled_from([3, 1, None])), "num_workers": draw(st.sampled_from([2, 0, 1]))}
    optional = {"collate_fn": unchanged, "worker_init_fn": reseed, "generator": True}
    if arguments["batch_size"]:
        optional.update(drop_last=True)
    if kind != "iterable" and length:
        optional.update(draw(st.sampled_from([{"shuffle": True}, {"sampler": LazySampler(length)}])))
    if arguments["num_workers"]:
        optional.update(persistent_workers=True, prefetch_factor=draw(st.sampled_from([1, 4])), timeout=60)
    if arguments["num_workers"] < 2 and "in_order" in inspect.signature(data.DataLoader).parameters:
        optional.update(in_order=False)
    return dataset, {**arguments, **{name: value for name, value in optional.items() if draw(st.booleans())}}


def test_order_and_random_draws(effort):
    def run(kind, dataset, arguments, stops):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(3)
        if "generator" in arguments:
            arguments = {**arguments, "generator": torch.Generator().manual_seed(5)}
        loader, found = kind(dataset, **arguments), []
        for stop in stops:
            # The loop draws too, as dropout does.
            found.append(outcomes((batch, torch.rand(1)) for batch in itertools.islice(loader, stop)))
            # What persistent workers drew for the batches that an abandoned epoch left behind is a matter of timing.
            if stop is not None and arguments.get("persistent_workers"):
                break
        return found, torch.rand(1, generator=loader.generator).item(), random.random(), np.random.rand()

    def test(loader, stops):
        assert run(devloader.DataLoader, *loader, stops) == run(data.DataLoader, *loader, stops)

    check(effort * 16, test, loaders(), several(st.sampled_from([None, None, 2]), 2))
