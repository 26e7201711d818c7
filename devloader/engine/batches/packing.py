"""A batch as it travels: a pickle of its containers, and beside it the bytes of its tensors and arrays in a block.

Each tensor, array or storage in the pickle is a call of `leaf(n)`, and entry n of `Packed.leaves` says how to make it.
"""

from __future__ import annotations

import ctypes
import dataclasses
import io
import pickle
import threading
from collections import OrderedDict, defaultdict
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, FunctionType
from typing import IO, Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.utils.data._utils import HAS_NUMPY

from devloader.engine.batches import blame
from devloader.engine.batches.tensors import DTYPE_CODES, Slot, contiguous_strides, is_plain, span_of
from devloader.engine.memory.system import Memory

if HAS_NUMPY:
    import numpy as np

# The first item of a leaf. `start` and `nbytes` are a range of the block; `storage` indexes `Packed.storages`.
TENSOR = 0  # start, nbytes, dtype, shape, strides: the only tensor on its memory
ARRAY = 1  # start, nbytes, dtype, shape, order
VIEW = 2  # storage, dtype, shape, strides, offset
STORAGE = 3  # storage

_ALIGNMENT = 64
_SLACK = 64 << 10  # bytes that are quicker to copy than to think about
_LIFT_ARRAYS_FROM = 1 << 10  # a smaller one is quicker left in the pickle
_INERT = (type, FunctionType, BuiltinFunctionType, OrderedDict, defaultdict)
# Classes whose instances differ in what matters here: the device, or a dtype that holds objects.
_VARIED = (torch.UntypedStorage, np.ndarray, np.void) if HAS_NUMPY else (torch.UntypedStorage,)

unpacking = threading.local()


def leaf(number: int) -> Any:
    return unpacking.leaves[number]


class Packed(NamedTuple):
    pickled: bytes
    leaves: list[tuple[Any, ...]]
    storages: list[Any]  # a range of the block, or a storage that goes by torch's own sharing
    plain: bool  # each tensor is a dense TENSOR leaf, and no code of the user's sees it on the way


class Space(Protocol):
    """The block that a batch is packed into."""

    def reserve(self, nbytes: int) -> int: ...

    def address(self) -> int: ...

    def start_of(self, storage: torch.UntypedStorage) -> int | None: ...

    def is_worth_sharing(self, storage: torch.UntypedStorage) -> bool: ...


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def pack(batch: Any, space: Space) -> Packed:
    buffer = io.BytesIO()
    packer = _Packer(buffer)
    try:
        packer.dump(batch)
    except RecursionError:
        raise
    except Exception as error:
        if found := blame.find_unpicklable(batch, "batch", lambda part: _Packer(io.BytesIO()).dump(part)):
            blame.extend_message(
                error,
                f"{found[0]} is {blame.a_type(found[1])}, which cannot be sent from a worker. "
                "Leave it out of the batch, convert it to plain data, or set num_workers=0.",
            )
        raise
    packer.place(space)
    return Packed(buffer.getvalue(), packer.leaves, packer.storages, packer.plain)


class _Group:
    """The leaves of a batch that stand on one storage."""

    __slots__ = ("is_window", "storage", "tensors", "whole")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.tensors: list[tuple[int, Tensor, int]] = []  # leaf number, tensor, span
        self.whole: list[int] = []  # leaves that are the storage itself
        self.is_window = False  # the batch uses a small part of it, which cannot be cut out


