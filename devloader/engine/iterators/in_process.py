"""No workers. Batches are ordinary resizable tensors, as torch's are, so the arena plays no part."""

from __future__ import annotations

import os
from threading import get_ident
from time import perf_counter
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import _DatasetKind, _SingleProcessDataLoaderIter

from devloader import monitor
from devloader.engine.batches import blame
from devloader.engine.batches.collation import Collator
from devloader.engine.batches.fetching import IDLE, Fetcher
from devloader.engine.batches.fields import survey
from devloader.engine.delivery.base import Delivery
from devloader.engine.iterators.base import Iterator, LoaderView
from devloader.engine.plan import Plan

# Measuring a batch of many Python values can take longer than loading it. Past the first few, each value puts off the
# next measurement by about twenty times its cost, and batches until then count as the same size.
_FREE_VALUES = 24
_PAUSE_PER_VALUE = 4e-6


class InProcessIterator(Iterator, _SingleProcessDataLoaderIter):
    def __init__(self, loader: Any, plan: Plan) -> None:
        self._prepare(loader, plan)
        self._pid = os.getpid()
        self._nbytes, self._measure_at = 0, 0.0
        self._watch = monitor.watch(self._recorder, plan.stall_seconds)
        super().__init__(LoaderView(loader, plan.own_engine))
        self._start_epoch("devloader" if plan.own_engine else "torch")
        self._stays_on_host = type(self._delivery) is Delivery
        if plan.own_engine:
            collator = Collator(self._delivery.allocator(), in_worker=get_worker_info() is not None)
            self._dataset_fetcher = fetcher = Fetcher(self._dataset_fetcher, collator, [IDLE])
            self._watch.sample = fetcher.describe

    def _next_data(self) -> Any:
        watch, fetcher = self._watch, self._dataset_fetcher
        watch.thread = get_ident()
        watch.since = asked = perf_counter()
        index = stop = None
        try:
            index = self._next_index()  # type: ignore[no-untyped-call]
            stop = self._dataset_kind == _DatasetKind.Map
            batch = fetcher.fetch(index)
        except StopIteration as error:
            if stop:
                raise blame.stopped_early() from error
            self._end_epoch()
            watch.close()
            raise
        finally:
            watch.since = None
        if asked >= self._measure_at or not self._stays_on_host:
            self._nbytes, values = survey(batch)
            self._measure_at = perf_counter() + (values - _FREE_VALUES) * _PAUSE_PER_VALUE
        nbytes = self._nbytes
        fetch, collate = fetcher.seconds if self._plan.own_engine else (perf_counter() - asked, 0.0)
        deliver = 0.0
        if not self._stays_on_host:
            began = perf_counter()
            batch = self._deliver(batch, nbytes)
            deliver = perf_counter() - began
        self._record(batch, index, asked, fetch, collate, deliver, nbytes)
        return batch

    def __del__(self) -> None:
        if self._in_epoch and self._pid == os.getpid():
            self._end_epoch()
