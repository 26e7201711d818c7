"""Putting off Ctrl-C for a moment, where it would leak a descriptor or lose track of a process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class HeldInterrupt:
    """Holds from its creation until `release`. A second Ctrl-C gets through at once."""

    def __init__(self) -> None:
        self._pressed = False
        self._handler: Callable[..., Any] | None = None
        if threading.current_thread() is threading.main_thread() and callable(
            handler := signal.getsignal(signal.SIGINT)
        ):
            self._handler = handler
            signal.signal(signal.SIGINT, self._note)

    def release(self) -> None:
        handler, self._handler = self._handler, None
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
            if self._pressed:
                handler(signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._pressed:
            self.release()
        self._pressed = True
