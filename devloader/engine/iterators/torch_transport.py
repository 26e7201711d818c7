"""Workers on torch's own collation and queues, with our pinning and delivery."""

from __future__ import annotations

import multiprocessing
import os
from time import perf_counter
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from devloader.engine.batches import blame
from devloader.engine.batches.fields import measure
from devloader.engine.iterators.base import Iterator, LoaderView
from devloader.engine.plan import Plan


class TorchTransportIterator(Iterator, _MultiProcessingDataLoaderIter):
    def __init__(self, loader: Any, plan: Plan) -> None:
        self._pid = os.getpid()
        self._prepare(loader, plan)
        super().__init__(LoaderView(loader, own_engine=False))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._end_epoch()
            self._plan = self._plan.renewed(loader)
        super()._reset(loader, first_iter)
        self._start_epoch("torch", (loader.multiprocessing_context or multiprocessing).get_start_method())

    def _next_data(self) -> Any:
        asked = perf_counter()
        try:
            batch = super()._next_data()  # type: ignore[no-untyped-call]
        except StopIteration:
            self._end_epoch()
            raise
        nbytes, arrived = measure(batch), perf_counter()
        batch = self._deliver(batch, nbytes)
        self._record(batch, None, asked, 0.0, 0.0, perf_counter() - arrived, nbytes)
        return batch

    def _process_data(self, *args: Any) -> Any:
        try:
            return super()._process_data(*args)  # type: ignore[no-untyped-call]
        except StopIteration as error:
            raise blame.stopped_early() from error

    def _shutdown_workers(self) -> None:
        if self._pid == os.getpid() and hasattr(self, "_workers_status"):
            self._end_epoch()
            super()._shutdown_workers()
