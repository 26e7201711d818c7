"""Iterators that are dropped, shared between threads, nested or inherited."""

import gc
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.faults.kit import (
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
    mark,
    printed,
    slow_but,
    wait_for,
)
from tests.faults.leftovers import Census, descriptors, resident_bytes, shared_mappings, wait_until, workers
from tests.faults.processes import in_a_forked_child, on_a_thread

either_life = pytest.mark.parametrize("persistent", [False, True], ids=["fresh", "persistent"])
slow = pytest.mark.slow


@pytest.mark.parametrize("iterable", slow_but([False], [False, True]), ids=["map", "iterable"])
@pytest.mark.parametrize(
    ("num_workers", "persistent", "epochs"),
    [
        (0, False, 200),
        (2, True, 150),
        (2, False, 6),
        pytest.param(0, False, 20_000, marks=slow),
        pytest.param(2, True, 5000, marks=slow),
        pytest.param(1, False, 1000, marks=slow),
    ],
)
def test_break_in_every_epoch(num_workers, persistent, epochs, iterable):
    dataset = Samples(size=LARGE // 4)
    loader = loader_of(Stream(dataset) if iterable else dataset, num_workers, persistent_workers=persistent)
    for epoch in range(epochs):
        for number, batch in enumerate(loader):
            assert_whole([batch], INDICES[4 * number : 4 * number + 4])
            if number == epoch % 6:
                break
        if epoch == epochs // 4:
            resident = resident_bytes()
        # Six batches make an epoch, so nothing needs more than a few of anything for each.
        assert len(descriptors()) < 40
    assert len(shared_mappings()) < 40
    assert len(workers()) == (num_workers if persistent else 0)
    assert resident_bytes() - resident < 16 << 20
    assert not printed()


def test_workers_end_with_the_last_reference_and_need_no_collection():
    gc.disable()
    before = Census.take()
    for persistent in (False, True):
        next(iter(loader_of(Samples(size=LARGE), persistent_workers=persistent)))
        assert Census.take() == before, Census.take() - before


def test_no_thread_outlives_a_loader_without_workers():
    before = Census.take(every_thread=True)
    assert_whole(loader_of(Samples(), 0))
    next(iter(loader_of(Samples(), 0)))
    before.assert_restored(every_thread=True)


def abandon_in_a_cycle(persistent):
    loader = loader_of(Samples(size=LARGE), persistent_workers=persistent)
    loader.batches = iter(loader)
    loader.itself = loader
    return next(loader.batches)


@either_life
@pytest.mark.parametrize("thread", ["main", "other"])
def test_a_loader_dropped_by_the_garbage_collector(thread, persistent):
    gc.disable()
    kept = abandon_in_a_cycle(persistent)
    assert len(workers()) == 2
    gc.collect() if thread == "main" else on_a_thread(gc.collect)
    assert not workers()
    assert_whole([kept], INDICES[:4])
    assert not printed()


@pytest.mark.parametrize("rounds", [4, pytest.param(300, marks=slow)])
def test_the_collector_may_strike_inside_another_loaders_work(rounds):
    loader = loader_of(Samples(size=LARGE), persistent_workers=True)
    for number in range(rounds):
        gc.disable()
        gc.collect()
        kept = abandon_in_a_cycle(persistent=number % 2 == 0)
        gc.set_threshold(gc.get_count()[0] + 1 + number * 7 % 60)
        gc.enable()
        assert_whole(list(loader))
        assert_whole([kept], INDICES[:4])
    assert not printed()


def test_garbage_inherited_by_a_worker_does_not_stop_another_loader():
    gc.disable()
    loader = loader_of(Samples(size=LARGE), persistent_workers=True)
    batches = iter(loader)

    def drop_and_collect(worker):
        nonlocal loader, batches
        loader = batches = None
        gc.unfreeze()
        gc.collect(1)

    assert_whole(loader_of(Samples(), worker_init_fn=drop_and_collect))
    assert_whole(batches)
    assert not printed()


@either_life
def test_an_iterator_made_in_a_thread_outlives_that_thread(persistent):
    loader = loader_of(Samples(size=LARGE), persistent_workers=persistent)
    batches, thread = on_a_thread(lambda: (iter(loader), threading.get_native_id()))
    assert wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread}"))
    assert_whole([on_a_thread(batches.__next__), *batches])
    assert_whole(loader)


