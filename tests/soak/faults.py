"""The faults. Each takes a trial, makes something go wrong, and checks what the loop then sees.

Each returns a loader that must still give a whole epoch.
"""

import dataclasses
import errno
import functools
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import torch

import devloader
from tests.faults import limits
from tests.faults.interrupting import Interruption
from tests.faults.kit import (
    assert_says,
    die,
    error_of,
    mark,
    stuck_holding_the_gil,
    stuck_in_python,
    succeeds_or_says,
    wait_for,
)
from tests.faults.leftovers import descriptors, is_running, wait_until, workers
from tests.faults.processes import in_a_forked_child, on_a_thread, run_to_exit
from tests.soak.recipes import ARMED, Recipe

FAULTS = {}


def fault(weight, workers=(0, 1, 1, 2, 2, 2, 2, 3)):
    """`workers` is what num_workers is drawn from."""

    def register(function):
        FAULTS[function.__name__] = (function, weight, workers)
        return function

    return register


SOME = (1, 2, 2, 3)


def arm(trial, strike, **changes):
    trial.recipe = dataclasses.replace(trial.recipe, fault=strike, **changes)
    Path(ARMED).touch()
    return trial.recipe.loader()


def map_style(trial):
    return "sampler" if trial.recipe.source == "iterable" else trial.recipe.source


def forked(trial):
    """For a loader that a forked child runs. It could not use the fork server, which is its parent's."""
    trial.recipe = trial.recipe.but(multiprocessing_context="fork") if trial.recipe.num_workers else trial.recipe
    return trial.recipe.shortened()


def one_batch_fails(trial, strike, kind, *parts, **changes):
    """The error takes that batch's place, and those around it are whole."""
    loader = arm(trial, strike, source=map_style(trial), **changes)
    recipe, errors, numbers = trial.recipe, [], []
    batches = iter(loader)
    while len(numbers) + len(errors) < recipe.length and not (errors and len(numbers) > 24):
        try:
            batch = next(batches)
        except Exception as error:
            if errors or type(error) is not kind:
                raise
            assert_says(error, *parts)
            errors.append(len(numbers))
        else:
            numbers.append(trial.check(batch))
    assert errors, "no error was raised"
    numbers.insert(errors[0], recipe.target)
    trial.check_order(numbers)
    return loader


def throw(kind, sample):
    raise kind("injected")


def throw_unpicklable(sample):
    class LocalError(LookupError):
        pass

    raise LocalError("injected", threading.Lock())


def with_data(make, sample):
    if isinstance(sample, dict):
        return {**sample, "data": make()}
    return sample._replace(data=make()) if hasattr(sample, "_replace") else (sample[0], make())


def nested_without_end():
    return functools.reduce(lambda inner, _: [inner], range(50_000), [])


@fault(8)
def dataset_raises(trial):
    kind = trial.rng.choice([ValueError, KeyError, IndexError, OSError, MemoryError])
    return one_batch_fails(trial, functools.partial(throw, kind), kind, "injected", f"index {trial.recipe.bad_index}")


@fault(3, workers=SOME)
def unpicklable_exception(trial):
    return one_batch_fails(trial, throw_unpicklable, LookupError, "LocalError", "injected")


@fault(4)
def stop_iteration(trial):
    return one_batch_fails(trial, functools.partial(throw, StopIteration), RuntimeError, "StopIteration")


@fault(5)
def samples_do_not_collate(trial):
    for_none = AttributeError if trial.recipe.num_workers else TypeError  # as with torch
    odd, kind, part = trial.rng.choice([(type(None), for_none, "None"), (torch.Tensor, RuntimeError, "shape [0]")])
    strike, where = functools.partial(with_data, odd), f"index {trial.recipe.bad_index}"
    return one_batch_fails(trial, strike, kind, part, where, field="floats", collation="default")


@fault(4, workers=SOME)
def unpicklable_batch(trial):
    field = f"batch[{trial.recipe.batch_size - 1}]"
    strike = functools.partial(with_data, threading.Semaphore)
    return one_batch_fails(trial, strike, TypeError, field, "lock", collation="list")


@fault(1, workers=SOME)
def endless_batch(trial):
    return one_batch_fails(trial, functools.partial(with_data, nested_without_end), RecursionError, collation="list")


