"""What all three iterators do: hide pinning from torch, deliver, and keep the books."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import torch
from torch.utils.data import BatchSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from devloader.engine.batches.fields import largest_fields
from devloader.engine.batches.indices import as_given
from devloader.engine.batches.shuffling import QuickBatchSampler
from devloader.engine.delivery.base import Delivery
from devloader.engine.plan import Plan, state_of

_is_profiling = torch._C._autograd._profiler_enabled


class LoaderView:
    """A loader as torch's iterator is to see it. The user's own keeps every attribute as it was given."""

    pin_memory = False
    pin_memory_device = ""

    def __init__(self, loader: Any, own_engine: bool, **replaced: Any) -> None:
        vars(self).update(replaced, _loader=loader)
        if own_engine and type(sampler := loader._index_sampler) is BatchSampler and loader._auto_collation:
            self._index_sampler = QuickBatchSampler(sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Iterator(_BaseDataLoaderIter):
    _delivery = Delivery()
    _in_epoch = False

    def _prepare(self, loader: Any, plan: Plan) -> None:
        self._plan = plan
        self._state = state_of(loader)
        self._recorder = self._state.recorder

    def _start_epoch(self, engine: str, start_method: str | None = None) -> None:
        pids = tuple(worker.pid for worker in getattr(self, "_workers", ()))
        self._delivery = self._plan.start(self._recorder, engine, pids, start_method)
        self._in_epoch = True
        kind = "MultiProcessing" if pids else "SingleProcess"  # trace tools look for torch's names
        self._profile_name = f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"

    def _end_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            try:
                self._recorder.epoch_ended()
            finally:
                self._delivery.close()

    def __next__(self) -> Any:
        # torch's own opens a profiler range, at 10 microseconds a batch even when nothing is listening.
        if _is_profiling() or self._IterableDataset_len_called is not None:
            return super().__next__()
        batch: Any = self._next_data()
        self._num_yielded += 1
        return batch

    def _deliver(self, batch: Any, nbytes: int) -> Any:
        try:
            return self._delivery.begin(batch)()
        except Exception as error:
            self._delivery.explain(error, nbytes)
            raise

    def _record(
        self, batch: Any, index: Any, asked: float, fetch: float, collate: float, deliver: float, nbytes: int
    ) -> None:
        recorder = self._recorder
        if nbytes > recorder.oversized_bytes:
            indices, index = None, as_given(index)
            if self._dataset_kind == _DatasetKind.Map and index is not None:
                indices = index if self._auto_collation and isinstance(index, list) else [index]
            recorder.oversized(nbytes, largest_fields(batch), indices)
        if self._plan.target is None:
            recorder.add((asked, perf_counter(), fetch, collate, deliver, 0.0, nbytes))
        else:
            recorder.add((asked, perf_counter(), fetch, collate, 0.0, deliver, nbytes))
