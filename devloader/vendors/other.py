"""Device types that have no file of their own."""

from __future__ import annotations

from devloader.vendors.backend import Backend, Status


class Other(Backend):
    """Any backend registered with torch."""

    def __init__(self, device_type: str) -> None:
        self.name = self.title = device_type

    def device_count(self) -> int | None:
        # torch.accelerator trusts is_available() over the count, and of an unknown backend we know no better.
        return super().device_count() if self.runtime().is_available() else 0


class Meta(Backend):
    """torch's tensors without data. Never detected, but always there when asked for."""

    name = title = "meta"

    def device_count(self) -> None:
        return None

    def can_pin(self) -> bool:
        return False

    def status(self) -> Status:
        return Status(True, "torch always has the meta device")
