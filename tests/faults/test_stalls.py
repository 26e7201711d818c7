"""A wait that lasts: explained once on stderr, and in the error of `timeout`."""

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress

import pytest

from tests.faults.kit import (
    BAD,
    INDICES,
    Samples,
    Stream,
    assert_says,
    assert_whole,
    error_of,
    loader_of,
    mark,
    printed,
    stuck_holding_the_gil,
    stuck_in_native_code,
    stuck_in_python,
    wait_for,
)
from tests.faults.leftovers import process, wait_until, workers

STALL = 0.1
STUCK = [stuck_in_python, stuck_in_native_code, stuck_holding_the_gil]
FROM_BAD = range(112, 124)  # so that on a busy machine no earlier wait is long


def explain_after(seconds):
    os.environ["DEVLOADER_STALL_SECONDS"] = str(seconds)


def once_explained(action, more=0):
    """Run `action` on another thread, `more` seconds after an explanation has been printed."""

    def watch():
        wait_until(lambda: "has waited" in printed())
        time.sleep(more)
        action()

    threading.Thread(target=watch).start()


def kill_workers():
    """Spares the test the five seconds that a stuck worker is given."""
    for pid in workers():
        with suppress(ProcessLookupError):  # the loop stops the rest as soon as one has died
            os.kill(pid, signal.SIGKILL)


def wait_until_stuck():
    pid = wait_for("stuck")
    assert wait_until(lambda: process(pid).state == "S")
    return pid


@pytest.mark.parametrize("stuck", STUCK)
def test_a_stall_is_explained_once_with_the_worker_the_sample_and_the_stack(stuck):
    explain_after(STALL)
    batches = iter(loader_of(Samples(stuck), sampler=FROM_BAD))
    pid = wait_until_stuck()
    once_explained(kill_workers, more=3 * STALL)
    error_of(batches, RuntimeError)
    assert_says(printed(), f"worker 0 (pid {pid})", f"index {BAD}", f"in {stuck.__name__}", "in __getitem__")
    assert printed().count("has waited") == 1, printed()
    assert "worker 1" not in printed()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_epoch_goes_on_after_a_stall_which_becomes_a_finding(num_workers):
    explain_after(STALL)
    loader = loader_of(Samples(stuck_in_python), num_workers, sampler=FROM_BAD[:4])
    batches = iter(loader)
    if num_workers:
        wait_until_stuck()
    once_explained(lambda: mark("released"), more=3 * STALL)
    assert_whole(batches, FROM_BAD[:4])
    assert printed().count("has waited") == 1, printed()
    (finding,) = [finding for finding in loader.stats().findings if finding.code == "stall"]
    for text in (printed(), finding.message):
        assert_says(text, f"index {BAD}", "in stuck_in_python")


def test_without_workers_a_stall_in_native_code_is_explained():
    explain_after(STALL)
    libc, (reader, writer) = ctypes.CDLL(None), os.pipe()

    def read_a_byte():
        libc.read(reader, ctypes.create_string_buffer(1), 1)

    once_explained(lambda: os.close(writer))
    assert_whole(loader_of(Samples(read_a_byte), 0, sampler=FROM_BAD), FROM_BAD)
    assert_says(printed(), "main process", f"index {BAD}", "in read_a_byte")
    os.close(reader)


def test_explaining_a_stall_does_not_disturb_the_native_code_that_waits():
    explain_after(STALL)
    libc, (reader, writer) = ctypes.CDLL(None, use_errno=True), os.pipe()

    def wait_for_the_server():  # like sleep, select and a read with a time limit, poll fails after any handled signal
        mark("stuck")
        if libc.poll((ctypes.c_int * 2)(reader, 1), 1, -1) < 0:
            raise OSError(os.strerror(ctypes.get_errno()))

    batches = iter(loader_of(Samples(wait_for_the_server), sampler=FROM_BAD))
    wait_until_stuck()
    once_explained(lambda: os.write(writer, b"!"))
    assert_whole(batches, FROM_BAD)
    assert_says(printed(), "in wait_for_the_server")
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("stuck", STUCK)
def test_a_timeout_error_carries_the_explanation(stuck):
    batches = iter(loader_of(Samples(stuck), sampler=FROM_BAD, timeout=STALL))
    pid = wait_until_stuck()
    error = error_of(batches, RuntimeError)
    assert str(error).startswith(f"DataLoader timed out after {STALL} seconds")
    assert_says(error, f"worker 0 (pid {pid})", f"index {BAD}", f"in {stuck.__name__}")
    kill_workers()


