"""Draws datasets, arguments and faults from a seed, checks every delivered byte, and looks for hangs and leaks."""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from tests.faults.leftovers import kill_session
from tests.soak.trials import SERIES, soak
from tests.support import ROOT

_HUNG_SECONDS = 120
_PROGRESS_SECONDS = 10


def positive(text):
    if int(text) <= 0:
        raise ValueError
    return int(text)


def parse():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000), help="default: a new one")
    parser.add_argument("--faults", type=positive, default=1000, help="at least this many (default: %(default)s)")
    parser.add_argument("--batches", type=positive, default=1_000_000, help="at least this many (default: %(default)s)")
    parser.add_argument("--first-trial", type=int, default=0, help="where to begin, to replay a failure")
    return parser.parse_args()


def run(options, directory, reports):
    """In a session of its own, so that its Ctrl-C reaches no other program."""
    os.setsid()
    with open(directory / "output", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    (directory / "work/tmp").mkdir(parents=True)
    os.chdir(directory / "work")
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.abspath("tmp")
    os.environ["PYTHONPATH"] = str(ROOT)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_forkserver_preload(["devloader.loader", soak.__module__])
    torch.set_num_threads(1)
    gc.freeze()
    soak(options.seed, options.faults, options.batches, options.first_trial, reports.send)


def summary(progress, began):
    share = progress.through_workers / max(progress.batches, 1)
    return (
        f"{time.monotonic() - began:4.0f} s: {sum(progress.faults.values()):,} faults, "
        f"{progress.batches:,} batches ({share:.0%} through workers)"
    )


def follow(runner, reports, began):
    """Print its progress until it ends. Returns the last of that."""
    progress, heard, printed = None, began, began
    while runner.is_alive() or reports.poll():
        if reports.poll(0.1):
            progress, heard = reports.recv(), time.monotonic()
            if heard - printed > _PROGRESS_SECONDS:
                printed = heard
                print(summary(progress, began), flush=True)
        elif time.monotonic() - heard > _HUNG_SECONDS:
            print(f"Hung: no trial has ended for {_HUNG_SECONDS} s.")
            os.kill(runner.pid, signal.SIGALRM)  # the stacks, then the end
            break
    return progress


def main():
    options, began = parse(), time.monotonic()
    print(f"Seed {options.seed}: {options.faults:,} faults and {options.batches:,} batches.", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    reports, their_end = multiprocessing.Pipe(duplex=False)
    directory = Path(tempfile.mkdtemp())  # any forked process would remove a TemporaryDirectory as it exits
    runner = multiprocessing.get_context("fork").Process(target=run, args=(options, directory, their_end))
    runner.start()
    try:
        progress = follow(runner, reports, began)
        runner.join(5)
        output = (directory / "output").read_text(errors="replace")
    finally:
        kill_session(runner.pid)
        shutil.rmtree(directory)
    if runner.exitcode == 0:
        print(", ".join(f"{name} {count}" for name, count in progress.faults.most_common()))
        for name, reason in progress.skipped.items():
            print(f"Left out {name}: {reason}")
        print(f"{summary(progress, began)}. Nothing wrong, lost, hung or leaked.")
        return 0
    print(*output.splitlines()[-150:], sep="\n")
    if progress is not None:
        first = progress.trial - (progress.trial - options.first_trial) % SERIES
        print(f"FAILED in trial {progress.trial}: {progress.description}")
        print(
            f"Replay: python -m tests.soak --seed {options.seed} --faults {options.faults} "
            f"--batches {options.batches} --first-trial {first}"
        )
    return 1


if __name__ == "__main__":
    sys.exit(main())
