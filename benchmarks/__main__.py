"""The command line: which workloads and loaders run, and in what order they are reported."""

import argparse
import importlib.util
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import devloader
from benchmarks import chart, report
from benchmarks.loaders import LOADERS, OURS, OURS_ON_DEVICE, TORCH
from benchmarks.processes import Failed, isolated
from benchmarks.race import run_race
from benchmarks.trial import run_footprint
from benchmarks.workloads import GROUPS, TARGETS
from devloader.settings import simulated_vendor

README_CHART = Path(__file__).parent.parent / "docs" / "benchmark.svg"
SECTIONS = {
    "targets": ("Against torch and its peers", report.against_peers),
    "never-slower": ("Never slower", report.against_torch),
    "scaling": ("Ten times the size", report.scaling),
    "memory": ("Memory over 50 epochs", report.footprints),
    "gpu": ("To the accelerator", report.against_peers),
}
WITH_PEERS = ("targets", "gpu")


def main():
    options = parse_arguments()
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores is one of the cases
    notes, failures, results = [], [], {}
    loaders = [loader for loader in options.loaders if installed([loader.module], loader.title, notes)]
    plan = make_plan(options, notes)
    began = time.monotonic()
    for number, (group, workload) in enumerate(plan, 1):
        progress = partial(show_progress, began, f"[{number}/{len(plan)}] {workload.name:20}")
        try:
            if group == "memory":
                progress("50 epochs")
                result = run_footprint(workload)
            else:
                entrants = [loader for loader in loaders if takes_part(loader, group)]
                result = run_race(workload, entrants, options.seconds, options.rounds, options.read_all, progress)
                failures += [f"{workload.name}, {it.title}: {why}" for it, why in result.failures.items()]
            results.setdefault(group, []).append(result)
        except Failed as failure:
            failures.append(f"{workload.name}: {failure}")

    machine = report.machine(sorted({"torch", *(package_of(it.module) for it in loaders if not it.is_ours)}))
    print(f"\n{machine}")
    for group, found in results.items():
        title, tables = SECTIONS[group]
        print(f"\n### {title}\n\n{tables(found)}")
    print("", *notes, *(f"Failed: {failure}" for failure in failures), sep="\n")

    charted = [race for race in results.get("targets", []) if OURS in race.trials and TORCH in race.trials]
    # A part of a run must not replace the README's chart.
    whole = len(charted) == len(TARGETS) and loaders == LOADERS and not (failures or options.read_all)
    path = options.chart or (README_CHART if whole else None)
    if path and charted:
        chart.draw(charted, path, f"Workers: {charted[0].workload.workers}. {machine}")
        print(f"Chart: {path}")
    return 1 if failures else 0


def show_progress(began, where, text):
    print(f"{time.monotonic() - began:4.0f} s {where} {text}", file=sys.stderr, flush=True)


def make_plan(options, notes):
    """The (group, workload) pairs that were asked for and can run here."""
    plan = [
        (group, workload)
        for group, workloads in GROUPS.items()
        for workload in workloads
        if not options.workloads or {group, workload.name} & set(options.workloads)
    ]
    if any(workload.to_accelerator for _, workload in plan):
        (vendor, reason), _ = isolated(lambda _: (devloader.detect().vendor, devloader.detect().reason))
        if vendor == "cpu":
            notes.append(f"Not run: the gpu group, for want of an accelerator ({reason}).")
            plan = [(group, workload) for group, workload in plan if not workload.to_accelerator]
        elif simulated_vendor():
            notes.append(f"The {vendor} device was simulated: its figures say nothing about hardware.")
        else:
            notes.append(f"Accelerator: {vendor} ({reason}).")
    return [
        (group, replace(workload, workers=options.workers) if options.workers and group in WITH_PEERS else workload)
        for group, workload in plan
        if installed(workload.needs, workload.name, notes)
    ]


def takes_part(loader, group):
    if loader is OURS_ON_DEVICE:
        return group == "gpu"
    return group in WITH_PEERS or loader in (OURS, TORCH)


def installed(modules, needed_by, notes):
    missing = [name for name in map(package_of, modules) if not importlib.util.find_spec(name)]
    if missing:
        notes.append(f"Not run: {needed_by}, for want of {' and '.join(missing)}. `pip install '.[bench]'` adds it.")
    return not missing


def package_of(module):
    return module.partition(".")[0]


def parse_arguments():
    listing = "\n".join(f"  {group}: {' '.join(it.name for it in found)}" for group, found in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times devloader against torch and its peers. Progress goes to stderr, Markdown to stdout.",
        epilog=f"groups and their workloads:\n{listing}\n\nloaders:\n  {' '.join(it.name for it in LOADERS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", type=workload_name, metavar="WORKLOAD", help="workloads or groups (default: all)")
    add("-l", "--loaders", type=loader_list, default=LOADERS, metavar="A,B", help="(default: all)")
    add("-s", "--seconds", type=positive(float), default=0.75, help="the timed part of a trial (default: 0.75)")
    add("-r", "--rounds", type=positive(int), default=3, help="trials of each contender (default: 3)")
    add("-w", "--workers", type=positive(int), help="for the targets and gpu groups (default: 2 and 12)")
    add("--read-all", action="store_true", help="the consumer reads every byte, not one element of every page")
    add("--chart", type=Path, metavar="FILE", help="default: docs/benchmark.svg, if all targets and loaders ran")
    return parser.parse_args()


def workload_name(name):
    if name not in GROUPS and not any(name == it.name for found in GROUPS.values() for it in found):
        raise argparse.ArgumentTypeError(f"there is no workload or group {name!r}; --help lists them")
    return name


def loader_list(text):
    names = {name.strip() for name in text.split(",")}
    unknown = names - {loader.name for loader in LOADERS}
    if unknown:
        raise argparse.ArgumentTypeError(f"there is no loader {min(unknown)!r}; --help lists them")
    return [loader for loader in LOADERS if loader.name in names]


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
