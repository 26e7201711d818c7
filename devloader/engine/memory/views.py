"""The ranges of a block that storages of the user's stand on."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import UntypedStorage


class Views:
    """Those of one batch. It keeps torch's weak references bare, as a StorageWeakRef for each takes eight calls."""

    __slots__ = ("_ranges", "storages")

    def __init__(self) -> None:
        self.storages: list[Any] = []
        self._ranges: list[tuple[int, int, weakref.ref[Any]]] = []

    def add(self, start: int, nbytes: int, storage: UntypedStorage, buffer: Any) -> None:
        self.storages.append(storage._weak_ref())
        self._ranges.append((start, nbytes, weakref.ref(buffer)))

    def all_expired(self) -> bool:
        return all(map(UntypedStorage._expired, self.storages))

    def __iter__(self) -> Iterator[View]:
        return (View(*where, storage, self) for where, storage in zip(self._ranges, self.storages))

    def __del__(self, _kind: Any = UntypedStorage) -> None:
        for storage in getattr(self, "storages", ()):  # an interrupt may have cut `__init__` short
            _kind._free_weak_ref(storage)


class View(NamedTuple):
    start: int
    nbytes: int
    buffer: weakref.ref[Any]  # dies with the storage, or sooner if `share_memory_` moves the storage
    storage: int
    owner: Views  # of that reference

    def expired(self) -> bool:
        """The range is in use until then."""
        return bool(UntypedStorage._expired(self.storage))
