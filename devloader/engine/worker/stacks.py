"""A worker's Python stacks, written to its status file after a crash or when the main process asks."""

from __future__ import annotations

import faulthandler
import signal
import threading
from contextlib import suppress

from devloader.engine.transport import protocol


def serve_stacks(fd: int, status: memoryview) -> None:
    faulthandler.disable()  # or an inherited handler would count as installed, though torch has replaced it
    faulthandler.enable(fd)
    for number in protocol.stack_signals():
        faulthandler.register(number, fd)
    with suppress(RuntimeError):  # no room for a thread, and so no stack in a stall
        thread = threading.Thread(target=wait_to_be_asked, args=(fd,), name="devloader-stacks", daemon=True)
        thread.start()
        status[protocol.STACK_THREAD] = thread.native_id or 0  # from here, as the dataset may keep the GIL from it


def wait_to_be_asked(fd: int) -> None:
    """The signals are aimed at this thread. On the dataset's they would cut short a native call that is waiting."""
    ask, _ = protocol.stack_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, [ask, signal.SIGINT, signal.SIGTERM, signal.SIGALRM])
    while True:
        signal.sigwait([ask])
        faulthandler.dump_traceback(fd)
