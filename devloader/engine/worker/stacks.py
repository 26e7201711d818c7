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
        threading.Thread(target=wait_to_be_asked, args=(fd, status), name="devloader-stacks", daemon=True).start()


def wait_to_be_asked(fd: int, status: memoryview) -> None:
    """The signals are aimed at this thread. On the dataset's they would cut short a native call that is waiting."""
    ask, _ = protocol.stack_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, [ask, signal.SIGINT, signal.SIGTERM, signal.SIGALRM])
    status[protocol.STACK_THREAD] = threading.get_native_id()
    while True:
        signal.sigwait([ask])
        faulthandler.dump_traceback(fd)
