"""What this process holds, as the kernel sees it, to compare before and after."""

import collections
import gc
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from typing import NamedTuple

PATIENCE = 30  # seconds; only a failing test waits this long


def wait_until(condition, seconds=PATIENCE):
    """The first true value of `condition()`, or its last."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
    return value


class Process(NamedTuple):
    state: str
    parent: int
    group: int
    session: int
    flags: int


def process(pid):
    """None once it has been reaped."""
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat", "rb") as stat:
        state, parent, group, session, _, _, flags = stat.read().rpartition(b")")[2].split()[:7]
        return Process(state.decode(), int(parent), int(group), int(session), int(flags))
    return None


def is_running(pid):
    found = process(pid)
    return found is not None and found.state != "Z"


def _members(belongs):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    # Reaping an orphan is up to init, and a container may have none.
    return {
        pid
        for pid in pids
        if (found := process(pid)) and belongs(found) and (found.state != "Z" or found.parent == os.getpid())
    }


def kill_session(leader):
    """End whatever is left of the session that a child of ours began."""
    for pid in _members(lambda found: found.session == leader):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    # LLVM's and Intel's OpenMP make such a file in every forked child. A child that we killed or limited leaves it
    # empty, and then the next process to get that pid dies of SIGBUS.
    for file in Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*"):
        with suppress(OSError):
            if file.stat().st_size == 0 and not Path("/proc", file.name.split("_")[5]).exists():
                file.unlink()


def workers():
    """The other processes of this process group, but for the two that multiprocessing keeps for good."""
    group = os.getpgrp()
    kept = {os.getpid(), forkserver._forkserver._forkserver_pid, resource_tracker._resource_tracker._pid}
    return _members(lambda found: found.group == group) - kept


def descriptors():
    kept = {forkserver._forkserver._forkserver_alive_fd, resource_tracker._resource_tracker._fd}
    found = []
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - kept:
        with suppress(FileNotFoundError):  # the listing's own
            found.append(os.readlink(f"/proc/self/fd/{fd}"))
    return found


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split(maxsplit=5)[5] for line in lines if "/memfd:" in line or "/dev/shm/" in line]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _threads(every):
    # The one that watches loaders without workers leaves a moment after them, which most tests do not wait for.
    return [thread.name for thread in threading.enumerate() if every or thread.name != "devloader-watch"]


def _files():
    # Each pymp- directory is multiprocessing's, which removes it at exit.
    temporary = [name for name in os.listdir(tempfile.gettempdir()) if not name.startswith("pymp-")]
    return temporary + [name for name in os.listdir("/dev/shm") if name.startswith(f"torch_{os.getpid()}_")]


class Census(collections.Counter):
    @classmethod
    def take(cls, every_thread=False):
        kinds = {
            "process": workers(),
            "thread": _threads(every_thread),
            "descriptor": descriptors(),
            "mapping": shared_mappings(),
            "file": _files(),
        }
        return cls(f"{kind} {name}" for kind, names in kinds.items() for name in names)

    def surplus(self, every_thread=False):
        gc.collect()
        return self.take(every_thread) - self

    def assert_restored(self, every_thread=False):
        restored = wait_until(lambda: not self.surplus(every_thread), PATIENCE / 3)
        assert restored, f"left behind: {dict(self.surplus(every_thread))}"
