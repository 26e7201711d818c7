"""Giving each tensor, array and storage of a batch its range of the block, and copying those not yet there."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data._utils import HAS_NUMPY

from devloader.engine.batches.tensors import DTYPE_CODES, DTYPES, contiguous_strides, span_of, tensor_over
from devloader.engine.memory.system import ALIGNMENT, Memory, aligned

if HAS_NUMPY:
    import numpy as np

# The first item of a leaf. `start` and `nbytes` are a range of the block; `storage` indexes `Placer.storages`.
TENSOR = 0  # start, nbytes, dtype, shape, strides: the only tensor on its memory
ARRAY = 1  # start, nbytes, dtype, shape, order
VIEW = 2  # storage, dtype, shape, strides, offset
STORAGE = 3  # storage

_SLACK = 64 << 10  # bytes that are quicker to copy than to think about


class Slot:
    """A contiguous tensor in a worker's block, with no Tensor: making one costs more than filling a small one."""

    __slots__ = ("_address", "entry")

    def __init__(self, block_address: int, start: int, nbytes: int, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self._address = block_address + start  # until the block grows
        self.entry = (TENSOR, start, nbytes, DTYPE_CODES[dtype], shape, contiguous_strides(shape))

    def data_ptr(self) -> int:
        return self._address

    def tensor(self) -> Tensor:
        _, _, nbytes, dtype, shape, strides = self.entry
        return tensor_over(Memory.from_address(self._address), nbytes, DTYPES[dtype], shape, strides)


class Space(Protocol):
    """The block that a batch is packed into."""

    def reserve(self, nbytes: int) -> int: ...

    def address(self) -> int:
        """Where it begins, once it has grown to hold all that is reserved."""

    def start_of(self, storage: torch.UntypedStorage) -> int | None: ...

    def is_worth_sharing(self, storage: torch.UntypedStorage) -> bool: ...


class _Group:
    """The leaves of a batch that stand on one storage."""

    __slots__ = ("is_window", "storage", "tensors", "whole")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.tensors: list[tuple[int, Tensor, int]] = []  # leaf number, tensor, span
        self.whole: list[int] = []  # leaves that are the storage itself
        self.is_window = False  # the batch uses a small part of it, which cannot be cut out


class Placer:
    def __init__(self, space: Space, leaves: list[Any], unusual: list[Tensor]) -> None:
        """`unusual` are the tensors that were pickled their own way, so that their whole storages are leaves."""
        self.storages: list[Any] = []  # a range of the block, or a storage that goes by torch's own sharing
        self.all_dense = True  # each tensor became a TENSOR leaf with no gaps
        self._space = space
        self._leaves = leaves
        self._groups: dict[int, _Group] = {}
        self._copies: list[tuple[int, int, int]] = []  # start in the block, source address, bytes
        for tensor in unusual:
            storage = tensor.untyped_storage()
            self._group(storage).is_window |= storage.nbytes() > 2 * tensor.numel() * tensor.element_size() + _SLACK

    def place(self) -> None:
        """Replace each tensor, storage and array among the leaves with the entry that says how to make it again."""
        leaves, space = self._leaves, self._space
        tensors, arrays = [], []
        for number, value in enumerate(leaves):
            if (kind := type(value)) is Tensor:
                tensors.append((number, value, value.untyped_storage()))
            elif kind is torch.UntypedStorage:
                self._group(value).whole.append(number)
            elif kind is not tuple:
                arrays.append((number, value, space.reserve(value.nbytes)))
        self._place_tensors(tensors)
        for group in self._groups.values():
            if group.tensors or group.whole:
                self._place_group(group)
        if not (self._copies or arrays):
            return
        address = space.address()
        for start, source, nbytes in self._copies:
            ctypes.memmove(address + start, source, nbytes)
        for number, array, start in arrays:
            order: Any = "F" if array.flags.fnc else "C"  # as pickle would return it
            leaves[number] = (ARRAY, start, array.nbytes, array.dtype.char, array.shape, order)
            np.ndarray(array.shape, array.dtype, Memory.from_address(address + start), order=order)[...] = array

    def _place_tensors(self, tensors: list[tuple[int, Tensor, torch.UntypedStorage]]) -> None:
        users = Counter([storage._cdata for _, _, storage in tensors] + list(self._groups))
        for number, tensor, storage in tensors:
            nbytes = tensor.numel() * tensor.element_size()
            if not nbytes:
                self._leaves[number] = (TENSOR, 0, 0, *_layout(tensor))
            elif users[storage._cdata] == 1 and tensor.is_contiguous() and not storage.is_shared():
                self._place_alone(number, tensor, nbytes, storage)
            else:
                span, group = span_of(tensor), self._group(storage)
                group.tensors.append((number, tensor, span))
                group.is_window |= span > 8 * nbytes + _SLACK
                self.all_dense &= span == nbytes

    def _place_alone(self, number: int, tensor: Tensor, span: int, storage: torch.UntypedStorage) -> None:
        if (start := self._space.start_of(storage)) is None:
            start = self._space.reserve(span)
            self._copies.append((start, tensor.data_ptr(), span))
        else:
            start += tensor.data_ptr() - storage.data_ptr()
        self._leaves[number] = (TENSOR, start, span, *_layout(tensor))

    def _group(self, storage: torch.UntypedStorage) -> _Group:
        key = storage._cdata
        if key not in self._groups:
            self._groups[key] = _Group(storage)
        return self._groups[key]

    def _place_group(self, group: _Group) -> None:
        space, storage, tensors = self._space, group.storage, group.tensors
        start = space.start_of(storage)
        if start is None and (storage.is_shared() or (group.is_window and space.is_worth_sharing(storage))):
            # torch moves the storage to shared memory once, and later batches that use it cost no copy.
            self._place_views(group, storage, [0] * len(tensors))
        elif len(tensors) == 1 and not group.whole:
            self._place_alone(*tensors[0], storage)
        elif group.whole or start is not None:
            if start is None:
                start = space.reserve(storage.nbytes())
                self._copies.append((start, storage.data_ptr(), storage.nbytes()))
            self._place_views(group, (start, storage.nbytes()), [0] * len(tensors))
        else:
            self._place_runs(group)

    def _place_runs(self, group: _Group) -> None:
        """Views of one storage keep sharing one, but of a dataset's large tensor only the parts in use are sent."""
        base = group.storage.data_ptr()
        group.tensors.sort(key=lambda item: item[1].data_ptr())
        runs: list[list[int]] = []  # first byte, end, bytes left out before it
        skipped = []
        for _, tensor, span in group.tensors:
            offset = tensor.data_ptr() - base
            first = offset // ALIGNMENT * ALIGNMENT
            if not runs:
                runs.append([first, 0, first])
            elif first > runs[-1][1]:
                runs.append([first, 0, runs[-1][2] + first - aligned(runs[-1][1])])
            runs[-1][1] = max(runs[-1][1], offset + span)
            skipped.append(runs[-1][2])
        nbytes = runs[-1][1] - runs[-1][2]
        start = self._space.reserve(nbytes)
        self._copies += [(start + first - gap, base + first, end - first) for first, end, gap in runs]
        self._place_views(group, (start, nbytes), skipped)

    def _place_views(self, group: _Group, where: Any, skipped: list[int]) -> None:
        self.all_dense = False
        for (number, tensor, _), gap in zip(group.tensors, skipped):
            offset = tensor.storage_offset() - gap // tensor.element_size()
            self._leaves[number] = (VIEW, len(self.storages), *_layout(tensor), offset)
        for number in group.whole:
            self._leaves[number] = (STORAGE, len(self.storages))
        self.storages.append(where)


def _layout(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return DTYPE_CODES[tensor.dtype], tuple(tensor.shape), tensor.stride()
