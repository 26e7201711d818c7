"""Knowing when the user has dropped the storages that stand on our memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import UntypedStorage


class WeakStorages(list[Any]):
    """Results of `storage._weak_ref()`. They are kept bare, since a StorageWeakRef takes eight calls in its life."""

    __slots__ = ()

    def all_expired(self, _kind: Any = UntypedStorage) -> bool:
        return all(map(_kind._expired, self))

    def __del__(self, _kind: Any = UntypedStorage) -> None:
        while self:
            _kind._free_weak_ref(self.pop())


class Views:
    """The ranges of a block that the storages of one batch stand on."""

    __slots__ = ("_ranges", "storages")

    def __init__(self) -> None:
        self.storages = WeakStorages()
        self._ranges: list[tuple[int, int, weakref.ref[Any]]] = []

    def add(self, start: int, nbytes: int, storage: UntypedStorage, buffer: Any) -> None:
        self.storages.append(storage._weak_ref())
        self._ranges.append((start, nbytes, weakref.ref(buffer)))

    def __iter__(self) -> Iterator[View]:
        return (View(*where, self.storages, number) for number, where in enumerate(self._ranges))


class View(NamedTuple):
    start: int
    nbytes: int
    buffer: weakref.ref[Any]  # dies with the storage, or sooner if `share_memory_` moves the storage
    storages: WeakStorages
    number: int

    def expired(self) -> bool:
        """The range is in use until then."""
        return bool(UntypedStorage._expired(self.storages[self.number]))
