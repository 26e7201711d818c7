"""A list of plain integers as an array, with no Python work for each item."""

from __future__ import annotations

import marshal
import sys
from typing import Any

COMPACT_FROM = 128  # indices; a shorter list is as quick to pickle


class Rows(bytearray):
    """Indices as 32-bit integers."""

    def tolist(self) -> list[int]:
        return memoryview(self).cast("i").tolist()


def as_given(index: Any) -> Any:
    """What the sampler gave."""
    return index.tolist() if type(index) is Rows else index


def as_rows(indices: Any) -> Rows | None:
    """None unless `indices` is a list of `int`, to the letter: a dataset may treat a bool or a NumPy integer apart."""
    if type(indices) is not list or not indices or type(indices[0]) is not int or sys.byteorder != "little":
        return None
    try:
        # Five bytes for the list, then "i" and four bytes for each exact int that fits. Anything else has another tag.
        rows = Rows(marshal.dumps(indices, 2)[5:])
    except ValueError:
        return None
    if rows[::5] != b"i" * len(indices):
        return None
    del rows[::5]
    return rows
