"""The soak itself. A trial is one fault and then a whole epoch; after each series of them nothing may be left."""

import collections
import ctypes
import gc
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

from tests.faults.leftovers import Census, resident_bytes
from tests.soak.faults import FAULTS
from tests.soak.recipes import Recipe

SERIES = 10  # trials
# Imports and caches fill at first, so memory is compared with where it stood after this many series.
_WARM_UP = 3
_MOST_GROWTH_BYTES, _MOST_GROWTH_OBJECTS = 48 << 20, 50_000


class Progress(NamedTuple):
    trial: int
    description: str
    faults: collections.Counter
    skipped: dict
    batches: int
    through_workers: int


class Trial:
    def __init__(self, seed, number, batches, kept):
        self.rng = random.Random(f"{seed} {number}")
        (self.name,) = self.rng.choices(list(FAULTS), [weight for _, weight, _ in FAULTS.values()])
        self._strike, _, workers = FAULTS[self.name]
        self.recipe = Recipe.draw(self.rng, batches, workers)
        self.batches = self.through_workers = 0
        self.note = ""
        self._kept = kept

    def run(self):
        self.epoch(self._strike(self))

    def check(self, batch, recipe=None):
        recipe = recipe or self.recipe
        number = recipe.check(batch)
        self.batches += 1
        self.through_workers += recipe.num_workers > 0
        if number == recipe.target:
            self._kept.append((recipe, batch))
        return number

    def check_order(self, numbers, recipe=None):
        """For an epoch, or the start of one."""
        if (recipe or self.recipe).options.get("in_order", True):
            assert numbers == list(range(len(numbers))), f"batches came as {numbers}"
        assert len(set(numbers)) == len(numbers), f"a batch came twice: {numbers}"

    def checking(self, batches, recipe=None):
        """Yields the number of each batch, and fails if the epoch ends short."""
        recipe, numbers = recipe or self.recipe, set()
        in_order = recipe.options.get("in_order", True)
        for batch in batches:
            number = self.check(batch, recipe)
            assert number == len(numbers) or not in_order, f"batch {number} came where {len(numbers)} was due"
            assert number not in numbers, f"batch {number} came twice"
            numbers.add(number)
            yield number
        assert numbers == set(range(recipe.length)), f"{len(numbers)} of {recipe.length} batches came"

    def epoch(self, batches, recipe=None):
        collections.deque(self.checking(batches, recipe), maxlen=0)


def _memory():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return resident_bytes(), sys.getallocatedblocks()


def soak(seed, faults, batches, first, report):
    """Runs in the current directory, which it keeps clear of all but folders. `report` is told of each trial."""
    done, skipped, totals = collections.Counter(), {}, [0, 0]
    before, settled, number = Census.take(every_thread=True), None, first
    while sum(done.values()) < faults or totals[0] < batches:
        # A loader that lasts the series, so that shared memory passes from each trial's loader to the next one's.
        lasting = Recipe.draw(random.Random(f"{seed} series {number}"), 0, workers=[1])
        lasting = lasting.but(persistent_workers=True, multiprocessing_context="fork")
        loader, kept = lasting.loader(), []
        for _ in range(SERIES):
            trial = Trial(seed, number, batches / faults, kept)
            report(Progress(number, f"{trial.name} on {trial.recipe}", done, skipped, *totals))
            try:
                trial.run()
                trial.epoch(loader, lasting)
            finally:
                print(f"Trial {number}: {trial.name}. {trial.note}", flush=True)
            if os.path.exists("skipped"):
                skipped[trial.name] = Path("skipped").read_text()
            else:
                done[trial.name] += 1
            totals = [totals[0] + trial.batches, totals[1] + trial.through_workers]
            for file in filter(Path.is_file, Path().iterdir()):
                file.unlink()
            number += 1
        report(Progress(number - 1, "the checks at the end of a series", done, skipped, *totals))
        del loader, trial
        while kept:
            Recipe.check(*kept.pop())
        before.assert_restored()
        resident, objects = _memory()
        if number - first == _WARM_UP * SERIES:
            settled = resident, objects
        elif settled:
            assert resident - settled[0] < _MOST_GROWTH_BYTES, f"memory grew by {resident - settled[0]:,} bytes"
            assert objects - settled[1] < _MOST_GROWTH_OBJECTS, f"{objects - settled[1]:,} more Python objects"
    before.assert_restored(every_thread=True)
