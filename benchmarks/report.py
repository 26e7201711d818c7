"""The results as Markdown."""

import importlib.metadata
import os
import platform
import re
import statistics
from pathlib import Path

from benchmarks.loaders import LOADERS, OURS, OURS_ON_DEVICE, TORCH

MISSING = "-"


def machine(packages):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores; "
        f"Python {platform.python_version()}, {versions}"
    )


def against_peers(races):
    summary = [
        {
            "Workload": race.workload.title,
            "Loader": ours.title,
            "Samples/s": _rate(race.median(ours)),
            "Against torch": _ratio(race.median(ours), race.median(TORCH)),
            "Against the best peer": _ratio(race.median(ours), race.median(race.best_peer)),
            "Best peer": race.best_peer.title if race.best_peer else MISSING,
            "Limit, samples/s": _limit(race, ours),
        }
        for race in races
        for ours in ((OURS, OURS_ON_DEVICE) if race.workload.to_accelerator else (OURS,))
    ]
    details = [
        {
            "Workload": race.workload.title if position == 0 else "",
            "Loader": loader.title,
            "Samples/s": _rate(race.median(loader)),
            "Range": _range(race.trials[loader]),
            "First batch, ms": _milliseconds(race.median(loader, "first_batch")),
            "CPU s a million samples": _cpu(race.median(loader, "cpu")),
            "Peak MB": _megabytes(race.median(loader, "peak_memory")),
        }
        for race in races
        for position, loader in enumerate(loader for loader in LOADERS if loader in race.trials)
    ]
    return f"{_table(summary)}\n\n{_table(details)}"


def against_torch(races):
    rows = [
        {
            "Case": race.workload.title,
            "Samples/s": _both(race, "rate", _rate),
            "Against torch": _ratio(race.median(OURS), race.median(TORCH)),
            "First batch, ms": _both(race, "first_batch", _milliseconds),
            "CPU s a million samples": _both(race, "cpu", _cpu),
            "Peak MB": _both(race, "peak_memory", _megabytes),
        }
        for race in races
    ]
    return f"Each pair is devloader / torch.\n\n{_table(rows)}"


def scaling(races):
    base = races[0]

    def growth(figure, after, before):
        return " / ".join(_ratio(after.median(it, figure), before.median(it, figure)) for it in (OURS, TORCH))

    rows = [
        {
            "Case": race.workload.title,
            "Samples/s": _both(race, "rate", _rate),
            "Against torch": _ratio(race.median(OURS), race.median(TORCH)),
            "Time a sample": growth("rate", base, race),
            "Peak MB": _both(race, "peak_memory", _megabytes),
            "Memory": growth("peak_memory", race, base),
        }
        for race in races
    ]
    return f"Each pair is devloader / torch. Time and memory are multiples of the first row's.\n\n{_table(rows)}"


def footprints(results):
    return _table(
        [
            {
                "In flight, MB": _megabytes(result.in_flight),
                "First 10 epochs, MB": _megabytes(statistics.median(result.by_epoch[:10])),
                "Last 10 epochs, MB": _megabytes(statistics.median(result.by_epoch[-10:])),
                "Highest, MB": _megabytes(max(result.by_epoch)),
                "Highest / in flight": _ratio(max(result.by_epoch), result.in_flight),
                "Loader gone, MB": _megabytes(result.afterwards),
            }
            for result in results
        ]
    )


def _table(rows):
    if not rows:
        return ""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _both(race, figure, show):
    return " / ".join(show(race.median(loader, figure)) for loader in (OURS, TORCH))


def _limit(race, loader):
    if race.limit is None:
        return MISSING
    share = f"; {race.median(loader) / race.limit:.0%} of it" if loader in race.trials else ""
    return f"{_rate(race.limit)} ({race.workload.limit.title}{share})"


def _range(trials):
    rates = [trial.rate for trial in trials]
    return f"{_rate(min(rates))} to {_rate(max(rates))}" if len(rates) > 1 else "one round"


def _ratio(value, base):
    if value is None or not base:
        return MISSING
    return f"{value / base:.{2 if value < 3 * base else 1}f}x"


def _three_figures(scale):
    """More digits than three would be noise."""
    return lambda value: MISSING if value is None else f"{float(f'{value * scale:.3g}'):,.12g}"


def _megabytes(size):
    return MISSING if size is None else f"{round(size / 1e6):,}"


_rate, _milliseconds, _cpu = _three_figures(1), _three_figures(1e3), _three_figures(1e6)
