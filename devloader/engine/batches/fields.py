"""The fields of a batch or a sample, by path, for measuring and for messages."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from devloader.monitor import Field

_ATOMS = (str, bytes, int, float, complex, type(None), torch.Tensor, type, ModuleType)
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
    slots = getattr(value, "__slots__", ())
    names = [slots] if isinstance(slots, str) else [*slots, *getattr(value, "__dataclass_fields__", ())]
    found = {name: getattr(value, name) for name in names if not name.startswith("__") and hasattr(value, name)}
    return {**found, **getattr(value, "__dict__", {})}


def is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def measure(batch: Any, depth: int = 0) -> int:
    """The bytes in the tensors and arrays of `batch`. Quick, as it runs on every batch: containers only."""
    if isinstance(batch, torch.Tensor):
        return batch.numel() * batch.element_size()
    if type(batch) is dict:
        batch = batch.values()
    elif isinstance(batch, (list, tuple)):
        if len(batch) > 8 and type(batch[0]) in _ATOMS[:3] and type(batch[-1]) is type(batch[0]):
            return 0
    elif isinstance(batch, _ATOMS):
        return 0
    elif is_array(batch):
        return int(batch.nbytes)
    elif isinstance(batch, Mapping):
        batch = batch.values()
    else:
        return 0
    total = 0
    if depth < MOST_DEPTH:
        for child in batch:
            total += child.numel() * child.element_size() if type(child) is torch.Tensor else measure(child, depth + 1)
    return total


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
