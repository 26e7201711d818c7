"""The drop-in DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

# From the module, not the package, where a plugin may have put a class of its own.
from torch.utils.data.dataloader import DataLoader as TorchDataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from devloader import engine
from devloader.monitor import Stats

T_co = TypeVar("T_co", covariant=True)


class DataLoader(TorchDataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with the same arguments and the same batches, delivered sooner.

    `pin_memory=True` pins for whichever accelerator is in use, and does nothing where there is none.

    Args:
        device: where batches are delivered: `"auto"` for the detected accelerator or else the CPU, or any device.
            The default, `None`, leaves them in host memory.
    """

    device: str | int | torch.device | None = None
    _given_device = False

    # Spelled out, and each kept under its own name: frameworks rebuild a loader by matching attributes to these.
    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str | torch.device | None = "",
        in_order: bool = True,
        device: str | int | torch.device | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        # Not passed up: a plugin's wrapper of the constructor would rewrite the first, and before 2.6 torch lacks the
        # second. Its batches then come in order, which False allows.
        self.pin_memory_device = pin_memory_device  # type: ignore[assignment]
        self.in_order = in_order
        self._given_device = device is not None
        if self._owns_device():
            self.device = device

    def _owns_device(self) -> bool:
        # A subclass written for torch's loader may keep a `device` of its own, and move batches its own way.
        return self._given_device or type(self) is DataLoader

    def _get_iterator(self) -> _BaseDataLoaderIter:
        return engine.make_iterator(self, lambda loader: loader.device if loader._owns_device() else None)

    def stats(self) -> Stats:
        """Where this loader's time and memory went, and what looks wrong. Print it, or read it as data."""
        return engine.recorder_of(self).stats()