class _Packer(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.leaves: list[Any] = []
        self.storages: list[Any] = []
        self.plain = True
        self._judged: set[type] = set()  # classes whose instances are all left to pickle
        self._groups: dict[int, _Group] = {}
        self._arrays: list[tuple[int, Any]] = []
        self._copies: list[tuple[int, int, int]] = []  # start in the block, source address, bytes

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._judged:
            return NotImplemented
        if kind is Slot:
            layout = (DTYPE_CODES[value.dtype], value.shape, contiguous_strides(value.shape))
            return self._new_leaf((TENSOR, value.start, value.nbytes, *layout))
        if kind is Tensor and is_plain(value):
            return self._lift_tensor(value)
        if value is leaf:
            return NotImplemented
        if not hasattr(self, "dispatch_table"):  # multiprocessing's reducers; most batches need no copy of them
            self.dispatch_table = ForkingPickler(io.BytesIO()).dispatch_table
        if HAS_NUMPY and kind is np.ndarray and value.dtype.kind in "biufc":
            if value.nbytes < _LIFT_ARRAYS_FROM or not value.dtype.isnative or value.dtype.metadata is not None:
                return NotImplemented
            self._arrays.append((len(self.leaves), value))
            return self._new_leaf()
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            self.plain = False
            self._group(value).whole.append(len(self.leaves))
            return self._new_leaf()
        if isinstance(value, Tensor):
            return self._reduce_unusual(value)
        self.plain = self.plain and _is_inert(value)
        if not isinstance(value, _VARIED):
            self._judged.add(kind)
        return NotImplemented

    def _new_leaf(self, entry: tuple[Any, ...] | None = None) -> tuple[Any, ...]:
        self.leaves.append(entry)
        return leaf, (len(self.leaves) - 1,)

    def _group(self, storage: torch.UntypedStorage) -> _Group:
        key = storage._cdata
        if key not in self._groups:
            self._groups[key] = _Group(storage)
        return self._groups[key]

    def _lift_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        span = span_of(tensor)
        reduced = self._new_leaf()
        if not span:
            self.leaves[-1] = (TENSOR, 0, 0, *_layout(tensor))
            return reduced
        group = self._group(tensor.untyped_storage())
        group.tensors.append((len(self.leaves) - 1, tensor, span))
        nbytes = tensor.numel() * tensor.element_size()
        if span != nbytes:
            self.plain = False
            group.is_window |= span > 8 * nbytes + _SLACK
        return reduced

    def _reduce_unusual(self, tensor: Tensor) -> Any:
        """Subclasses, sparse tensors and the like are pickled their own way, which hands us their whole storages."""
        self.plain = False
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or is_lazy(tensor):
            return NotImplemented
        # torch's reducer for these two classes drops the lazy bits.
        if type(tensor) in (Tensor, Parameter) and tensor.is_leaf and (tensor.is_conj() or tensor.is_neg()):
            rebuild = Parameter if type(tensor) is Parameter else _with_requires_grad
            return rebuild, (tensor.detach().resolve_conj().resolve_neg(), tensor.requires_grad)
        if tensor.data_ptr():  # a wrapper subclass has no memory of its own
            storage = tensor.untyped_storage()
            self._group(storage).is_window |= storage.nbytes() > 2 * tensor.numel() * tensor.element_size() + _SLACK
        return NotImplemented

    def place(self, space: Space) -> None:
        """Give each leaf its range of the block, and copy what is not there yet."""
        for group in self._groups.values():
            if group.tensors or group.whole:
                self._place_group(group, space)
        starts = [space.reserve(array.nbytes) for _, array in self._arrays]
        if not (self._copies or starts):
            return
        address = space.address()
        for start, source, nbytes in self._copies:
            ctypes.memmove(address + start, source, nbytes)
        for (number, array), start in zip(self._arrays, starts):
            order: Any = "F" if array.flags.fnc else "C"  # as pickle would return it
            self.leaves[number] = (ARRAY, start, array.nbytes, array.dtype.char, array.shape, order)
            np.ndarray(array.shape, array.dtype, Memory.from_address(address + start), order=order)[...] = array

    def _place_group(self, group: _Group, space: Space) -> None:
        storage, tensors = group.storage, group.tensors
        start = space.start_of(storage)
        if start is None and (storage.is_shared() or (group.is_window and space.is_worth_sharing(storage))):
            # torch moves the storage to shared memory once, and later batches that use it cost no copy.
            self._place_views(group, storage, [0] * len(tensors))
        elif len(tensors) == 1 and not group.whole:
            number, tensor, span = tensors[0]
            if start is None:
                start = self._copy(space, tensor.data_ptr(), span)
            else:
                start += tensor.data_ptr() - storage.data_ptr()
            self.leaves[number] = (TENSOR, start, span, *_layout(tensor))
        elif group.whole or start is not None:
            if start is None:
                start = self._copy(space, storage.data_ptr(), storage.nbytes())
            self._place_views(group, (start, storage.nbytes()), [0] * len(tensors))
        else:
            self._place_runs(group, space)

    def _place_runs(self, group: _Group, space: Space) -> None:
        """Views of one storage keep sharing one, but of a dataset's large tensor only the parts in use are sent."""
        base = group.storage.data_ptr()
        group.tensors.sort(key=lambda item: item[1].data_ptr())
        runs: list[list[int]] = []  # first byte, end, bytes left out before it
        skipped = []
        for _, tensor, span in group.tensors:
            offset = tensor.data_ptr() - base
            first = offset // _ALIGNMENT * _ALIGNMENT
            if not runs:
                runs.append([first, 0, first])
            elif first > runs[-1][1]:
                runs.append([first, 0, runs[-1][2] + first - aligned(runs[-1][1])])
            runs[-1][1] = max(runs[-1][1], offset + span)
            skipped.append(runs[-1][2])
        nbytes = runs[-1][1] - runs[-1][2]
        start = space.reserve(nbytes)
        self._copies += [(start + first - gap, base + first, end - first) for first, end, gap in runs]
        self._place_views(group, (start, nbytes), skipped)

    def _place_views(self, group: _Group, where: Any, skipped: list[int]) -> None:
        self.plain = False
        for (number, tensor, _), gap in zip(group.tensors, skipped):
            offset = tensor.storage_offset() - gap // tensor.element_size()
            self.leaves[number] = (VIEW, len(self.storages), *_layout(tensor), offset)
        for number in group.whole:
            self.leaves[number] = (STORAGE, len(self.storages))
        self.storages.append(where)

    def _copy(self, space: Space, source: int, nbytes: int) -> int:
        start = space.reserve(nbytes)
        self._copies.append((start, source, nbytes))
        return start


def _layout(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return DTYPE_CODES[tensor.dtype], tuple(tensor.shape), tensor.stride()


def _with_requires_grad(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.requires_grad_(requires_grad)


def _is_inert(value: Any) -> bool:
    """Whether unpickling only stores what `value` holds, and `device=` would move all of it."""
    if isinstance(value, _INERT[:3]) or type(value) in _INERT:
        return True
    if type(value).__module__.startswith("numpy"):
        return not getattr(getattr(value, "dtype", None), "hasobject", False)
    is_record = dataclasses.is_dataclass(value) or (isinstance(value, tuple) and hasattr(value, "_fields"))
    return is_record and not hasattr(value, "to")
