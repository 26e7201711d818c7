"""`pin_memory=True`: containers come out as the installed torch's pin helper leaves them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from torch import Tensor

from devloader.engine.batches.collation import Allocate
from devloader.engine.batches.tensors import is_dense, is_plain
from devloader.engine.delivery.base import Delivery, Finish
from devloader.engine.delivery.containers import map_tensors
from devloader.engine.delivery.copier import Copier, Copies
from devloader.vendors import Card, torch_pinning


class PinnedDelivery(Delivery):
    memory = "pinned"
    looks_ahead = True

    def __init__(self, card: Card) -> None:
        self._card = card
        self._copier = Copier(card)

    def allocator(self) -> Allocate:
        return self._copier.allocate

    def begin(self, batch: Any) -> Finish:
        copies = self._copier.start()
        with self._card.current():
            pinned = self._pin(batch, copies)

        def finish() -> Any:
            copies.wait()
            return pinned

        return finish

    def close(self) -> None:
        self._copier.close()

    def _pin(self, data: Any, copies: Copies) -> Any:
        kind = type(data)
        if isinstance(data, Tensor):
            is_ordinary = is_plain(data) and is_dense(data) and not data.is_pinned()
            return copies.pinned(data) if is_ordinary else self._card.pin(data)
        if kind is dict:
            return {key: self._pin(value, copies) for key, value in data.items()}
        if kind is list or kind is tuple:
            items = [self._pin(item, copies) for item in data]
            return kind(items) if torch_pinning.KEEPS_TUPLES else items
        if kind in (str, int, float, bytes):
            return data
        is_container = isinstance(data, (Mapping, Sequence)) and not isinstance(data, (str, bytes))
        if hasattr(data, "pin_memory") and (torch_pinning.HOOK_FIRST or not is_container):
            return data.pin_memory()
        if is_container:
            return self._pin_container(data, copies)
        if dataclasses.is_dataclass(data) and not isinstance(data, type):  # torch leaves these unpinned

            def pin(part: Any) -> Any:
                return self._pin(part, copies)

            return map_tensors(data, pin, hook="pin_memory", delegate=pin, before_rebuilding=copies.wait)
        return data

    def _pin_container(self, data: Any, copies: Copies) -> Any:
        pinned: Any
        if isinstance(data, Mapping):
            pinned = {key: self._pin(value, copies) for key, value in data.items()}
        else:
            pinned = [self._pin(item, copies) for item in data]
        copies.wait()  # the container's own code may read them
        if isinstance(data, tuple) and hasattr(data, "_fields"):
            return type(data)(*pinned)
        if isinstance(data, tuple) and not torch_pinning.KEEPS_TUPLES:
            return pinned
        try:
            if not (torch_pinning.COPIES_CONTAINERS and isinstance(data, (MutableMapping, MutableSequence))):
                return type(data)(pinned)
            clone = copy.copy(data)
            if isinstance(clone, MutableMapping):
                clone.update(pinned)
            else:
                for position, item in enumerate(pinned):
                    clone[position] = item
        except TypeError:
            return pinned
        return clone
