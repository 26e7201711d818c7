"""Which storages are on a card and which are pinned.

The tag belongs to the storage, so views, parameters, subclasses and saved tensors carry it with no further work, and
a tensor's type stays what it would be on hardware.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any, NamedTuple

import torch
from torch._C import _functorch
from torch.multiprocessing.reductions import StorageWeakRef

_MS_ASYNC = 1


class Span(NamedTuple):
    """A range of addresses."""

    start: int
    end: int

    def overlaps(self, other: Span) -> bool:
        return max(self.start, other.start) < min(self.end, other.end)

    def is_mapped(self) -> bool:
        """Whether reading it is safe: its owner may have unmapped it."""
        if os.name != "posix":
            return True
        page = self.start - self.start % mmap.PAGESIZE
        return not ctypes.CDLL(None).msync(ctypes.c_void_p(page), ctypes.c_size_t(self.end - page), _MS_ASYNC)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The strided tensor that holds the values of a sparse, nested or torch.func tensor."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    # Or torch.func would wrap the values again.
    with torch._C._DisableFuncTorch():
        if tensor.is_sparse:
            return tensor._values()
        return tensor if tensor.layout is torch.strided else tensor.values()


def storage_of(tensor: torch.Tensor) -> Any:
    """The storage behind `tensor`, or None if it has none that can be had."""
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except RuntimeError:
            try:
                return _plain(tensor).untyped_storage()
            except RuntimeError:
                return None


def span_of(tensor: torch.Tensor) -> Span:
    """The addresses from the first element of `tensor` to its last. Empty unless it is a plain strided tensor."""
    with torch._C.DisableTorchFunction():
        try:
            start = tensor.data_ptr()
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            return Span(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)
        except RuntimeError:
            return Span(0, 0)


class _Tag(NamedTuple):
    storage: StorageWeakRef  # while it is held, no new storage can get this one's key
    card: int | None
    span: Span


class _Tags(dict[int, _Tag]):
    """Tags by storage. Those of dead storages are dropped whenever the table has doubled."""

    _sweep_at = 0

    def add(self, storage: Any, card: int | None, start: int) -> None:
        if len(self) > self._sweep_at:
            self._sweep_at = 2 * len(self.live()) + 64
        self[storage._cdata] = _Tag(StorageWeakRef(storage), card, Span(start, start + storage.nbytes()))

    def live(self) -> list[_Tag]:
        for key, tag in self.copy().items():
            if tag.storage.expired():
                self.pop(key, None)
        return list(self.values())


class Memory:
    """A card is its index throughout, and None is anywhere else."""

    def __init__(self) -> None:
        self._on_cards = _Tags()
        self._pinned = _Tags()
        self._registered: dict[int, Span] = {}

    def card_of(self, tensor: torch.Tensor) -> int | None:
        return self.card_holding(storage_of(tensor))

    def card_holding(self, storage: Any) -> int | None:
        tag = None if storage is None else self._on_cards.get(storage._cdata)
        return None if tag is None else tag.card

    def place(self, tensor: torch.Tensor, card: int | None) -> None:
        self.place_storage(storage_of(tensor), card)

    def place_storage(self, storage: Any, card: int | None) -> None:
        if storage is None or self.card_holding(storage) == card:
            return
        if card is None:
            del self._on_cards[storage._cdata]
        else:
            self._on_cards.add(storage, card, 0)

    def allocated(self, card: int) -> int:
        return sum(tag.span.end - tag.span.start for tag in self._on_cards.live() if tag.card == card)

    def pin(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        self._pinned.add(storage, None, storage.data_ptr())

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """The driver goes by address, so a tensor made over pinned memory by any means is pinned too."""
        storage = storage_of(tensor)
        if storage is None:
            return False
        address = storage.data_ptr()
        own = self._pinned.get(storage._cdata)
        if own is not None and own.span.start == address:
            return address != 0
        first_byte = Span(address, address + 1)
        return self.is_registered(first_byte) or any(tag.span.overlaps(first_byte) for tag in self._pinned.live())

    def is_registered(self, span: Span) -> bool:
        return any(span.overlaps(other) for other in self._registered.values())

    def register(self, span: Span) -> None:
        self._registered[span.start] = span

    def unregister(self, address: int) -> Span | None:
        return self._registered.pop(address, None)
