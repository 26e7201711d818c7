"""A block is one memory file that carries one batch at a time. The main process and workers each map it."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from typing import ClassVar, Protocol

from devloader.engine.memory import huge_pages
from devloader.engine.memory.system import Descriptor, Mapping, closed_on_fork, memory_file, whole_pages
from devloader.vendors import Card


class Borrower(Protocol):
    def forget(self, block_id: bytes) -> None: ...


class Block:
    open: ClassVar[weakref.WeakSet[Block]] = weakref.WeakSet()

    mapping: Mapping  # there from the first `read` or `write` until `close`

    def __init__(self, block_id: bytes, file: Descriptor) -> None:
        self.id = block_id
        self.file = file
        self.size = 0  # the most that this process has seen it carry
        self.roomy_trips = 0  # batches in a row that filled less than half of it
        self.borrowers: weakref.WeakSet[Borrower] = weakref.WeakSet()  # the workers that have the file open
        self._populated = 0
        self._driver: object = None
        self._unregister: weakref.finalize[..., Block] | None = None
        self.open.add(self)
        closed_on_fork.add(self)

    @classmethod
    def create(cls) -> Block:
        return cls(os.urandom(8), memory_file())

    def read(self, nbytes: int) -> None:
        """Map the first `nbytes`, which a worker has written."""
        if nbytes > self.size:
            self.unregister()
            self._cover(whole_pages(nbytes))

    def write(self, nbytes: int) -> None:
        """Map the first `nbytes`, and grow the file to hold them."""
        if nbytes <= self._populated:
            return
        stop = whole_pages(nbytes)
        self._cover(stop)
        length = os.fstat(self.file.fd).st_size
        if stop > length:
            try:
                huge_pages.extend(self.file.fd, self.mapping.address, length, stop)
                # Not ftruncate: this fails now, where a page that cannot be had later would be SIGBUS.
                os.posix_fallocate(self.file.fd, length, stop - length)
            except OSError:
                os.ftruncate(self.file.fd, length)  # the next borrower takes its length to mean no holes
                raise
        self.mapping.populate(self.file, self._populated, stop)
        self._populated = stop

    def register(self, card: Card) -> bool:
        """Have the card's driver page-lock the block, until it grows or closes. False if the driver declines."""
        if self._driver is not card.driver:
            self.unregister()
        if self._unregister is None and card.register(self.mapping.address, self.size):
            self._driver = card.driver
            # The finalizer holds the mapping, which must outlast the registration.
            self._unregister = weakref.finalize(self, _unregister, card, self.mapping, os.getpid())
            self._unregister.atexit = False
        return self._unregister is not None

    def unregister(self) -> None:
        undo, self._unregister = self._unregister, None
        if undo is not None:
            undo()

    def close(self) -> None:
        """Buffers on the mapping stay valid, and the memory goes with the last of them."""
        self.unregister()
        self.file.close()
        vars(self).pop("mapping", None)
        self.open.discard(self)
        for borrower in list(self.borrowers):
            borrower.forget(self.id)
        self.borrowers.clear()

    def _cover(self, size: int) -> None:
        if not self.size or size > self.mapping.size:
            # Address space beyond the file costs no memory, and lets a block grow a little without moving.
            self.mapping = Mapping(self.file, whole_pages(size + size // 4))
            self._populated = 0
        self.size = size


def _unregister(card: Card, mapping: Mapping, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(Exception):  # clean-up must go on when the driver has failed or gone
            card.unregister(mapping.address)
