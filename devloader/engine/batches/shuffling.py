"""`shuffle=True` with the same draws as torch's samplers, but with no Python list of the whole epoch.

For small samples that list, which RandomSampler builds twice, costs more than loading them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

from devloader.engine.batches.indices import COMPACT_FROM, Rows
from devloader.engine.batches.tensors import active_modes
from devloader.engine.memory.system import Memory

_FEWEST_SAMPLES = 2048


class QuickBatchSampler:
    """Stands in for a BatchSampler, which it leaves to do its own work unless it is torch's plain shuffle."""

    def __init__(self, theirs: BatchSampler) -> None:
        self._theirs = theirs

    def __len__(self) -> int:
        return len(self._theirs)

    def __iter__(self) -> Iterator[Any]:
        sampler = self._theirs.sampler
        if (
            type(sampler) is RandomSampler
            and not sampler.replacement
            and _FEWEST_SAMPLES <= sampler.num_samples == len(sampler.data_source) < 2**31
            and not active_modes()
            and _draws_alike(BatchSampler.__iter__, RandomSampler.__iter__)
        ):
            return _shuffle(self._theirs, sampler)
        return iter(self._theirs)


def _shuffle(batches: BatchSampler, sampler: RandomSampler) -> Iterator[Any]:
    count, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_().item()))
    order = torch.randperm(count, generator=generator, dtype=torch.int32)
    indices = memoryview(Memory.from_address(order.data_ptr()))[: 4 * count].cast("B").cast("i")
    start = 0
    while (stop := start + batches.batch_size) <= count:
        yield Rows(indices[start:stop]) if stop - start >= COMPACT_FROM else indices[start:stop].tolist()
        start = stop
    if generator is sampler.generator:
        # torch draws again here, for a remainder of no samples.
        torch.randperm(count, generator=generator, dtype=torch.int32)
    if start < count and not batches.drop_last:
        yield indices[start:].tolist()


@functools.lru_cache(maxsize=4)
def _draws_alike(*methods: object) -> bool:
    """Checked, for each version of torch's two methods, on batches and on the generator's state after each."""

    def draws(iterate: Any, size: int, drop_last: bool) -> list[Any]:
        generator = torch.Generator().manual_seed(0)
        sampler = RandomSampler(range(12), generator=generator)
        seen = [(batch, generator.get_state().tolist()) for batch in iterate(BatchSampler(sampler, size, drop_last))]
        return [*seen, generator.get_state().tolist()]

    if any(
        getattr(method, "__module__", None) != BatchSampler.__module__ or hasattr(method, "__wrapped__")
        for method in methods
    ):
        return False
    return all(
        draws(iter, *case) == draws(lambda batches: _shuffle(batches, batches.sampler), *case)
        for case in ((6, False), (7, False), (7, True))
    )
