"""Several loaders on one workload: in turns, and checked against each other."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from benchmarks.loaders import OURS, OURS_ON_DEVICE, TORCH, Loader
from benchmarks.processes import Failed
from benchmarks.trial import Trial, run_limit, run_trial
from benchmarks.workloads import Workload

# After the first round a peer runs again only if it was this near the best one: the rest can't change a ratio.
_CONTENDER = 0.8


@dataclass
class Race:
    workload: Workload
    trials: dict[Loader, list[Trial]] = field(default_factory=dict)
    failures: dict[Loader, str] = field(default_factory=dict)
    limit: float | None = None

    def median(self, loader, figure="rate"):
        """None where the loader didn't run, or the figure wasn't taken."""
        values = [getattr(trial, figure) for trial in self.trials.get(loader, [])]
        values = [value for value in values if value is not None]
        return statistics.median(values) if values else None

    @property
    def best_peer(self):
        return max((loader for loader in self.trials if not loader.is_ours), key=self.median, default=None)

    def is_contender(self, loader):
        if loader not in self.trials:
            return False
        if loader in (OURS, OURS_ON_DEVICE, TORCH) or self.best_peer is None:
            return True
        return self.median(loader) >= _CONTENDER * self.median(self.best_peer)

    def add(self, loader, trial):
        if self.trials:
            oracle = TORCH if TORCH in self.trials else next(iter(self.trials))
            if not _same_data(trial, self.trials[oracle][0], self.workload):
                raise Failed(f"its batches differ from those of {oracle.title}")
        self.trials.setdefault(loader, []).append(trial)


def _same_data(one, other, workload):
    if workload.whole_epochs and len(one.digests) != len(other.digests):
        return False
    pairs = [*zip(one.fingerprints, other.fingerprints), *zip(one.digests, other.digests)]
    return all(mine == theirs for mine, theirs in pairs)


def run_race(workload, loaders, seconds, rounds, read_all, progress):
    race = Race(workload)
    loaders = sorted(loaders, key=lambda loader: loader is not TORCH)  # the oracle goes first
    for round_ in range(rounds):
        for loader in loaders:
            try:
                trial = run_trial(workload, loader, seconds, read_all, thorough=round_ == 0)
                race.add(loader, trial)
                outcome = f"{trial.rate:12,.0f} samples/s"
            except Failed as failure:
                race.trials.pop(loader, None)
                race.failures[loader] = str(failure)
                outcome = f"FAILED: {failure}"
            progress(f"round {round_ + 1}  {loader.name:16} {outcome}")
        # Reversed, so that a machine that drifts favours nobody.
        loaders = [loader for loader in reversed(loaders) if race.is_contender(loader)]
    if workload.limit:
        race.limit = run_limit(workload, seconds / 2)
    return race
