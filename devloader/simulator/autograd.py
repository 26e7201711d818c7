"""Backward passes. The engine makes gradients where no mode sees, so hooks put them on their card."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from devloader.simulator.host import Host, running

__tracebackhide__ = True

_SOURCE = "devloader.source"


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def mark_transfer(host: Host, node: Any, source: int | None) -> None:
    """`node` is the backward of a copy from `source`: the graph behind it is on that device."""

    def send_back(gradients: tuple[torch.Tensor | None, ...], _: object) -> tuple[torch.Tensor | None, ...]:
        # Left alone the node would pass its gradient on, and one storage would be on two devices.
        copies = tuple(None if each is None else each.clone() for each in gradients)
        _place(host, source, copies)
        return copies

    node.metadata[_SOURCE] = source
    node.register_hook(send_back)


class Engine:
    """Wraps autograd's engine. `simulating` turns the mode back on, for hooks and custom functions."""

    def __init__(self, engine: Any, simulating: Callable[[], AbstractContextManager[object]]) -> None:
        self._engine = engine
        self._simulating = simulating

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        host = running()
        with torch._C.DisableTorchFunction():
            handles = _place_gradients(host, tensors)
        try:
            with self._simulating():
                gradients = self._engine.run_backward(tensors, *args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()
        # Only torch.autograd.grad gets any back.
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs")
        for tensor, gradient in zip(inputs or (), gradients or ()):
            if isinstance(tensor, torch.Tensor):
                _place(host, host.memory.card_of(tensor), [gradient])
        return gradients


def _place_gradients(host: Host, roots: Iterable[Any]) -> list[Any]:
    """Hook each node that is on a card, to put the gradients it receives there. Returns the hooks' handles."""
    pending: list[tuple[Any, int | None]] = [
        (root.grad_fn, host.memory.card_of(root)) for root in roots if isinstance(root, torch.Tensor)
    ]
    seen, handles = set(), []
    while pending:
        node, card = pending.pop()
        if node is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        if card is not None:
            host.start()
            handles.append(node.register_prehook(functools.partial(_place, host, card)))
        card = node.metadata.get(_SOURCE, card)
        pending += [(earlier, card) for earlier, _ in node.next_functions]
    return handles


def _place(host: Host, card: int | None, gradients: Iterable[torch.Tensor | None]) -> None:
    for gradient in gradients:
        if gradient is not None:
            host.memory.place(gradient, card)
