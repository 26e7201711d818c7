"""A real SIGINT, at a chosen point of the main thread's work."""

import os
import signal
import sys
import threading
import time
import traceback

from tests.faults.leftovers import PATIENCE


def _send(whole_group):
    assert os.getpgrp() == os.getpid(), "the process group is not this process's own"
    (os.killpg if whole_group else os.kill)(os.getpid(), signal.SIGINT)


def press_ctrl_c(whole_group):
    _send(whole_group)
    if threading.current_thread() is threading.main_thread():
        time.sleep(PATIENCE)  # in case another thread takes the signal first


class Interruption:
    """Presses Ctrl-C once inside the block, at the first moment for which `when(frame, number)` holds, and catches it.

    The moments are those at which Python acts on a signal: as a function begins, and as one written in C returns.
    """

    def __init__(self, when, whole_group=False):
        self.moments = 0
        self.stack = None  # where it was pressed
        self._when, self._whole_group, self._pid = when, whole_group, os.getpid()

    @classmethod
    def after(cls, moments, whole_group=False):
        return cls(lambda frame, number: number == moments, whole_group)

    def __enter__(self):
        sys.setprofile(self._on_event)
        return self

    def __exit__(self, kind, error, trace):
        sys.setprofile(None)
        # Python swallows an interrupt that strikes in a finalizer. The loop then hears of it from the workers it ended.
        heard_late = kind is RuntimeError and self._whole_group and self.stack and "interrupted by Ctrl-C" in str(error)
        return kind is KeyboardInterrupt or heard_late

    def _on_event(self, frame, event, argument):
        if os.getpid() != self._pid:
            sys.setprofile(None)
        elif event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.moments += 1
            if self._when(frame, self.moments - 1):
                sys.setprofile(None)
                self.stack = "".join(traceback.format_stack(frame))
                _send(self._whole_group)