def end_process(how, sample):
    die(how) if isinstance(how, signal.Signals) else os._exit(how)


@fault(10, workers=SOME)
def worker_dies(trial):
    how = trial.rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, 0, 3])
    loader = arm(trial, functools.partial(end_process, how))
    error = error_of(trial.checking(loader), RuntimeError)
    sample = "iterable dataset" if trial.recipe.source == "iterable" else f"index {trial.recipe.bad_index}"
    assert_says(error, getattr(how, "name", f"status {how}"), sample)
    if how in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        assert_says(error, "in end_process")
    return loader


@fault(10, workers=SOME)
def worker_killed_at_any_moment(trial):
    others, loader = workers(), trial.recipe.loader()
    batches = trial.checking(iter(loader))
    victim = trial.rng.choice(sorted(workers() - others))
    for _ in islice(batches, min(trial.recipe.target, trial.recipe.length - 1)):
        pass
    with suppress(ProcessLookupError):  # one that has no more samples leaves
        os.kill(victim, signal.SIGKILL)
    assert wait_until(lambda: not is_running(victim))
    try:  # it may have sent all its batches already
        list(batches)
        next(iter(loader))
    except RuntimeError as error:
        assert_says(error, "SIGKILL", victim)
    return loader


def get_stuck(how, sample):
    how()
    return sample


@fault(2, workers=SOME)
def timeout(trial):
    healthy = trial.recipe
    trial.recipe = healthy.but(timeout=0.05, in_order=True, persistent_workers=False).shortened()
    batches = iter(arm(trial, functools.partial(get_stuck, stuck_in_python), source=map_style(trial)))
    numbers = []
    while len(numbers) < trial.recipe.length:
        try:
            numbers.append(trial.check(next(batches)))
        except RuntimeError as error:
            assert_says(error, "timed out")
            if "in stuck_in_python" in str(error):
                assert_says(error, f"index {trial.recipe.bad_index}")
                mark("released")
    trial.check_order(numbers)
    trial.recipe = healthy
    return healthy.loader()


def ctrl_c(trial, whole_group):
    if whole_group and trial.recipe.options.get("multiprocessing_context") == "forkserver":
        forked(trial)  # Ctrl-C would also end a fork server that is still starting, which multiprocessing cannot mend
    loader, kept = trial.recipe.loader(), []
    with Interruption.after(int(2 ** trial.rng.uniform(3, 12.5)), whole_group) as interruption:
        while interruption.stack is None:
            kept.append([])
            kept[-1].extend(islice(loader, 8))
    trial.note = f"Ctrl-C was pressed at\n{interruption.stack}"
    for batches in kept:
        trial.check_order([trial.check(batch) for batch in batches])
    return loader


@fault(8)
def ctrl_c_in_a_notebook(trial):
    return ctrl_c(trial, whole_group=False)


@fault(8)
def ctrl_c_in_a_terminal(trial):
    return ctrl_c(trial, whole_group=True)


@fault(6)
def break_in_every_epoch(trial):
    loader = trial.recipe.loader()
    for _ in range(20 if loader.persistent_workers else 2):
        list(islice(trial.checking(loader), trial.rng.randrange(8)))
    return loader


@fault(4)
def dropped_by_the_collector(trial):
    loader = trial.recipe.loader()
    loader.cycle = [loader, iter(loader)]
    trial.check(next(loader.cycle[1]))
    del loader
    if trial.rng.random() < 0.5:  # or whenever it next runs
        on_a_thread(gc.collect)
    return trial.recipe.loader()


@fault(3)
def iterator_from_an_ended_thread(trial):
    loader = trial.recipe.loader()
    list(islice(trial.checking(on_a_thread(loader.__iter__)), 24))
    return loader


@fault(3)
def several_loaders_at_once(trial):
    recipes = [forked(trial), Recipe.draw(trial.rng, 0, SOME), Recipe.draw(trial.rng, 0, [0, 1])]
    list(zip(*(trial.checking(recipe.loader(), recipe) for recipe in recipes)))
    return trial.recipe.loader()


def run_inner_loader(recipe, sample):
    assert [recipe.check(batch) for batch in recipe.loader()] == list(range(recipe.length))
    return sample


