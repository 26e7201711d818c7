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
    asked = [link for link in links if link.status()[protocol.STAGE] != protocol.STARTING and link.process.is_alive()]
    for link in asked:
        with suppress(ProcessLookupError):
            os.kill(link.process.pid or 0, protocol.stack_signal())
    stacks = dict.fromkeys(asked, "")
    # A stack is written line by line, so wait until each has come and stopped growing.
    deadline, growing = time.monotonic() + _STACK_SECONDS, bool(asked)
    while (growing or not all(stacks.values())) and time.monotonic() < deadline:
        time.sleep(0.02)
        latest = {link: link.stacks() for link in asked}
        growing, stacks = latest != stacks, latest
    for link in asked:
        link.clear_stacks()
    return [
        Activity(link.number, link.process.pid or 0, _sample(link, describe), stacks.get(link, "")) for link in links
    ]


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
        if stacks := link.stacks():
            advice += f"\n{stacks.rstrip()}"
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
            for inside in (group.lstrip("/"), ""):  # a container may see its own group as the root
                with suppress(OSError):
                    text = root.joinpath("sys/fs/cgroup", mount, inside, name).read_text()
                    if count := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
                        return int(count[1])
    return None
