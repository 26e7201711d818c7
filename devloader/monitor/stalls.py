"""The words for a long wait, in full for the user's own terminal and cut down for a file they may share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from devloader.monitor.records import Activity, Finding, Stall
from devloader.monitor.text import duration

# One frame as `traceback` or `faulthandler` writes it. The source line under it is indented further.
_FRAME = re.compile(r'^ {0,2}File "(.*)", line (\d+|\?+),? in (.*)$', re.MULTILINE)
_NUMBERED_SAMPLE = re.compile(r"ind(ex|ices) ([-\d ,.\[\]()]|and|more|in all|in collate_fn|np\.u?int|tensor|array)+")


def describe_wait(waited: float, activities: Sequence[Activity]) -> str:
    """Who the loop is waiting for, and where each of them is."""
    return "\n".join([f"The loop has waited {duration(waited)} for a batch.", *map(_describe, activities)])


def _describe(activity: Activity) -> str:
    if activity.worker is None:
        text = f"The main process (pid {activity.pid}) is loading {activity.sample or 'it'}"
    else:
        text = f"It waits for worker {activity.worker} (pid {activity.pid})"
        text += f", which is loading {activity.sample}" if activity.sample else ""
    return f"{text}:\n{activity.stack.rstrip()}" if activity.stack else f"{text}. Its stack could not be read."


def stall_finding(stall: Stall, shareable: bool) -> Finding:
    activities = [_shareable(activity) for activity in stall.activities] if shareable else stall.activities
    return Finding(
        "stall",
        describe_wait(stall.waited, activities),
        "Look at the innermost frame: a read that needs a time limit, a lock held across fork, or a sample that is "
        "very slow to make. If such waits are normal here, raise DEVLOADER_STALL_SECONDS.",
    )


def _shareable(activity: Activity) -> Activity:
    # A dataset may be keyed by names, and those are its data.
    numbered = _NUMBERED_SAMPLE.fullmatch(activity.sample or "")
    return activity._replace(sample=activity.sample if numbered else None, stack=shareable_stack(activity.stack))


def frames(stack: str) -> list[tuple[str, str, str]]:
    """The file, line number and function of each frame, the outermost first."""
    found = _FRAME.findall(stack)
    return found[::-1] if "(most recent call first)" in stack else found


def shareable_stack(stack: str) -> str:
    """The frames without their source lines, which may hold secrets, and without the user's directories."""
    return "\n".join(f'  File "{_short(file)}", line {line}, in {function}' for file, line, function in frames(stack))


def _short(file: str) -> str:
    _, installed, inside = file.replace("\\", "/").rpartition("-packages/")
    return inside if installed else inside.rpartition("/")[2]