def test_a_timeout_after_an_explained_stall_has_the_stack_too():
    explain_after(0.001)  # far ahead of the timeout, or a main process that wakes late would find both due
    batches = iter(loader_of(Samples(stuck_in_native_code), 1, sampler=FROM_BAD, timeout=8 * STALL))
    wait_until_stuck()
    text = str(error_of(batches, RuntimeError))
    assert text.count("in stuck_in_native_code") == printed().count("in stuck_in_native_code") == 1, text + printed()
    kill_workers()


def test_no_batch_is_lost_to_a_timeout():
    batches = iter(loader_of(Samples(stuck_in_python), sampler=FROM_BAD, timeout=STALL))
    error_of(batches, RuntimeError)
    mark("released")
    got = []
    while len(got) < 3:
        try:
            got.append(next(batches))
        except RuntimeError as error:
            assert_says(error, "timed out")
    assert_whole(got, FROM_BAD)


@pytest.mark.parametrize("place", ["collate_fn", "worker_init_fn", "iterable dataset", "any order"])
def test_a_timeout_says_where_else_a_worker_is_stuck(place):
    dataset, options, part = {
        "collate_fn": (Samples(), {"collate_fn": lambda rows: stuck_in_python()}, "collate_fn"),
        "worker_init_fn": (Samples(), {"worker_init_fn": lambda worker: stuck_in_python()}, "worker 0"),
        "iterable dataset": (Stream(Samples(stuck_in_python, at=100)), {}, "iterable dataset"),
        "any order": (Samples(stuck_in_python, at=100), {"in_order": False}, "index 100"),
    }[place]
    batches = iter(loader_of(dataset, 1, timeout=STALL, **options))
    wait_until_stuck()
    assert_says(error_of(batches, RuntimeError), part, "in stuck_in_python")
    mark("released")


def test_a_stopped_worker_is_named_though_it_can_give_no_stack():
    batches = iter(loader_of(Samples(stuck_in_python), sampler=FROM_BAD, timeout=STALL))
    pid = wait_for("stuck")
    os.kill(pid, signal.SIGSTOP)
    assert_says(error_of(batches, RuntimeError), f"pid {pid}", f"index {BAD}")
    kill_workers()


def test_a_persistent_worker_stuck_in_the_last_epoch_is_explained_in_the_next():
    explain_after(STALL)
    loader = loader_of(Samples(stuck_in_python), sampler=FROM_BAD, persistent_workers=True)
    iter(loader)
    wait_until_stuck()
    once_explained(lambda: mark("released"))
    assert_whole(loader, FROM_BAD)
    assert_says(printed(), f"index {BAD}", "in stuck_in_python")


def test_a_crash_after_a_stall_shows_only_its_own_stack():
    def stuck_then_crashing():
        stuck_in_python()
        os.abort()

    explain_after(STALL)
    batches = iter(loader_of(Samples(stuck_then_crashing), sampler=FROM_BAD))
    wait_until_stuck()
    once_explained(lambda: mark("released"))
    error = error_of(batches, RuntimeError)
    assert_says(error, "SIGABRT", "in stuck_then_crashing")
    assert "in stuck_in_python" not in str(error)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_iterator_that_nobody_asks_prints_nothing(num_workers):
    explain_after(STALL)
    batches = iter(loader_of(Samples(stuck_in_python, at=INDICES[0]), num_workers))
    time.sleep(3 * STALL)
    assert not printed()
    mark("released")
    assert_whole(batches)


def test_zero_turns_explanations_off():
    explain_after(0)
    assert_whole(loader_of(Samples(lambda: time.sleep(2 * STALL))))
    assert not printed()
