"""Signs of a vendor's cards that show without its software. Reading them starts nothing."""

from __future__ import annotations

import fnmatch
import functools
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Signs(NamedTuple):
    nodes: tuple[str, ...] = ()  # patterns under /dev
    pci: tuple[str, ...] = ()  # patterns for "vendor:device:class", in lower-case hex
    tool: str = ""  # the driver's status command
    tool_arguments: tuple[str, ...] = ()


class Evidence(NamedTuple):
    nodes: tuple[str, ...]
    pci: tuple[str, ...]
    tool: str | None

    def __bool__(self) -> bool:
        return bool(self.nodes or self.pci or self.tool)

    def __str__(self) -> str:
        found = [*self.nodes[:1], *(f"PCI device {ids.rpartition(':')[0]}" for ids in self.pci[:1])]
        return ", ".join([*found, self.tool] if self.tool else found)


def look_for(signs: Signs) -> Evidence:
    return _scan(signs, ROOT, os.environ.get("PATH"))


# Every iter() asks, and a scan takes milliseconds. Cards do not come and go under a running process.
@functools.cache
def _scan(signs: Signs, root: Path, path: str | None) -> Evidence:
    return Evidence(
        nodes=tuple(sorted(f"/{node.relative_to(root)}" for name in signs.nodes for node in root.glob(f"dev/{name}"))),
        pci=tuple(ids for pattern in signs.pci for ids in fnmatch.filter(_pci_devices(root), pattern)),
        tool=shutil.which(signs.tool, path=path) if signs.tool else None,
    )


@functools.cache
def _pci_devices(root: Path) -> list[str]:
    devices = []
    for folder in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            ids = [(folder / name).read_text().strip().removeprefix("0x") for name in ("vendor", "device", "class")]
            devices.append(":".join(ids))
    return devices
