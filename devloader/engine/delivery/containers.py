"""Replacing the tensors in any container, and changing nothing else about it."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from operator import is_
from types import ModuleType
from typing import Any

from torch import Tensor

from devloader.engine.batches.fields import SCALARS, attributes

_CONTAINERS = (Mapping, list, tuple, set, frozenset, collections.deque, collections.UserList)


def map_tensors(
    batch: Any,
    convert: Callable[[Tensor], Any],
    *,
    hook: str,
    delegate: Callable[[Any], Any],
    before_rebuilding: Callable[[], None] = lambda: None,
) -> Any:
    """`batch` with `convert` applied to each tensor, and `delegate` to each object that has the method `hook`.

    The original stays as it is, and so does any part that holds no tensor. What appears twice is converted once.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def visit(value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) not in done:
            done[id(value)] = (value, value)  # where a cycle ends
            done[id(value)] = (value, convert(value) if isinstance(value, Tensor) else rebuild(value, kind))
        return done[id(value)][1]

    def changed(old: Iterable[Any]) -> list[Any] | None:
        old = list(old)
        new = [visit(item) for item in old]
        return None if all(map(is_, old, new)) else new

    def rebuild(value: Any, kind: Any) -> Any:
        if kind not in (dict, list, tuple) and callable(getattr(kind, hook, None)):
            return delegate(value)
        if isinstance(value, _CONTAINERS):
            items = changed(value.values() if isinstance(value, Mapping) else value)
            if items is None:
                return value
            if kind not in (dict, list, tuple):
                before_rebuilding()  # the container's own code may read the tensors
            try:
                return _with_items(value, items)
            except TypeError:  # it cannot be made from its items, but it keeps them somewhere
                if not attributes(value):
                    raise
        elif isinstance(value, ModuleType) or (callable(value) and not dataclasses.is_dataclass(kind)):
            return value
        fields = attributes(value)
        items = changed(fields.values())
        return value if items is None else _with_attributes(value, zip(fields, items))

    try:
        return visit(batch)
    finally:
        done.clear()  # these functions refer to each other, and the batch must not wait for the garbage collector


def _with_items(container: Any, items: list[Any]) -> Any:
    kind = type(container)
    if isinstance(container, (tuple, set, frozenset)):
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return kind(dict(zip(container, items)))
    # copy.copy of a class that wraps a dict would share that dict with the original.
    clone = copy.copy(container)
    for name, inner in getattr(clone, "__dict__", {}).items():
        if type(inner) in (dict, collections.OrderedDict) and inner is vars(container).get(name):
            vars(clone)[name] = inner.copy()
    for key, item in zip(list(container) if isinstance(container, Mapping) else range(len(items)), items):
        clone[key] = item
    return clone


def _with_attributes(record: Any, fields: Iterable[tuple[str, Any]]) -> Any:
    clone = copy.copy(record)
    for name, value in fields:
        object.__setattr__(clone, name, value)  # it may be frozen
    return clone
