"""Notices a long wait in a loader without workers, whose own thread is too busy loading to do so."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from devloader.monitor.recorder import Recorder
from devloader.monitor.records import Activity

_POLL_SECONDS = 0.1
# Starting a thread costs as much as a short epoch, so it stays for this many polls after the last watch.
_IDLE_POLLS = 3

# Weak, since `Watch.sample` may refer to the iterator, which must stay free to die.
_watches: set[weakref.ref[Watch]] = set()
# Held by the one thread that serves them, for as long as it lives.
_serving = threading.Lock()


class Watch:
    """One iterator's waits. Its owner sets `since` for the length of each, along with `thread` and `sample`."""

    __slots__ = ("__weakref__", "_explained", "_recorder", "_seconds", "sample", "since", "thread")

    def __init__(self, recorder: Recorder, seconds: float) -> None:
        self._recorder = recorder
        self._seconds = seconds
        self._explained: float | None = None
        self.since: float | None = None
        self.thread: int | None = None
        self.sample: Callable[[], str | None] | None = None

    def close(self) -> None:
        _watches.discard(weakref.ref(self))

    def _check(self) -> None:
        since = self.since
        if since is None or since == self._explained or time.perf_counter() - since < self._seconds:
            return
        self._explained = since
        frame = sys._current_frames().get(self.thread or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        activity = Activity(None, os.getpid(), self.sample() if self.sample else None, stack)
        self._recorder.stalled(time.perf_counter() - since, [activity])


def watch(recorder: Recorder, seconds: float) -> Watch:
    """Tell `recorder` of each wait that lasts past `seconds`."""
    new = Watch(recorder, seconds)
    if seconds < math.inf:
        _watches.add(weakref.ref(new, _watches.discard))
        if not _serving.locked():
            _start_serving()
    return new


def _start_serving() -> None:
    if _serving.acquire(blocking=False):
        try:
            threading.Thread(target=_serve, name="devloader-watch", daemon=True).start()
        except RuntimeError:  # No thread is to be had, as at interpreter exit. Loading goes on unwatched.
            _serving.release()


def _serve() -> None:
    idle = 0
    while idle < _IDLE_POLLS:
        time.sleep(_POLL_SECONDS)
        idle = 0 if _watches else idle + 1
        _check_all()
    _serving.release()
    if _watches:  # One came just as this thread was leaving.
        _start_serving()


def _check_all() -> None:
    for reference in _watches.copy():
        # `sample` may run the user's __repr__, whose failure must not leave the other loaders unwatched.
        with contextlib.suppress(Exception):
            if watched := reference():
                watched._check()


def _forget_parent() -> None:
    global _serving
    _watches.clear()
    _serving = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