@fault(2)
def loader_inside_the_dataset(trial):
    return arm(trial, functools.partial(run_inner_loader, Recipe.draw(trial.rng, 0, workers=[0])))


@fault(4)
def forked_child(trial):
    def child():
        trial.check(first)
        trial.epoch(short.loader(), short)
        trial.check(first)

    short, loader = forked(trial), trial.recipe.loader()
    batches = iter(loader)
    first = next(batches)
    finish = in_a_forked_child(child)
    trial.check_order([trial.check(batch) for batch in [first, *islice(batches, 24)]])
    finish()
    return loader


@fault(3, workers=SOME)
def main_process_killed(trial):
    def main():
        list(arm(trial, functools.partial(get_stuck, stuck_holding_the_gil)))

    forked(trial)
    others = workers()
    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    wait_for("stuck")
    child.kill()
    child.join()
    assert wait_until(lambda: workers() <= others), "workers outlived their main process"
    return trial.recipe.loader()


@fault(1)
def exit_with_a_live_iterator(trial):
    def program():
        sys.modules["__main__"].batches = batches = iter(trial.recipe.loader())
        trial.check(next(batches))

    forked(trial)
    assert run_to_exit(program) == 0
    return trial.recipe.loader()


@fault(3, workers=SOME)
def few_descriptors(trial):
    recipe = trial.recipe.but(prefetch_factor=2).shortened(200)
    with limits.limit(resource.RLIMIT_NOFILE, len(descriptors()) + 48):
        kept = list(recipe.loader())
    trial.epoch(kept, recipe)
    return trial.recipe.loader()


def loads_or_says(trial, recipe, *choices):
    succeeds_or_says(lambda: trial.epoch(recipe.loader(), recipe), *choices)


def in_a_child(trial, scenario):
    """For a limit that cannot be lifted again."""

    def child():
        try:
            scenario(recipe)
        except pytest.skip.Exception as skip:
            Path("skipped").write_text(str(skip))

    recipe = forked(trial)
    in_a_forked_child(child)()
    return trial.recipe.loader()


@fault(3, workers=SOME)
def dev_shm_full(trial):
    def scenario(recipe):
        limits.own_dev_shm(1, full=True)
        trial.epoch(recipe.loader(), recipe)

    return in_a_child(trial, scenario)


@fault(3, workers=SOME)
def file_size_limit(trial):
    def scenario(recipe):
        limits.set_limit(resource.RLIMIT_FSIZE, nbytes)
        loads_or_says(trial, recipe, "ulimit -f")

    nbytes = int(2 ** trial.rng.uniform(13, 22))
    return in_a_child(trial, scenario)


@fault(2, workers=SOME)
def address_space_limit(trial):
    def scenario(recipe):
        limits.set_limit(resource.RLIMIT_AS, limits.address_space() + spare)
        loads_or_says(trial, recipe, "ulimit -v", "allocate memory", "MemoryError")

    spare = trial.rng.randint(4, 48) << 20
    return in_a_child(trial, scenario)


@fault(1, workers=SOME)
def no_memfd(trial):
    def scenario(recipe):
        limits.refuse_memfd(errno.ENOSYS)
        warnings.simplefilter("ignore", devloader.DevloaderWarning)
        trial.epoch(recipe.loader(), recipe)

    return in_a_child(trial, scenario)


@fault(1, workers=SOME)
def huge_indices_and_batches(trial):
    table = torch.arange(400_000).unsqueeze(1).expand(-1, 8)
    options = {**forked(trial).options, "in_order": True}
    loader = devloader.DataLoader(torch.utils.data.TensorDataset(table), 80_000, **options)
    assert torch.equal(torch.cat([batch for (batch,) in loader]), table)
    return trial.recipe.loader()


@fault(1, workers=SOME)
def lambda_under_spawn(trial):
    method = trial.rng.choice(["spawn", "forkserver"])
    loader = trial.recipe.but(multiprocessing_context=method, worker_init_fn=lambda worker: None).loader()
    with pytest.raises(Exception, match=f"worker_init_fn.*<lambda>.*{method}"):
        iter(loader)
    return trial.recipe.loader()
