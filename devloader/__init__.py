"""A drop-in torch DataLoader that pins right on every accelerator and delivers batches sooner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from devloader.errors import DevloaderWarning

__all__ = ["DataLoader", "DevloaderWarning", "detect", "patch", "simulate", "unpatch"]

# Imported on first use, so that `import devloader` imports no torch.
_HOMES = {
    "DataLoader": "loader",
    "detect": "vendors",
    "patch": "patching",
    "simulate": "simulator",
    "unpatch": "patching",
}

if TYPE_CHECKING:
    from devloader.loader import DataLoader
    from devloader.patching import patch, unpatch
    from devloader.simulator import simulate
    from devloader.vendors import detect
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'devloader' has no attribute {name!r}")
        return getattr(importlib.import_module(f"devloader.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
