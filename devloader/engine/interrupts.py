"""Putting off Ctrl-C for a moment, where it would leak a descriptor or a mapping, or lose track of a process."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from devloader.engine.libc import libc

_SIGACTION_BYTES = 256  # more than the struct takes anywhere


class HeldInterrupt:
    """Holds from its creation until `release`, or the end of a `with` block. A second Ctrl-C gets through at once."""

    def __init__(self) -> None:
        self.pressed = False
        self._handler: Callable[..., Any] | None = None
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            # A native library may have put its own handler in front of Python's, which `signal.signal` would drop.
            self._action = ctypes.create_string_buffer(_SIGACTION_BYTES)
            libc().sigaction(signal.SIGINT, None, self._action)
            self._handler = handler
            signal.signal(signal.SIGINT, self._note)

    def __enter__(self) -> HeldInterrupt:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        handler, self._handler = self._handler, None
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
            libc().sigaction(signal.SIGINT, self._action, None)
            if self.pressed:
                handler(signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.pressed:
            self.release()
        self.pressed = True
