"""What the main process and a worker tell each other: by message, and through the worker's status file.

To a worker goes `(item, rows, loan, forgotten)`: what torch put on its index queue, its indices if they travel as an
array, the id of the block lent with it, and the ids of blocks closed since the last message. The block's descriptor
comes along the first time that worker borrows it.

From a worker comes a tuple that begins with one of the kinds below.
"""

from __future__ import annotations

import mmap
import signal

# task, block id, bytes used, whether the loan is spoilt, the fields of Packed, the storages that torch shares, and the
# seconds to fetch and to collate.
# A block that the worker made itself comes with its descriptor.
BATCH = 0
SIGNAL = 1  # what torch's worker loop put on its queue: the end of an iterable dataset, or that it has resumed
FAILED = 2  # why the worker cannot go on

# The status file begins with these 64-bit slots. It needs no lock, which a killed process could leave held.
PROGRESS = 0  # the fetcher's
TASK = 1
STAGE = 2
DONE = 3  # the only one that the main process writes
STACK_THREAD = 4
SLOTS = 5

# Values of STAGE.
STARTING, SETTING_UP, SERVING, SENDING, INTERRUPTED = range(5)

# Python stacks are appended from here on: after a crash, or on request.
STACKS_FROM = mmap.PAGESIZE


def stack_signals() -> tuple[int, int]:
    """One asks for the stacks, which are then read under the GIL. The other insists, when native code holds it."""
    return signal.SIGRTMIN + 6, signal.SIGRTMIN + 7  # SIGUSR1 and SIGUSR2 are often the job scheduler's
