from dataclasses import replace

import pytest

pytest.importorskip("psutil")

from benchmarks.consumer import fingerprint
from benchmarks.job import Job
from benchmarks.loaders import OURS, TORCH
from benchmarks.processes import Failed
from benchmarks.race import Race
from benchmarks.trial import Trial
from benchmarks.workloads import SCALING
from tests.support import python


def test_one_cell_runs_from_the_command_line():
    result = python("-m", "benchmarks", "tokens", "--loaders", "devloader,torch", "--seconds", 0.05, "--rounds", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    summary, ours = (line.split("|") for line in result.stdout.splitlines() if line.startswith("| Token dicts"))
    assert float(summary[4].strip(" x")) > 0
    assert ours[2].strip() == "devloader"
    assert "Chart" not in result.stdout


def test_a_loader_that_gets_one_element_wrong_is_disqualified():
    batch = Job(SCALING[0]).first_batch()
    right = Trial(rate=1, first_batch=1, cpu=1, digests=[], fingerprints=[fingerprint(batch)])
    batch[0][-1, -1, -1, -1] += 1
    race = Race(SCALING[0])
    race.add(TORCH, right)
    race.add(OURS, right)
    with pytest.raises(Failed, match="differ from those of torch"):
        race.add(OURS, replace(right, fingerprints=[fingerprint(batch)]))
