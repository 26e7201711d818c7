"""The fields of a batch or a sample, by path, for measuring and for messages."""

from __future__ import annotations

import copyreg
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from devloader.monitor import Field

SCALARS: frozenset[type] = frozenset({str, bytes, int, float, bool, complex, type(None)})
_ATOMS: tuple[type, ...] = (*SCALARS, torch.Tensor, type, ModuleType)
# Levels that are looked into. It also ends the search of a batch that contains itself.
MOST_DEPTH = 8


def children(value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds, each with the step that leads to it, such as `['image']` or `.boxes`."""
    if isinstance(value, _ATOMS):
        return
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", child) for key, child in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", child) for name, child in zip(value._fields, value))
    elif isinstance(value, (list, tuple)):
        yield from ((f"[{position}]", child) for position, child in enumerate(value))
    else:
        yield from ((f".{name}", child) for name, child in attributes(value).items())


def attributes(value: Any) -> dict[str, Any]:
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return {**{name: getattr(value, name) for name in slots if hasattr(value, name)}, **getattr(value, "__dict__", {})}


def is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def measure(batch: Any) -> int:
    """The bytes in the tensors and arrays of `batch`."""
    return survey(batch)[0]


def survey(batch: Any) -> tuple[int, int]:
    """Those bytes, and how many values it looked at. Quick, as it runs on every batch: it opens no inner object."""
    total, pending, seen = 0, [batch], set()
    for value in pending:
        if isinstance(value, torch.Tensor):
            total += value.numel() * value.element_size()
        elif type(value) in SCALARS or id(value) in seen:
            continue
        elif isinstance(value, (list, tuple)):
            if value and not (type(value[0]) in SCALARS and len(value) > 8 and type(value[-1]) is type(value[0])):
                pending += value
            seen.add(id(value))
        elif isinstance(value, (dict, UserDict)):
            pending += value.values()
            seen.add(id(value))
        elif is_array(value):
            total += value.nbytes
        elif value is batch:  # any other object might lead to the whole dataset
            pending += attributes(value).values()
            seen.add(id(value))
    return total, len(pending)


def largest_fields(batch: Any) -> list[Field]:
    found = []
    seen = set()
    level = [("batch", batch)]
    for _ in range(MOST_DEPTH):
        level, parents = [], level
        for path, value in parents:
            if is_array(value) or (isinstance(value, torch.Tensor) and not value.is_nested):
                found.append(Field(path, tuple(value.shape), str(value.dtype), measure(value)))
            elif id(value) not in seen:
                seen.add(id(value))
                level += [(path + step, child) for step, child in children(value)]
    return sorted(found, key=lambda field: -field.nbytes)
