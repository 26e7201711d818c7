"""What `loader.stats()` returns."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from devloader.monitor.findings import diagnose
from devloader.monitor.history import History
from devloader.monitor.processes import read_memory
from devloader.monitor.records import Finding
from devloader.monitor.text import count, duration, size, table

# A broken plugin's own words, which may quote paths and variables.
_ERROR_MESSAGE = re.compile(r"( raised \w+):.*", re.DOTALL)


@dataclasses.dataclass(frozen=True, repr=False)
class Stats:
    """Where a loader's time and memory went, over all its epochs. Run reports store these fields by name."""

    dataset: str
    engine: str
    num_workers: int
    start_method: str | None
    pinned: bool
    pin_reason: str | None
    device: str | None
    epochs: int
    batches: int
    bytes: int
    startup_seconds: float
    first_batch_seconds: float
    wait_seconds: float
    step_seconds: float
    fetch_seconds: float
    collate_seconds: float
    pin_seconds: float
    copy_seconds: float
    median_batch_seconds: float | None
    main_memory_bytes: int | None
    worker_memory_bytes: int | None
    findings: list[Finding]

    def as_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        if not self.epochs:
            return f"{self.dataset}: not iterated yet"
        workers = count(self.num_workers, "worker") + (f" ({self.start_method})" if self.num_workers else "")
        lines = [
            f"{self.dataset}: {count(self.batches, 'batch', 'batches')} in {count(self.epochs, 'epoch')}, "
            f"{size(self.bytes) + ', ' if self.bytes else ''}{workers}, {self.engine} engine"
            + (f", to {self.device}" if self.device else ""),
            table(self._rows(), "<>><"),
            f"  memory: main process {size(self.main_memory_bytes)}"
            + (f", workers {size(self.worker_memory_bytes)} more" if self.worker_memory_bytes else ""),
            f"  {'pinned' if self.pinned else 'not pinned'}" + (f": {self.pin_reason}" if self.pin_reason else ""),
        ]
        return "\n".join([*lines, *map(str, self.findings)])

    def _rows(self) -> list[tuple[str, ...]]:
        loop = self.startup_seconds + self.wait_seconds + self.step_seconds

        def row(name: str, seconds: float, times: int, unit: str = "a batch", in_loop: bool = False) -> tuple[str, ...]:
            each = f"{duration(seconds / times)} {unit}" if times > 0 and seconds else ""
            return name, duration(seconds), f"{seconds / loop:.0%}" if in_loop and loop else "", each

        return [
            row("start-up", self.startup_seconds, self.epochs, "an epoch", in_loop=True),
            row("wait", self.wait_seconds, self.batches, in_loop=True),
            row("  first batch", self.first_batch_seconds, self.epochs, "an epoch"),
            row("step", self.step_seconds, self.batches - self.epochs, in_loop=True),
            row("fetch", self.fetch_seconds, self.batches),
            row("collate", self.collate_seconds, self.batches),
            row("pin", self.pin_seconds, self.batches),
            row("copy", self.copy_seconds, self.batches),
        ]


def summarise(history: History, *, shareable: bool = False, run_seconds: float = 0.0) -> Stats:
    """`shareable` keeps the user's data and code out. `run_seconds` is how long any loader has been at work."""
    setup, timing, memory = history.setup, history.timing, read_memory()
    return Stats(
        dataset=history.name,
        engine=setup.engine,
        num_workers=setup.num_workers,
        start_method=setup.start_method,
        pinned=setup.pinned,
        pin_reason=_ERROR_MESSAGE.sub(r"\1", setup.pin_reason) if shareable and setup.pin_reason else setup.pin_reason,
        device=None if setup.device is None else str(setup.device),
        epochs=timing.epochs,
        batches=timing.batches,
        bytes=timing.nbytes,
        startup_seconds=timing.startup,
        first_batch_seconds=timing.first_wait,
        wait_seconds=timing.wait,
        step_seconds=timing.step,
        fetch_seconds=timing.fetch,
        collate_seconds=timing.collate,
        pin_seconds=timing.pin,
        copy_seconds=timing.copy,
        median_batch_seconds=timing.median_batch_seconds(),
        main_memory_bytes=memory.resident if memory else None,
        worker_memory_bytes=history.worker_bytes if setup.num_workers else 0,
        findings=diagnose(history, shareable, run_seconds),
    )
