"""Made-up runs, told to a real Recorder as the engine would tell them."""

import random

from devloader.monitor import Field, Recorder, Setup


def setup(num_workers=0, **changes):
    return Setup("devloader", num_workers, (), "fork" if num_workers else None, False, None, None)._replace(**changes)


class Timeline:
    def __init__(self, num_workers=0, seed=0, **changes):
        self.recorder = Recorder("Samples")
        self.setup = setup(num_workers, **changes)
        self.random = random.Random(seed)
        self.now = 1000.0
        self.batches = 0

    def noisy(self, value, sigma=0.2):
        return value * self.random.lognormvariate(0, sigma)

    def start(self, seconds=0.0):
        self.recorder.epoch_started(self.now, self.now + seconds, self.setup)
        self.now += seconds

    def batch(self, wait=1e-4, step=0.05, nbytes=100_000, fetch=None, pin=0.0, path="batch['tokens']", indices=None):
        if nbytes > self.recorder.oversized_bytes:
            indices = indices or [2 * self.batches, 2 * self.batches + 1]
            self.recorder.oversized(nbytes, [Field(path, (2, nbytes // 16), "torch.int64", nbytes)], indices)
        self.recorder.add((self.now, self.now + wait, wait if fetch is None else fetch, 0.0, pin, 0.0, nbytes))
        self.now += wait + step
        self.batches += 1

    def epoch(self, batches, startup=0.0, **values):
        """Each of `values` is an argument of `batch`, or a function that gives one from the batch's number."""
        self.start(startup)
        for _ in range(batches):
            self.batch(**{name: value(self.batches) if callable(value) else value for name, value in values.items()})
        self.recorder.epoch_ended()
        return self

    def codes(self):
        return [finding.code for finding in self.recorder.stats().findings]

    def finding(self, code):
        [finding] = [finding for finding in self.recorder.stats().findings if finding.code == code]
        return finding
