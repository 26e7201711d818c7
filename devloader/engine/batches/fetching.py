"""Loading the samples of one batch and collating them, while showing how far the work has come."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableSequence
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import Subset, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from devloader.engine.batches import blame
from devloader.engine.batches.collation import Collator
from devloader.engine.batches.fields import is_array
from devloader.engine.batches.indices import Rows, as_given, as_rows

# A fetcher's `progress[0]` is the position in the batch of the sample being loaded, or one of these.
WHOLE_BATCH, COLLATING, IDLE = -1, -2, -3


def describe_progress(progress: int, index: Any, batched: bool, map_style: bool) -> str | None:
    """What is being loaded for the sampler's `index`, such as "index 17"."""
    if progress == IDLE:
        return None
    index = as_given(index)
    if not map_style:
        what = "the next samples of the iterable dataset"
    elif not batched:
        what = f"index {index!r:.200}"
    elif progress >= 0 and isinstance(index, (list, tuple)) and progress < len(index):
        what = f"index {index[progress]!r:.200}"
    else:
        what = blame.name_indices(index)
    return f"{what} (in collate_fn)" if progress == COLLATING else what


def _is_index_array(rows: Any) -> bool:
    return rows.dtype is torch.int64 if type(rows) is torch.Tensor else is_array(rows) and rows.dtype.kind == "i"


def _unchanged(samples: Any) -> Any:
    return samples


class Fetcher:
    """Stands in for the fetcher of torch's that it is given, and leaves to it all but lists of indices."""

    def __init__(
        self,
        theirs: Any,
        collator: Collator,
        progress: MutableSequence[int],
        around_collate: Callable[[Callable[[Any], Any], Any], Any] | None = None,
    ) -> None:
        self.dataset = theirs.dataset
        self.seconds = (0.0, 0.0)  # that the last batch took to load and to collate
        self._index: Any = None
        self._progress = progress
        self._batched = theirs.auto_collation
        self._map_style = isinstance(theirs, _MapDatasetFetcher)
        self._by_index = self._map_style and self._batched
        collates_by_default = theirs.collate_fn is default_collate
        self._collate = theirs.collate_fn
        if collates_by_default:
            self._collate = collator.collate
        self._early = collator.early if collates_by_default else None
        theirs.collate_fn = _unchanged
        self._load_whole = theirs.fetch

        # Subsets only translate indices. Looking through them names the sample that fails, and finds a TensorDataset.
        self._subsets = []
        self._source = self.dataset
        while type(self._source) is Subset:
            self._subsets.append(self._source)
            self._source = self._source.dataset
        self._one_by_one = self._by_index and not getattr(self._source, "__getitems__", None)
        self._gather: Callable[[Any], Any] | None = None
        if self._by_index and collates_by_default and collator.can_gather(self._source):
            self._gather = functools.partial(collator.gather, self._source)
        if around_collate is not None:
            self._collate = functools.partial(around_collate, self._collate)
            self._gather = self._gather and functools.partial(around_collate, self._gather)

    def fetch(self, index: Any) -> Any:
        progress, self._index = self._progress, index
        progress[0] = WHOLE_BATCH
        began = perf_counter()
        try:
            if self._gather and (rows := self._rows(index)) and (batch := self._gather(rows)) is not None:
                loaded = began
            else:
                index = as_given(index)
                samples = self._load(index) if self._one_by_one else self._load_whole(index)
                loaded = perf_counter()
                progress[0] = COLLATING
                batch = self._collate(samples)
        except Exception as error:
            if self._map_style or not isinstance(error, StopIteration):
                self._blame(error, index)
            raise
        finally:
            if self._early is not None:
                self._early.stacks.clear()
        self.seconds = (loaded - began, perf_counter() - loaded)
        progress[0] = IDLE
        return batch

    def describe(self) -> str | None:
        return describe_progress(self._progress[0], self._index, self._batched, self._map_style)

    def _load(self, indices: Any) -> list[Any]:
        dataset, progress, indices = self._source, self._progress, self._translate(indices)
        if self._early is not None and type(indices) is list and self._early.is_due():
            return self._early.load(len(indices), functools.partial(self._load_one, indices))
        return [dataset[index] for progress[0], index in enumerate(indices)]

    def _load_one(self, indices: list[Any], position: int) -> Any:
        self._progress[0] = position
        return self._source[indices[position]]

    def _rows(self, index: Any) -> Rows | None:
        if type(index) is Rows and not self._subsets:
            return index
        index = as_given(index)
        return as_rows(self._translate(index, for_gather=True)) if type(index) is list else None

    def _translate(self, indices: Any, for_gather: bool = False) -> Any:
        """`for_gather` turns the items of an array into Python's numbers, which a TensorDataset treats alike."""
        for subset in self._subsets:
            rows = subset.indices
            if for_gather and _is_index_array(rows) and as_rows(indices):
                indices = rows[indices].tolist()
            elif hasattr(subset, "__getitems__"):
                indices = list(map(rows.__getitem__, indices))
            else:  # torch 2.0 goes by __getitem__, which also takes a list
                indices = [[rows[i] for i in index] if isinstance(index, list) else rows[index] for index in indices]
        return indices

    def _blame(self, error: Exception, index: Any) -> None:
        def name(position: int, count: int) -> str:
            is_known = self._by_index and count == len(index)  # a collate_fn may have dropped some
            return f"index {index[position]!r:.80}" if is_known else f"position {position} of the batch"

        if self._progress[0] == COLLATING:
            with suppress(Exception):  # samples too odd to explain must not hide the error
                if mismatch := blame.explain_collation(error, name):
                    remedy = "Make the samples alike, or pass a collate_fn that pads or lists them."
                    blame.extend_message(error, f"{mismatch} {remedy}")
        blame.add_note(error, f"Raised while loading {self.describe()}.")