def test_several_loaders_and_several_iterators_of_one_at_once():
    small, large = loader_of(Samples()), loader_of(Samples(size=LARGE))
    others = [loader_of(Stream(Samples(size=2 * LARGE)), persistent_workers=True), loader_of(Samples(size=LARGE), 0)]
    for _ in range(2):
        for batches in zip(*zip(small, large, large, *others)):
            assert_whole(batches)


@pytest.mark.parametrize("epochs", [2, pytest.param(150, marks=slow)])
def test_loaders_on_several_threads_at_once(epochs):
    def train(number):
        loader = loader_of(Samples(size=LARGE + number), 1, persistent_workers=number == 0)
        for _ in range(epochs):
            assert_whole(list(loader))
            next(iter(loader))

    assert_whole(loader_of(Samples()))  # a fork in the middle of another thread's import is nobody's to mend
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(train, range(3)))
    assert not printed()


def from_an_inner_loader(num_workers):
    def load(index):
        (batch,) = loader_of(Samples(size=LARGE), num_workers, sampler=[index, 0])
        return batch[0]

    return Made(load)


def allow_children(worker):
    multiprocessing.current_process().daemon = False


@pytest.mark.parametrize(("outer", "inner"), [(0, 1), (2, 0), (2, 1)])
def test_a_loader_inside_anothers_dataset(outer, inner):
    loader = loader_of(from_an_inner_loader(inner), outer, sampler=INDICES[:8], worker_init_fn=allow_children)
    assert_whole(list(loader), INDICES[:8])
    assert not printed()


def test_a_loader_inside_anothers_collate_fn():
    def rebatch(rows):
        return list(loader_of(rows, 0, sampler=range(4), batch_size=2))

    assert_whole(half for halves in list(loader_of(Samples(size=LARGE), collate_fn=rebatch)) for half in halves)


def test_workers_inside_a_worker_are_refused_as_with_torch():
    assert_says(error_of(loader_of(from_an_inner_loader(1)), AssertionError), "daemonic processes")


@pytest.mark.parametrize("persistent", slow_but([True], [False, True]))
@pytest.mark.parametrize("deed", ["nothing", "drop", "own loader", "same loader", "same iterator"])
def test_a_forked_child_leaves_the_parents_epoch_alone(deed, persistent):
    loader = loader_of(Samples(size=LARGE), persistent_workers=persistent)
    batches = iter(loader)
    first = next(batches)

    def child():
        nonlocal loader, batches
        if deed == "drop":
            loader = batches = None
            gc.collect()
        elif deed == "own loader":
            assert_whole(loader_of(Samples(size=LARGE)))
        elif deed == "same loader":
            assert_whole(loader)
        elif deed == "same iterator":
            with pytest.raises(RuntimeError, match="forked"):
                next(batches)
        assert_whole([first], INDICES[:4])

    in_a_forked_child(child)()
    assert_whole([first, *batches])
    assert_whole(loader)
    assert not printed()


def test_a_batch_that_a_child_inherited_stays_as_it_was_on_both_sides():
    loader = loader_of(Samples(size=LARGE), persistent_workers=True)
    read, written, *_ = loader

    def child():
        written.zero_()
        mark("written")
        wait_for("reused")
        assert_whole([read], INDICES[:4])

    finish = in_a_forked_child(child)
    wait_for("written")
    assert_whole([written], INDICES[4:8])
    read.copy_(torch.ones(()))
    read = written = None
    for _ in range(3):
        assert indices_in(loader) == list(INDICES)
    mark("reused")
    finish()
