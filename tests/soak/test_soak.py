import os
import re
import shlex

import pytest
import torch

from tests.soak.recipes import FIELDS, Recipe
from tests.support import python

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="the soak needs Linux")


def test_a_short_seeded_soak_finds_nothing():
    result = python("-m", "tests.soak", "--seed", 1, "--faults", 20, "--batches", 1500)
    assert result.returncode == 0, result.stdout + result.stderr
    faults, batches = re.search(r"(\d+) faults, ([\d,]+) batches .* Nothing wrong", result.stdout).groups()
    assert int(faults) >= 20
    assert int(batches.replace(",", "")) >= 1500


@pytest.mark.parametrize("field", FIELDS)
def test_the_check_tells_a_batch_from_another_loaders(field):
    ours, other = (Recipe(salt, field, 64, "dict", "list", "sampler", 2, 8, {}, 0) for salt in (1, 2))
    assert ours.check(next(iter(ours.loader()))) == 0
    with pytest.raises(AssertionError, match="batch 0 is wrong"):
        ours.check(next(iter(other.loader())))


def test_the_check_sees_one_wrong_bit():
    recipe = Recipe(1, "floats", 4096, "tuple", "default", "sampler", 2, 8, {}, 0)
    batch = next(iter(recipe.loader()))
    batch[1].view(torch.uint8)[-1, -1, 0] ^= 1
    with pytest.raises(AssertionError, match="batch 0 is wrong"):
        recipe.check(batch)


SABOTAGE = """
import os, runpy, devloader
honest = devloader.DataLoader.__iter__
def dishonest(loader):
    {}
devloader.DataLoader.__iter__ = dishonest
runpy.run_module("tests.soak", run_name="__main__", alter_sys=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("os.dup(0); return honest(loader)", "left behind"),
        ("return (batch for number, batch in enumerate(honest(loader)) if number != 5)", "AssertionError"),
    ],
    ids=["leak", "loss"],
)
def test_a_failure_is_reported_with_a_command_that_replays_it(body, verdict):
    def soak(*options):
        result = python("-c", SABOTAGE.format(body), *options)
        assert result.returncode == 1, result.stdout + result.stderr
        assert verdict in result.stdout
        return re.search(r"FAILED in trial (\d+).*\nReplay: python -m tests.soak (.*)", result.stdout).groups()

    trial, replay = soak("--seed", 1, "--faults", 10, "--batches", 100, "--first-trial", 10)
    assert soak(*shlex.split(replay)) == (trial, replay)
