"""CPU mock mode: the process looks like a two-card host of one vendor.

A tensor on a simulated card is an ordinary CPU tensor whose storage is tagged with that card (`memory`). A torch
function mode sees each call, refuses what hardware would refuse, runs the rest on the CPU and tags the results (`mode`,
`operations`, `rules`). Everything else is an undoable patch (`installation`). torch's C++ never hears of a device,
which is why results are the CPU's, bit for bit, and why nothing here can abort the interpreter.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from devloader.settings import SIMULATED_VENDORS
from devloader.simulator.installation import Installation

__all__ = ["active", "simulate", "start"]

# Simulations nest. The last one is in force, and the others are lifted until it ends.
_nested: list[Installation] = []


@contextmanager
def simulate(vendor: str) -> Iterator[None]:
    """Inside, the process has two simulated cards of `vendor`: "cuda", "npu" or "mlu". Afterwards torch is as it was.

    Tensors that outlive the block are plain CPU tensors.
    """
    installation = _begin(_checked(vendor))
    try:
        yield
        installation.host.copies.finish()
    finally:
        _end(installation)


def start(vendor: str) -> None:
    """Simulate `vendor` for the rest of the process. Asking again changes nothing."""
    vendor = _checked(vendor)
    if not (active() == vendor and _nested[-1].lasting):
        _begin(vendor).lasting = True


def active() -> str | None:
    """The vendor that is being simulated."""
    return _nested[-1].host.vendor if _nested else None


def _checked(vendor: str) -> str:
    name = str(vendor).strip().lower()
    if name not in SIMULATED_VENDORS:
        raise ValueError(f"Cannot simulate {vendor!r}. Choose one of {', '.join(SIMULATED_VENDORS)}.")
    return name


def _begin(vendor: str) -> Installation:
    if _nested:
        _nested[-1].lift()
    try:
        _nested.append(Installation(vendor, start_in_child=start))
    finally:
        if _nested:
            _nested[-1].apply()
    return _nested[-1]


def _end(installation: Installation) -> None:
    _nested[-1].lift()
    _nested.remove(installation)
    if _nested:
        _nested[-1].apply()
