"""A packed batch put together again in the main process."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devloader.engine.batches.packing import Packed, unpacking
from devloader.engine.batches.placing import ARRAY, TENSOR, VIEW
from devloader.engine.batches.tensors import CPU, DTYPES, tensor_on, tensor_over
from devloader.engine.memory.heap import Chunk
from devloader.engine.memory.system import Mapping, Memory
from devloader.engine.memory.views import Views

# Smaller tensors are copied out: that is about as quick, and keeping one then keeps no block.
VIEW_FROM = 64 << 10
# A kept view costs a mapping or two, and Linux allows a process 65,530.
_MOST_MAPPINGS = 20_000


class Unpacker:
    """Makes large leaves as views of the block, and lists those in `views`. Each leaf has a storage of its own."""

    def __init__(self, mapping: Mapping | None) -> None:
        if mapping is not None:  # a batch without bytes has no block
            self.mapping = mapping
        self.views = Views()
        self.chunks: list[Chunk] = []  # that the small ones are copied to
        self.view_from = VIEW_FROM if len(Mapping.alive) < _MOST_MAPPINGS else math.inf

    def unpack(self, packed: Packed) -> Any:
        containers, entries, places, _ = packed
        storages = [self._storage(*where) if type(where) is tuple else where for where in places]
        leaves: list[Any] = []
        for entry in entries:
            if entry[0] == TENSOR:
                _, start, nbytes, dtype, shape, strides = entry
                leaves.append(self.tensor(start, nbytes, DTYPES[dtype], shape, strides))
            elif entry[0] == ARRAY:
                leaves.append(self._array(*entry[1:]))
            elif entry[0] == VIEW:
                leaves.append(tensor_on(storages[entry[1]], DTYPES[entry[2]], *entry[3:]))
            else:
                leaves.append(storages[entry[1]])
        if not isinstance(containers, bytes):
            return leaves if containers is None else dict(zip(containers, leaves))
        unpacking.leaves = leaves
        try:
            return pickle.loads(containers)
        finally:
            unpacking.leaves = None

    def tensor(
        self, start: int, nbytes: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        if nbytes >= self.view_from:
            return self._view(start, nbytes, dtype, shape, strides)
        if not nbytes:
            return torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
        chunks, source = self.chunks, self.mapping.address + start
        while not chunks or (offset := chunks[-1].copy_in(source, nbytes)) is None:
            chunks.append(Chunk(nbytes))
        tensor = tensor_over(chunks[-1], nbytes, dtype, shape, strides, offset)
        chunks[-1].storages.append(tensor.untyped_storage()._weak_ref())
        return tensor

    def _view(
        self, start: int, nbytes: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        buffer = self.mapping.at(start)
        tensor = tensor_over(buffer, nbytes, dtype, shape, strides)
        self.views.add(start, nbytes, tensor.untyped_storage(), buffer)
        return tensor

    def _storage(self, start: int, nbytes: int) -> torch.UntypedStorage:
        return self.tensor(start, nbytes, torch.uint8, (nbytes,), (1,)).untyped_storage()

    def _array(self, start: int, nbytes: int, dtype: str, shape: Sequence[int], order: Any) -> Any:
        import numpy as np

        if nbytes >= self.view_from:  # through a tensor, whose storage tells when the array's last slice has gone
            return np.ndarray(
                shape, dtype, self._view(start, nbytes, torch.uint8, (nbytes,), (1,)).numpy(), order=order
            )
        return np.ndarray(shape, dtype, Memory.from_address(self.mapping.address + start), order=order).copy(order)
