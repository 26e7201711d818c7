"""A worker's answer to one task, from its arrival until it is delivered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devloader.engine.batches.packing import Packed
from devloader.engine.batches.unpacking import Unpacker
from devloader.engine.memory.arena import Arena
from devloader.engine.memory.block import Block
from devloader.engine.memory.heap import Chunk


class Reply:
    __slots__ = ("_arena", "block", "chunks", "error", "index", "nbytes", "packed", "seconds", "staged", "task")

    def __init__(
        self, arena: Arena, task: int, index: Any, packed: Packed, nbytes: int, seconds: tuple[float, float]
    ) -> None:
        self._arena = arena
        self.task = task
        self.index = index
        self.packed = packed
        self.nbytes = nbytes
        self.seconds = seconds  # to fetch and to collate
        self.block: Block | None = None
        self.chunks: Sequence[Chunk] = ()  # under its small tensors, once it is unpacked
        self.error: Exception | None = None  # met on receipt or when looking ahead, and raised at this batch's turn
        self.staged: Any = None  # the delivery's, once it has begun on this batch

    def unpack(self) -> Any:
        """The batch in host memory. Its block is free again once nothing stands on it."""
        block, self.block = self.block, None
        if block is None:
            return Unpacker(None).unpack(self.packed)
        # torch does not track copies from memory that it did not pin, so the user must never get registered memory.
        block.unregister()
        unpacker = Unpacker(block.mapping)
        self.chunks = unpacker.chunks
        try:
            return unpacker.unpack(self.packed)
        finally:
            if unpacker.views.storages:
                self._arena.hold(block, unpacker.views)
            else:
                self._arena.take_back(block)

    def finish(self) -> Any:
        """The batch, once a delivery has begun on it."""
        staged, self.staged = self.staged, None
        if self.error is None:
            return staged()
        try:
            raise self.error
        finally:
            self.error = None  # its traceback leads back here

    def release(self) -> None:
        block, self.block = self.block, None
        if block is not None:
            self._arena.take_back(block)
