"""Loading the samples of one batch and collating them, while showing how far the work has come."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableSequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch.utils.data import Subset, default_collate
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from devloader.engine.batches import blame
from devloader.engine.batches.collation import Collator

# A fetcher's `progress[0]` is the position in the batch of the sample being loaded, or one of these.
WHOLE_BATCH, COLLATING, IDLE = -1, -2, -3


def describe_progress(progress: int, index: Any, batched: bool, map_style: bool) -> str | None:
    """What is being loaded for the sampler's `index`, such as "index 17"."""
    if progress == IDLE:
        return None
    if not map_style:
        what = "the next samples of the iterable dataset"
    elif not batched:
        what = f"index {index!r:.200}"
    elif progress >= 0 and isinstance(index, (list, tuple)) and progress < len(index):
        what = f"index {index[progress]!r:.200}"
    else:
        what = blame.name_indices(index)
    return f"{what} (in collate_fn)" if progress == COLLATING else what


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
        self._collator = collator
        self._progress = progress
        self._batched = theirs.auto_collation
        self._map_style = isinstance(theirs, _MapDatasetFetcher)
        self._by_index = self._map_style and self._batched
        self._collates_by_default = theirs.collate_fn is default_collate
        self._collate = theirs.collate_fn
        if self._collates_by_default:
            self._collate = functools.partial(torch_collate.collate, collate_fn_map=collator.leaf_functions())
        if around_collate is not None:
            self._collate = functools.partial(around_collate, self._collate)
        self._gather = functools.partial(around_collate, self._gather_rows) if around_collate else self._gather_rows
        theirs.collate_fn = _unchanged
        self._load_whole = theirs.fetch

        # Subsets only translate indices. Looking through them names the sample that fails, and finds a TensorDataset.
        self._subsets = []
        self._source = self.dataset
        while type(self._source) is Subset:
            self._subsets.append(self._source)
            self._source = self._source.dataset
        self._one_by_one = self._by_index and not getattr(self._source, "__getitems__", None)
        self._gathers = self._by_index and self._collates_by_default and collator.can_gather(self._source)

    def fetch(self, index: Any) -> Any:
        progress, self._index = self._progress, index
        progress[0] = WHOLE_BATCH
        began = perf_counter()
        try:
            if self._gathers and type(index) is list and (batch := self._gather(index)) is not None:
                loaded = began
            else:
                samples = self._load(index) if self._one_by_one else self._load_whole(index)
                loaded = perf_counter()
                progress[0] = COLLATING
                batch = self._collate(samples)
        except Exception as error:
            if self._map_style or not isinstance(error, StopIteration):
                self._blame(error, index, samples if progress[0] == COLLATING else None)
            raise
        self.seconds = (loaded - began, perf_counter() - loaded)
        progress[0] = IDLE
        return batch

    def describe(self) -> str | None:
        return describe_progress(self._progress[0], self._index, self._batched, self._map_style)

    def _load(self, indices: Any) -> list[Any]:
        dataset, progress, samples = self._source, self._progress, []
        for position, index in enumerate(self._translate(indices)):
            progress[0] = position
            samples.append(dataset[index])
        return samples

    def _gather_rows(self, indices: list[Any]) -> Any:
        return self._collator.gather(self._source, self._translate(indices))

    def _translate(self, indices: Any) -> Any:
        for subset in self._subsets:
            indices = list(map(subset.indices.__getitem__, indices))
        return indices

    def _blame(self, error: Exception, index: Any, samples: Any) -> None:
        def name(position: int) -> str:
            return f"index {index[position]!r:.80}" if self._map_style else f"position {position} of the batch"

        mismatch = None
        if self._collates_by_default and samples is not None:
            with suppress(Exception):  # samples too odd to explain must not hide the error
                mismatch = blame.find_mismatch(samples, name)
        if mismatch:
            blame.extend_message(
                error, f"{mismatch} Make the samples alike, or pass a collate_fn that pads or lists them."
            )
        else:
            blame.add_note(error, f"Raised while loading {self.describe()}.")
