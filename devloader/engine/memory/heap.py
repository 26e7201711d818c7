"""Private memory for the tensors that are copied out of a block.

`share_memory_()`, which a queue calls, moves a storage and drops its buffer under any NumPy array made before. That is
safe with torch's batches, which are shared already. So this memory lasts until its storages themselves have died.
"""

from __future__ import annotations

import collections
import ctypes

from devloader.engine.memory.system import ALIGNMENT, aligned
from devloader.engine.memory.views import WeakStorages

_LEAST_BYTES = 4096  # tiny tensors share this much, which is the least that torch's loader keeps for each


class Chunk(bytearray):
    """A buffer for one tensor, or for a few tiny ones. Each one's storage must be added to `storages`."""

    __slots__ = ("_address", "_next", "storages")

    def __init__(self, nbytes: int) -> None:
        self.storages = WeakStorages()
        super().__init__(max(nbytes, _LEAST_BYTES) + ALIGNMENT)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        self._next = -self._address % ALIGNMENT
        if _abandoned:
            release_abandoned(most=2)

    def copy_in(self, source: int, nbytes: int) -> int | None:
        """The offset of the copy, or None if there is no room."""
        offset = self._next
        if offset + nbytes > len(self):
            return None
        ctypes.memmove(self._address + offset, source, nbytes)
        self._next += aligned(nbytes)
        return offset

    def __del__(self) -> None:
        if hasattr(self, "storages") and not self.storages.all_expired():
            _abandoned.append(self)


# Chunks that a storage has moved out of. Nothing tells when that storage dies, so each new chunk asks after a few.
_abandoned: collections.deque[Chunk] = collections.deque()


def release_abandoned(most: int | None = None) -> None:
    for _ in range(most or len(_abandoned)):
        try:
            chunk = _abandoned.popleft()
        except IndexError:
            return
        if not chunk.storages.all_expired():
            _abandoned.append(chunk)
