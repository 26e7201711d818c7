"""A batch as it travels: its containers, usually pickled, and beside them its tensors and arrays in a block.

Each tensor, array or storage in the pickle is a call of `leaf(n)`, and entry n of `Packed.leaves` says how to make it.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import threading
from collections import OrderedDict, defaultdict
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.utils.data._utils import HAS_NUMPY

from devloader.engine.batches import blame
from devloader.engine.batches.placing import Placer, Slot, Space
from devloader.engine.batches.tensors import is_plain

if HAS_NUMPY:
    import numpy as np

_LIFT_ARRAYS_FROM = 1 << 10  # a smaller one is quicker left in the pickle
_INERT = (type, FunctionType, BuiltinFunctionType, OrderedDict, defaultdict)
# Classes whose instances differ in what matters here: the device, or a dtype that holds objects.
_VARIED = (torch.UntypedStorage, np.ndarray, np.void) if HAS_NUMPY else (torch.UntypedStorage,)
_get_entry = attrgetter("entry")

unpacking = threading.local()


def leaf(number: int) -> Any:
    return unpacking.leaves[number]


class Packed(NamedTuple):
    # The commonest batches need no pickle: None for a list of the leaves, and the keys for a dict of them.
    containers: bytes | list[str] | None
    leaves: list[tuple[Any, ...]]
    storages: list[Any]  # a range of the block, or a storage that goes by torch's own sharing
    plain: bool  # each tensor is a dense TENSOR leaf, and no code of the user's sees it on the way


def pack(batch: Any, space: Space) -> Packed:
    if type(batch) is list and set(map(type, batch)) == {Slot}:
        return Packed(None, list(map(_get_entry, batch)), [], True)
    if type(batch) is dict and set(map(type, batch.values())) == {Slot} and set(map(type, batch)) == {str}:
        return Packed(list(batch), list(map(_get_entry, batch.values())), [], True)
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
    if not packer.leaves:
        return Packed(buffer.getvalue(), [], [], packer.plain)
    placer = Placer(space, packer.leaves, packer.unusual)
    placer.place()
    return Packed(buffer.getvalue(), packer.leaves, placer.storages, packer.plain and placer.all_dense)


class _Packer(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.leaves: list[Any] = []  # what was lifted out; for a slot, its entry
        self.unusual: list[Tensor] = []
        self.plain = True
        self._judged: set[type] = set()  # classes whose instances are all left to pickle

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tensor and is_plain(value):
            return self._lift(value)
        if kind in self._judged or value is leaf:
            return NotImplemented
        if kind is Slot:
            return self._lift(value.entry)
        if not hasattr(self, "dispatch_table"):  # multiprocessing's reducers; most batches need no copy of them
            self.dispatch_table = ForkingPickler(io.BytesIO()).dispatch_table
        if HAS_NUMPY and kind is np.ndarray and value.dtype.kind in "biufc":
            if value.nbytes < _LIFT_ARRAYS_FROM or not value.dtype.isnative or value.dtype.metadata is not None:
                return NotImplemented
            return self._lift(value)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return self._lift(value)
        if isinstance(value, Tensor):
            return self._reduce_unusual(value)
        self.plain = self.plain and _is_inert(value)
        if not isinstance(value, _VARIED):
            self._judged.add(kind)
        return NotImplemented

    def _lift(self, value: Any) -> tuple[Any, ...]:
        self.leaves.append(value)
        return leaf, (len(self.leaves) - 1,)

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
            self.unusual.append(tensor)
        return NotImplemented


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
