"""Memory files and mappings of them, and what becomes of both at a fork."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from devloader.engine.interrupts import HeldInterrupt
from devloader.engine.libc import checked, libc
from devloader.engine.memory.huge_pages import HUGE_PAGE

MAP_POPULATE = 0x8000  # in the mmap module from Python 3.10
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
ALIGNMENT = 64  # of a tensor's memory, as in torch: the rounding in some kernels depends on it

# `Memory.from_address(a)` is a buffer of whatever lies at `a`. ctypes would build a new type for each exact length.
Memory: Any = ctypes.c_ubyte * (sys.maxsize // 2)


class _Closable(Protocol):
    def close(self) -> None: ...


# What a forked child must let go of: it would keep memory alive, and hide the parent's death from its workers.
closed_on_fork: weakref.WeakSet[_Closable] = weakref.WeakSet()


def _close_inherited() -> None:
    for resource in list(closed_on_fork):
        resource.close()


def on_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


on_fork(after_in_child=_close_inherited)


class Descriptor:
    """A file descriptor that closes with its last reference, so that whatever an error drops is not leaked."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _close(fd)

    __del__ = close


def memory_file() -> Descriptor:
    """A new file in memory, outside /dev/shm and its size limit. Some builds of Python lack `os.memfd_create`."""
    if not hasattr(libc(), "memfd_create"):
        raise OSError(errno.ENOSYS, "this C library has no memfd_create")
    return Descriptor(checked(libc().memfd_create(b"devloader", _MFD_CLOEXEC)))


def whole_pages(nbytes: int, page: int = mmap.PAGESIZE) -> int:
    return -(-nbytes // page) * page


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def advise(address: int, nbytes: int, advice: int) -> None:
    """`madvise` on the pages that lie wholly inside the range. Failing to take advice is no error."""
    start = whole_pages(address)
    length = (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        libc().madvise(start, length, advice)


class Mapping:
    """A file mapped shared, until it and every buffer on it are gone. Python's mmap would keep a descriptor."""

    alive: ClassVar[weakref.WeakSet[Mapping]] = weakref.WeakSet()

    def __init__(self, file: Descriptor, size: int) -> None:
        self.size = size
        with HeldInterrupt():
            self.address = self._map_aligned(file, size)
            weakref.finalize(self, libc().munmap, self.address, size).atexit = False
        self.alive.add(self)

    def at(self, start: int) -> Any:
        """A buffer that begins at `start`, and keeps this mapping."""
        memory = Memory.from_address(self.address + start)
        memory.mapping = self
        return memory

    def populate(self, file: Descriptor, start: int, stop: int) -> None:
        """Enter these pages in the page table at once, which is several times cheaper than a fault for each."""
        self._map(file, self.address + start, start, stop - start, mmap.MAP_SHARED | _MAP_FIXED | MAP_POPULATE)

    def make_private(self, file: Descriptor) -> None:
        """Copy on write from now on, at the same address."""
        self._map(file, self.address, 0, self.size, mmap.MAP_PRIVATE | _MAP_FIXED)

    def _map_aligned(self, file: Descriptor, size: int) -> int:
        """Huge pages are mapped whole only at a multiple of their size."""
        if size < HUGE_PAGE:
            return self._map(file, 0, 0, size, mmap.MAP_SHARED)
        room = self._map(file, 0, 0, size + HUGE_PAGE, mmap.MAP_SHARED)
        address = whole_pages(room, HUGE_PAGE)
        libc().munmap(room, address - room)
        libc().munmap(address + size, room + HUGE_PAGE - address)
        return self._map(file, address, 0, size, mmap.MAP_SHARED | _MAP_FIXED)

    @staticmethod
    def _map(file: Descriptor, address: int, offset: int, size: int, flags: int) -> int:
        return checked(libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fd, offset))
