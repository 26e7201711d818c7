"""The block that a worker is filling. Only the borrower writes to a block or grows it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from devloader.engine.batches.placing import Slot
from devloader.engine.batches.tensors import CPU, contiguous_strides, size_of, tensor_over
from devloader.engine.memory.block import Block
from devloader.engine.memory.limits import explain_no_memory, fits_in_dev_shm
from devloader.engine.memory.system import Descriptor, Mapping, aligned

# A smaller tensor is quicker made on the heap and copied.
_PLACE_FROM = 32 << 10
_SHARE_AT_ONCE_FROM = 256 << 20
_MOST_WINDOWED = 32


class Workspace:
    def __init__(self) -> None:
        self.used = 0
        self._backed = 0  # how much of that the block has grown to hold
        self._blocks: dict[bytes, Block] = {}
        self._block: Block | None = None
        self._loan: Block | None = None
        # Storages made in the block, by identity: a reference that keeps that identity unique, start, address.
        self._placed: dict[int, tuple[StorageWeakRef, int, int]] = {}
        self._collating_thread: int | None = None
        self._outputs_are_kept = False
        self._windowed: list[StorageWeakRef] = []

    def begin(self, loan: bytes | None, files: list[Descriptor], forgotten: list[bytes]) -> None:
        for block_id in forgotten:
            if block_id in self._blocks:
                self._blocks.pop(block_id).close()
        if loan is not None and files:
            self._blocks[loan] = Block(loan, files[0])
        self._block = self._loan = None if loan is None else self._blocks[loan]
        self.used = self._backed = 0

    def collating(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        """Tensors are made in the block only inside this call: what a dataset makes, it may well keep."""
        if not self._outputs_are_kept:
            self._collating_thread = threading.get_ident()
        try:
            return collate(samples)
        finally:
            self._collating_thread = None

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if size_of(shape, dtype) < _PLACE_FROM or self._collating_thread != threading.get_ident():
            return torch.empty(shape, dtype=dtype, device=CPU)
        return self._place(shape, dtype)

    def allocate_early(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """None once a tensor has been kept in the block, as a stored traceback keeps the samples loaded so far."""
        return None if self._outputs_are_kept else self._place(shape, dtype)

    def _place(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = size_of(shape, dtype)
        start = self.reserve(nbytes)
        tensor = tensor_over(self._grown().at(start), nbytes, dtype, shape, contiguous_strides(shape))
        reference = StorageWeakRef(tensor.untyped_storage())
        self._placed[reference.cdata] = (reference, start, tensor.data_ptr())
        return tensor

    def slot(self, shape: Sequence[int], dtype: torch.dtype) -> Slot | Tensor:
        nbytes = size_of(shape, dtype)
        if not nbytes:
            return self.allocate(shape, dtype)
        start = self.reserve(nbytes)
        return Slot(self._grown().address, start, nbytes, dtype, shape)

    def reserve(self, nbytes: int) -> int:
        start = aligned(self.used)
        self.used = start + nbytes
        return start

    def address(self) -> int:
        return self._grown().address

    def _grown(self) -> Mapping:
        try:
            if self._block is None:
                self._block = Block.create()
            self._block.write(self.used or 1)
        except OSError as error:
            wanted, self.used = self.used, self._backed
            raise explain_no_memory(error, wanted) from None
        self._backed = self.used
        return self._block.mapping

    def start_of(self, storage: torch.UntypedStorage) -> int | None:
        placed = self._placed.get(storage._cdata)
        return placed[1] if placed is not None and placed[2] == storage.data_ptr() else None

    def is_worth_sharing(self, storage: torch.UntypedStorage) -> bool:
        """For a storage that a batch uses little of: whether to move it to /dev/shm once, or copy it every time."""
        self._windowed = [earlier for earlier in self._windowed[-_MOST_WINDOWED:] if not earlier.expired()]
        is_kept = any(earlier.cdata == storage._cdata for earlier in self._windowed)
        if not is_kept:
            self._windowed.append(StorageWeakRef(storage))
        return (is_kept or storage.nbytes() >= _SHARE_AT_ONCE_FROM) and fits_in_dev_shm(storage.nbytes())

    def is_spoilt(self) -> bool:
        """Whether collate_fn has kept a tensor in the block, as mixup may. Ask once the batch has been dropped."""
        if not self._placed:
            return False
        placed, self._placed = self._placed, {}
        spoilt = not all(reference.expired() for reference, _, _ in placed.values())
        self._outputs_are_kept |= spoilt
        return spoilt

    def move_out(self) -> None:
        """Leave the block to the tensors that are kept in it, and put the batch in a new one."""
        old, used = self._block, self.used
        assert old is not None
        self._block, self.used = None, 0
        self._blocks.pop(old.id, None)
        if used:
            self.reserve(used)
            ctypes.memmove(self.address(), old.mapping.address, used)
        old.close()

    def finish(self) -> tuple[bytes | None, list[Descriptor]]:
        """The id of the block that holds the batch, and its descriptor if the main process has yet to get it."""
        block = self._block
        if block is None or not self.used:
            return None, []
        self._blocks[block.id] = block
        return block.id, [] if block is self._loan else [block.file]
