"""The iterators behind a loader. docs/architecture.md says how the parts fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from devloader.engine.iterators.in_process import InProcessIterator
from devloader.engine.iterators.torch_transport import TorchTransportIterator
from devloader.engine.iterators.workers import WorkerIterator
from devloader.engine.plan import Plan, state_of
from devloader.engine.support import usable_context
from devloader.monitor import Recorder

__all__ = ["make_iterator", "recorder_of"]


def make_iterator(loader: Any, device_of: Callable[[Any], object] = lambda loader: None) -> _BaseDataLoaderIter:
    """An iterator for any of torch's loaders, ours or not. `device_of` is asked at each epoch."""
    plan = Plan(loader, device_of)
    if loader.num_workers == 0:
        return InProcessIterator(loader, plan)
    loader.check_worker_number_rationality()
    context = usable_context(loader.multiprocessing_context) if plan.own_engine else None
    return TorchTransportIterator(loader, plan) if context is None else WorkerIterator(loader, plan, context)


def recorder_of(loader: Any) -> Recorder:
    return state_of(loader).recorder
