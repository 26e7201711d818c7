"""What lasts as long as a loader does, and what is settled each time it is iterated."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from devloader import settings, vendors
from devloader.engine.delivery.base import Delivery
from devloader.engine.delivery.device import BlockingDeviceDelivery, DeviceDelivery
from devloader.engine.delivery.pinned import PinnedDelivery
from devloader.engine.memory.arena import UNKNOWN_BYTES
from devloader.monitor import Recorder, Setup
from devloader.vendors import PinDecision


class LoaderState:
    """Kept beside the loader, not on it: torch's own loaders get one too, and frameworks copy and pickle them."""

    def __init__(self, loader: Any) -> None:
        self.recorder = Recorder(type(loader.dataset).__name__)
        self.usual_bytes = UNKNOWN_BYTES  # of a batch's block


_states: dict[int, LoaderState] = {}


def state_of(loader: Any) -> LoaderState:
    key = id(loader)  # a subclass need not be hashable
    if key not in _states:
        weakref.finalize(loader, _states.pop, key, None).atexit = False  # first, in case of an interrupt between
        _states[key] = LoaderState(loader)
    return _states[key]


class Plan:
    """The settings and vendors' decisions for one epoch. Making it starts no device, so workers can still be forked."""

    def __init__(self, loader: Any, device_of: Callable[[Any], object]) -> None:
        self.began = perf_counter()
        self._device_of = device_of
        device = device_of(loader)
        self._prefetch_factor = loader.prefetch_factor or 0
        self.own_engine = settings.uses_own_engine()
        self.stall_seconds = settings.stall_seconds()
        self.target = None if device is None else vendors.device_target(device)
        if self.target is not None:
            self._pinning = PinDecision(None, "batches go to the device")
        elif loader.pin_memory:
            self._pinning = vendors.pin_decision(loader.pin_memory_device)
        else:
            self._pinning = PinDecision(None, "pin_memory is False")

    def renewed(self, loader: Any) -> Plan:
        """For the next epoch of persistent workers."""
        return Plan(loader, self._device_of)

    def start(self, recorder: Recorder, engine: str, pids: tuple[int, ...], start_method: str | None) -> Delivery:
        """Begin the epoch, on the card that is current now."""
        pinner, pin_reason = self._pinning.confirmed()
        delivery, device = Delivery(), None
        if self.target is not None:
            card = self.target.backend.card(self.target.index)
            delivery = DeviceDelivery(card) if card.runtime and card.can_pin else BlockingDeviceDelivery(card)
            device = str(card.device)
        elif pinner is not None:
            delivery = PinnedDelivery(pinner.card())
        setup = Setup(
            engine, len(pids), pids, start_method, pinner is not None, pin_reason, device, self._prefetch_factor
        )
        recorder.epoch_started(self.began, perf_counter(), setup)
        return delivery
