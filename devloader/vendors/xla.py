"""TPUs and other XLA devices, through torch_xla."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from packaging.version import Version

from devloader.vendors.backend import Backend


class Xla(Backend):
    name = "xla"
    title = "XLA"
    plugin = "torch_xla"
    distribution = "torch-xla"
    visibility = ("TPU_VISIBLE_CHIPS",)

    def runtime(self) -> Any:
        return sys.modules.get(self.plugin)

    def device_count(self) -> int | None:
        # Counting starts the runtime, after which torch_xla can no longer spawn its processes.
        return 0 if os.environ.get("PJRT_DEVICE") == "CPU" else None

    def can_pin(self) -> bool:
        return False

    def current_index(self) -> int:
        return 0

    def select(self, index: int) -> AbstractContextManager[object]:
        return nullcontext()

    def torch_needed(self, plugin: Version) -> tuple[int, ...]:
        return plugin.release[:2]
