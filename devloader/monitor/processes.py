"""What Linux tells about the memory and load of this process and its workers. Elsewhere nothing is known."""

from __future__ import annotations

import mmap
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

_KILOBYTES = re.compile(rb"\n(Vm[HR]\w+|Rss\w+|Private_[CD]\w+|Pss_Shmem|Anonymous):\s+(\d+) kB")
# Telling private pages from shared ones makes the kernel walk them all, which takes milliseconds for each gigabyte.
# All loaders together spend this share of the time on it.
_SURVEY_SHARE = 0.002
# A loader that has no figure yet may draw on this much of the time to come.
_SURVEY_ADVANCE_SECONDS = 5.0


class Memory(NamedTuple):
    resident: int
    peak: int
    held: int  # resident, less the mapped files, which the kernel can drop
    anonymous: int  # held, less shared memory


class Survey(NamedTuple):
    """A close look at one worker."""

    private: int  # bytes in pages that no other process maps
    copied: int  # those of them that it inherited and then wrote to
    load: float | None  # the share of its life in which it ran or was ready to


def read_memory(pid: int | str = "self") -> Memory | None:
    """Takes some tens of microseconds, whatever the size of the process."""
    sizes = _sizes(pid, "status")
    if b"VmRSS" not in sizes:
        return None
    resident = sizes[b"VmRSS"]
    held = resident - sizes.get(b"RssFile", 0)
    return Memory(resident, sizes.get(b"VmHWM", resident), held, held - sizes.get(b"RssShmem", 0))


def stat_field(pid: int | str, number: int) -> int | None:
    """A field of /proc/PID/stat, numbered as in proc(5)."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[number - 3]) if fields else None


class Workers:
    """One set of worker processes, surveyed in turn as the budget allows."""

    _next_survey = 0.0

    def __init__(self, pids: Sequence[int], forked: bool) -> None:
        self.pids = pids
        self.surveys: dict[int, Survey] = {}
        self._born = time.perf_counter()
        self._inherited = read_memory() if forked else None
        self._turn = 0

    def survey_one(self, urgent: bool) -> None:
        began = time.perf_counter()
        if began + (_SURVEY_ADVANCE_SECONDS if urgent else 0) < Workers._next_survey:
            return
        pid = self.pids[self._turn % len(self.pids)]
        self._turn += 1
        if survey := self._survey(pid, began - self._born):
            self.surveys[pid] = survey
        Workers._next_survey = max(Workers._next_survey, began) + (time.perf_counter() - began) / _SURVEY_SHARE

    def private_bytes(self) -> int | None:
        """What they add to the main process's memory. Those not yet surveyed are taken to be like the rest."""
        private = [survey.private for survey in self.surveys.copy().values()]
        return sum(private) * len(self.pids) // len(private) if private else None

    def largest(self) -> tuple[int, int] | None:
        """The anonymous bytes and the id of the worker that has the most."""
        memories = enumerate(map(read_memory, self.pids))
        return max(((memory.anonymous, worker) for worker, memory in memories if memory), default=None)

    def _survey(self, pid: int, age: float) -> Survey | None:
        sizes = _sizes(pid, "smaps_rollup")
        if b"Private_Dirty" not in sizes:
            return None
        copied = 0
        if self._inherited:
            allocated = max(0, sizes[b"Anonymous"] - self._inherited.anonymous)
            # A page also turns private when everyone else copies it, but that costs this worker no fault.
            faulted = (stat_field(pid, 10) or 0) * mmap.PAGESIZE
            copied = max(0, min(faulted, sizes[b"Private_Dirty"] - sizes.get(b"Pss_Shmem", 0) - allocated))
        running_and_ready = sum(map(int, _read(pid, "schedstat").split()[:2])) / 1e9
        load = min(1.0, running_and_ready / age) if running_and_ready else None
        return Survey(sizes[b"Private_Dirty"] + sizes[b"Private_Clean"], copied, load)


def _sizes(pid: int | str, name: str) -> dict[bytes, int]:
    return {key: int(kilobytes) * 1024 for key, kilobytes in _KILOBYTES.findall(_read(pid, name))}


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(16384)
    except OSError:
        return b""
