"""How many bytes of the engine's memory files this process and its workers keep alive, as the kernel counts them."""

import contextlib
import ctypes
import gc
import mmap
import multiprocessing
import os
from pathlib import Path

_NAME = "/memfd:devloader"


def _resident_bytes(start, end):
    # For a file in memory, mincore tells which pages exist, whether or not this process has touched them.
    pages = ctypes.create_string_buffer((end - start) // mmap.PAGESIZE)
    ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(end - start), pages)
    return mmap.PAGESIZE * sum(page & 1 for page in pages.raw)


def _files():
    sizes = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if _NAME in line:
            span, _, _, _, inode = line.split()[:5]
            sizes[int(inode)] = max(sizes.get(int(inode), 0), _resident_bytes(*(int(x, 16) for x in span.split("-"))))
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children())):
        for link in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(FileNotFoundError):  # closed since it was listed
                if os.readlink(link).startswith(_NAME):
                    status = link.stat()
                    sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def meter():
    """A function that gives the bytes in the files made from now on."""
    gc.collect()
    earlier = set(_files())
    return lambda: sum(size for inode, size in _files().items() if inode not in earlier)
