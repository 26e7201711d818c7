"""Finding the accelerator in use. Nothing is remembered, so a plugin imported later is seen."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from devloader import settings
from devloader.vendors.backend import Backend, DeviceError
from devloader.vendors.registry import backends

if TYPE_CHECKING:
    import torch


class Accelerator(NamedTuple):
    """The accelerator in use. `device` has no index, so it means the current card."""

    vendor: str
    device: torch.device
    reason: str


class Found(NamedTuple):
    backend: Backend | None
    reason: str


FORCED_CPU = Found(None, "DEVLOADER_VENDOR=cpu forces the CPU")


def detect() -> Accelerator:
    """The accelerator that DEVLOADER_VENDOR forces, else the first one that is usable, else the CPU.

    Raises a RuntimeError, with the reason, if the forced one cannot be used.
    """
    import torch

    backend, reason = find_vendor(forced_vendor())
    if backend is None:
        return Accelerator("cpu", torch.device("cpu"), reason)
    return Accelerator(backend.name, torch.device(backend.device_type()), reason)


def forced_vendor() -> str | None:
    return settings.forced_vendor([backend.name for backend in backends()])


def find_vendor(forced: str | None) -> Found:
    """The forced or detected vendor."""
    if forced == "cpu":
        return FORCED_CPU
    if forced is not None:
        return find(next(backend for backend in backends() if backend.name == forced), forced)
    passed_over: list[str] = []
    for backend in backends():
        status = backend.probe()
        if status.usable:
            return Found(backend, _with_notes(status.reason, passed_over))
        if not status.absent:
            passed_over.append(f"{backend.name}: {status.reason}")
    return Found(None, _with_notes("no accelerator is usable", passed_over))


def find(backend: Backend, forced: str | None) -> Found:
    """This vendor, if it is usable. It is an error if it is not and was forced."""
    if backend.name != forced:
        status = backend.probe()
        return Found(backend if status.usable else None, status.reason)
    status = backend.probe(load=True)
    if status.usable:
        return Found(backend, f"DEVLOADER_VENDOR={forced} forces it, and {status.reason}")
    missing = backend.plugin and status.absent and not backend.installed()
    raise unusable(backend.name, f"{backend.plugin} is not installed" if missing else status.reason)


def unusable(forced: str, reason: str) -> DeviceError:
    return DeviceError(
        f"DEVLOADER_VENDOR={forced} cannot be used: {reason}. Run `devloader doctor`, or unset DEVLOADER_VENDOR."
    )


def _with_notes(reason: str, notes: list[str]) -> str:
    return f"{reason} ({'; '.join(notes)})" if notes else reason
