"""The kinds of object that batches are made of, with the habits of those in well-known libraries."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: Any
    second: Any = None


@dataclasses.dataclass(frozen=True)
class FrozenRecord:
    first: Any
    second: Any = None


@dataclasses.dataclass
class SlottedRecord:
    __slots__ = ("first", "second")
    first: Any
    second: Any


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)


class TaggedList(list):
    tag = None


class TaggedDict(dict):
    tag = None


def tagged(container):
    container.tag = "kept"
    return container


class Row(tuple):
    pass


class ReadOnlyMapping(Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class SizedMapping(ReadOnlyMapping):
    """Cannot be rebuilt from its items alone."""

    def __init__(self, items, batch_size):
        super().__init__(items)
        self.batch_size = batch_size


class ReadOnlySequence(Sequence):
    def __init__(self, items):
        self._items = list(items)

    def __getitem__(self, index):
        return self._items[index]

    def __len__(self):
        return len(self._items)


class Encoding(collections.UserDict):
    """Like a tokenizer's output: state beside its items, pickling of its own, and items as attributes."""

    def __init__(self, data=None, offsets=None):
        super().__init__(data)
        self.offsets = offsets

    def __getattr__(self, name):
        if name == "data" or name not in self.data:
            raise AttributeError(name)
        return self.data[name]

    def __getstate__(self):
        return self.data, self.offsets

    def __setstate__(self, state):
        self.data, self.offsets = state


def graph(fields):
    """Like a batch of graphs: its class is made at run time, and only its reducer can make that again."""
    kind = type("Graph", (Holder,), {"__reduce__": lambda self: (graph, (vars(self),))})
    return kind(**fields)


class Image(torch.Tensor):
    """A subclass with attributes."""


class Scan(torch.Tensor):
    """A subclass that registers a reducer with multiprocessing."""


def subclassed(kind, tensor, spacing=0.5):
    result = tensor.as_subclass(kind)
    result.spacing = spacing
    return result


ForkingPickler.register(Scan, lambda scan: (subclassed, (Scan, scan.as_subclass(torch.Tensor), "by its reducer")))

# Each makes a container of two things.
COLLATABLE = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "dict": lambda a, b: {"b": a, 0: b},
    "namedtuple": Pair,
    "OrderedDict": lambda a, b: collections.OrderedDict(z=a, y=b),
    "defaultdict": lambda a, b: collections.defaultdict(list, z=a, y=b),
    "deque": lambda a, b: collections.deque([a, b]),
    "UserList": lambda a, b: collections.UserList([a, b]),
    "list subclass": lambda a, b: tagged(TaggedList([a, b])),
    "dict subclass": lambda a, b: tagged(TaggedDict(z=a, y=b)),
    "tuple subclass": lambda a, b: Row((a, b)),
    "read-only mapping": lambda a, b: ReadOnlyMapping({"z": a, "y": b}),
    "mapping with arguments": lambda a, b: SizedMapping({"z": a, "y": b}, 2),
    "read-only sequence": lambda a, b: ReadOnlySequence([a, b]),
    "encoding": lambda a, b: Encoding({"ids": a, "mask": b}, offsets=[(0, 3)]),
}
RECORDS = {"dataclass": Record, "frozen dataclass": FrozenRecord, "slotted dataclass": SlottedRecord}
CONTAINERS = {
    **COLLATABLE,
    **RECORDS,
    "object": lambda a, b: Holder(first=a, second=b),
    "run-time class": lambda a, b: graph({"x": a, "edges": b}),
}
