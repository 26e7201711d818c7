"""Huge pages for blocks. They are several times quicker to get, and a hundred times quicker to map and to free.

Linux leaves them off for shared memory by default, but from 6.1 it makes them on request.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from devloader.engine.libc import libc

HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")


def _are_allowed() -> bool:
    with suppress(OSError):
        is_our_size = int((_SETTINGS / "hpage_pmd_size").read_text()) == HUGE_PAGE
        return is_our_size and "[never]" not in (_SETTINGS / "enabled").read_text()
    return False


# Until the first refusal: the kernel is then too old, or has searched for a free one in vain.
_worth_asking = _are_allowed()


def extend(fd: int, address: int, length: int, stop: int) -> None:
    """Grow a file, mapped at `address`, from `length` towards `stop` by the huge pages that fit. It may leave holes."""
    global _worth_asking
    starts = range(length + -length % HUGE_PAGE, stop - HUGE_PAGE + 1, HUGE_PAGE)
    if starts and _worth_asking:
        for start in starts:
            os.pwrite(fd, b"\0", start + HUGE_PAGE - 1)  # the kernel makes none out of nothing but holes
        _worth_asking = libc().madvise(address + starts[0], len(starts) * HUGE_PAGE, _MADV_COLLAPSE) == 0
