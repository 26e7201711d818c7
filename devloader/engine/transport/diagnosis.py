"""What a worker is doing, or what became of it, in words."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from devloader.engine.transport import protocol
from devloader.engine.transport.link import Link
from devloader.monitor import Activity

Describe = Callable[[int, Any], "str | None"]  # a fetcher's progress and the sampler's index -> the sample

_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")
_STACK_SECONDS = 0.5


def activities(links: list[Link], describe: Describe) -> list[Activity]:
    samples = [_sample(link, describe) for link in links]
    silent = [link for link in links if link.status()[protocol.STACK_THREAD] and link.process.is_alive()]
    for link in links:
        link.clear_stacks()
    for number in protocol.stack_signals():
        for link in silent:
            with suppress(ProcessLookupError):
                os.kill(link.status()[protocol.STACK_THREAD], number)
        _wait_for_stacks(silent)
        silent = [link for link in silent if not link.stacks()]
    stacks = [_own_frames(link.stacks()) for link in links]
    for link in links:
        link.clear_stacks()
    return [Activity(link.number, link.process.pid or 0, *seen) for link, seen in zip(links, zip(samples, stacks))]


def _wait_for_stacks(links: list[Link]) -> None:
    """They are written line by line, so until each has come as far as the worker loop and stopped growing."""
    deadline, before = time.monotonic() + _STACK_SECONDS, None
    while links and time.monotonic() < deadline:
        time.sleep(0.02)
        now = [link.stacks() for link in links]
        if now == before and all("in _worker_loop" in stacks for stacks in now):
            return
        before = now


def _own_frames(stacks: str) -> str:
    """Without our thread, the list of modules, and the frames outside the worker loop, which are the parent's."""
    parts = [
        part for part in stacks.split("\n\n") if "in wait_to_be_asked" not in part and "Extension modules" not in part
    ]
    return "\n".join(re.sub(r"(?s)\n[^\n]* in _worker_loop\n.*", "", part) for part in parts).strip()


def was_interrupted(link: Link) -> bool:
    return link.status()[protocol.STAGE] == protocol.INTERRUPTED or link.process.exitcode == -signal.SIGINT


def explain_loss(link: Link, describe: Describe, start_method: str, earlier_memory_kills: int | None) -> str:
    link.process.join(2)  # its socket closes a moment before it can be reaped
    code, stage = link.process.exitcode, link.status()[protocol.STAGE]
    sample = _sample(link, describe)
    doing = {protocol.STARTING: "while starting", protocol.SETTING_UP: "in worker_init_fn"}.get(stage, "while idle")
    if sample is not None:
        doing = f"while {'sending' if stage == protocol.SENDING else 'loading'} {sample}"
    if was_interrupted(link):
        what, advice = "was interrupted by Ctrl-C", "Iterate over the loader again to start a new epoch."
    elif code is not None and code < 0:
        name = signal.Signals(-code).name if -code in list(signal.Signals) else str(-code)
        what, advice = f"was killed by signal {name} ({signal.strsignal(-code)})", _advise(name, earlier_memory_kills)
        if stacks := _own_frames(link.stacks()):
            advice += f"\n{stacks}"
    else:
        what = "closed its connection" if code is None else f"exited with status {code}"
        advice = "Look for sys.exit() or os._exit() in the dataset, and at what the worker printed."
        if stage == protocol.STARTING and start_method != "fork":
            advice = (
                f"With the {start_method!r} start method a worker first imports the main script: see its output. "
                'Put the script\'s work under `if __name__ == "__main__":`, and run it from a file.'
            )
    return f"DataLoader worker {link.number} (pid {link.process.pid}) exited unexpectedly: it {what} {doing}. {advice}"


def _sample(link: Link, describe: Describe) -> str | None:
    status = link.status()
    if status[protocol.STAGE] < protocol.SERVING or status[protocol.TASK] not in link.tasks:
        return None
    return describe(status[protocol.PROGRESS], link.tasks[status[protocol.TASK]][0])


def _advise(signal_name: str, earlier_memory_kills: int | None) -> str:
    if signal_name in _CRASHES:
        return "That is a crash in native code, such as a decoder given a damaged file. Load that sample on its own."
    if signal_name != "SIGKILL":
        return "Another process sent that signal."
    remedy = "Lower num_workers, prefetch_factor or batch_size, or give the job more memory."
    kills = memory_kills()
    if kills is None or earlier_memory_kills is None:
        return f"The usual cause is the kernel's out-of-memory killer (see dmesg). {remedy}"
    if kills > earlier_memory_kills:
        return f"The cgroup shows that the kernel's out-of-memory killer has struck. {remedy}"
    return "The cgroup shows no kill for lack of memory, so a user, a job scheduler or a monitor probably sent it."


def memory_kills(root: Path = Path("/")) -> int | None:
    """How many processes of this cgroup the kernel has killed for lack of memory, where it says."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            mount, name = ("memory", "memory.oom_control") if controllers else ("", "memory.events")
            if controllers and "memory" not in controllers.split(","):
                continue
            own = Path(group.lstrip("/"))
            # A group may leave the accounting to a parent, and a container may see its own as the root.
            for inside in (own, *own.parents):
                with suppress(OSError):
                    text = root.joinpath("sys/fs/cgroup", mount, inside, name).read_text()
                    if count := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
                        return int(count[1])
    return None
