"""Apple's GPUs, built into torch. They share the host's memory, so there is nothing to pin."""

from typing import Any

from devloader.vendors.backend import Backend


class Mps(Backend):
    name = "mps"
    title = "Apple MPS"

    def runtime(self) -> Any:
        import torch

        return torch.backends.mps

    def device_count(self) -> int:
        return int(self.runtime().is_available())

    def can_pin(self) -> bool:
        return False
