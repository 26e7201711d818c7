"""Copies into pinned memory. A few threads move the bytes, and make no call to a driver."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from devloader.engine.batches.tensors import contiguous_strides, size_of, span_of, tensor_on
from devloader.vendors import Card

_THREADED_FROM = 512 << 10
_SMALLEST_PIECE = 2 << 20
# One thread copies about 8 GB/s, and a card's link takes up to 50.
_THREADS = max(1, min(6, (os.cpu_count() or 1) // 2))


class Copier:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._threads: ThreadPoolExecutor | None = None
        self._allocated: set[int] = set()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned memory to collate into, which saves the copy."""
        with self._card.current():
            tensor = self._empty(size_of(shape, dtype), dtype, shape, contiguous_strides(shape))
        self._allocated.add(tensor.data_ptr())
        return tensor

    def start(self) -> Copies:
        allocated, self._allocated = self._allocated, set()
        return Copies(self, allocated)

    def copy(self, tensor: Tensor, pending: list[Future[None]]) -> Tensor:
        # One allocation for each tensor: torch holds back memory under a copy in flight only by the block it pinned.
        nbytes = span_of(tensor)
        pinned = self._empty(nbytes, tensor.dtype, tensor.shape, tensor.stride())
        target, source = pinned.data_ptr(), tensor.data_ptr()
        if nbytes >= _THREADED_FROM:
            threads = self._threads = self._threads or ThreadPoolExecutor(_THREADS, "devloader-copy")
            piece = max(_SMALLEST_PIECE, -(-nbytes // _THREADS))
            try:
                for at in range(0, nbytes, piece):
                    size = min(piece, nbytes - at)
                    pending.append(threads.submit(_move, target + at, source + at, size, [pinned, tensor]))
                return pinned
            except RuntimeError:  # no room for a thread, or the main thread has ended and Python takes no more work
                self.close()  # the refused piece may be queued, and must not be copied after the batch is handed out
        ctypes.memmove(target, source, nbytes)
        return pinned

    def close(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            try:
                threads.shutdown()
            except RuntimeError:  # the garbage collector called from one of them; they end all the same
                return

    def _empty(self, nbytes: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        return tensor_on(self._card.empty_pinned(nbytes).untyped_storage(), dtype, shape, strides)


class Copies:
    """The copies of one batch."""

    def __init__(self, copier: Copier, allocated: set[int]) -> None:
        self._copier = copier
        self._allocated = allocated
        self._pending: list[Future[None]] = []

    def pinned(self, tensor: Tensor) -> Tensor:
        """A plain tensor's pinned twin, whose contents are there after `wait`. Call with the card current."""
        if self._allocated and tensor.data_ptr() in self._allocated and tensor.is_pinned():
            return tensor
        return self._copier.copy(tensor, self._pending)

    def are_done(self) -> bool:
        return all(piece.done() for piece in self._pending)

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().result()


def _move(target: int, source: int, nbytes: int, owners: list[Tensor]) -> None:
    ctypes.memmove(target, source, nbytes)
    # They kept both ends alive. Let go before the caller goes on, or freeing pinned memory might fall to this thread.
    owners.clear()
