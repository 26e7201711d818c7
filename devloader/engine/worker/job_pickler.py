"""Pickling a dataset for a worker that is not forked."""

from __future__ import annotations

import ctypes
import operator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from devloader.engine.memory.limits import fits_in_dev_shm
from devloader.engine.memory.system import Memory


class JobPickler(ForkingPickler):
    """torch shares a dataset's tensors through /dev/shm. Those that don't fit there are copied, as under fork."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._copies: dict[int, tuple[torch.UntypedStorage, _StorageCopy]] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.UntypedStorage or value.device.type != "cpu" or value.is_shared():
            return NotImplemented
        if fits_in_dev_shm(value.nbytes()):
            return NotImplemented
        _, copy = self._copies.setdefault(value._cdata, (value, _StorageCopy(value)))
        return operator.itemgetter(0), ([copy],)  # so that views of one storage still share one


class _StorageCopy:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        memory = memoryview(Memory.from_address(self._storage.data_ptr()))
        return _storage_of, (bytes(memory[: self._storage.nbytes()]),)


def _storage_of(data: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(data))
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage
