"""What a delivery is to the iterators. Every call comes from the caller's thread, inside `iter()` or `next()`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from devloader.engine.batches import blame
from devloader.engine.batches.collation import Allocate, allocate_on_heap
from devloader.engine.transport.reply import Reply

# Ends a delivery that has begun, and returns the batch.
Finish = Callable[[], Any]

_OUT_OF_MEMORY = re.compile(r"out of memory|bad_alloc|can.?t allocate|failed to (allocate|malloc)", re.IGNORECASE)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class Delivery:
    """Leaves batches in ordinary host memory."""

    memory = "host"
    looks_ahead = False  # whether beginning early gains anything

    def allocator(self) -> Allocate:
        """Where a batch that is collated in this process is best made."""
        return allocate_on_heap

    def begin(self, batch: Any) -> Finish:
        return lambda: batch

    def begin_reply(self, reply: Reply) -> Finish:
        return self.begin(reply.unpack())

    def advance(self) -> bool:
        """Take the batches begun so far to their next stage, without waiting. True if one more is worth beginning."""
        return False

    def close(self) -> None:
        """Wait for copies under way, and let go of all they use."""

    def explain(self, error: Exception, nbytes: int) -> None:
        """Say what to do about running out of memory, and keep a StopIteration from ending the epoch."""
        if isinstance(error, StopIteration):
            raise blame.stopped_early("A batch's own pin_memory(), to() or unpickling") from error
        if is_out_of_memory(error):
            blame.extend_message(
                error,
                f"There was no {self.memory} memory left for a batch of {nbytes / 1e6:,.1f} MB ({nbytes:,} bytes). "
                "Lower batch_size, or keep fewer batches at a time.",
            )
