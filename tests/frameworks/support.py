"""Run the same code on torch's loader and on ours, and prove who carried the batches."""

import contextlib
import gc
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import devloader
from devloader.monitor import Recorder


class Comparison:
    def __init__(self, mocker, patch):
        self.patch = patch
        # Frameworks rebuild and hide their loaders, but each loader of ours makes a recorder.
        self._recorders_made = mocker.spy(Recorder, "__init__")

    def run(self, train):
        """The results of `train(loader_class)` on torch's loader and on ours, from the same seeds."""
        _seed()
        expected = train(torch.utils.data.DataLoader)
        _stop_torchs_workers()
        assert not self.stats(), "devloader took part in the run that it is compared with"
        _seed()
        with _patched() if self.patch else contextlib.nullcontext():
            actual = train(torch.utils.data.DataLoader if self.patch else devloader.DataLoader)
        return expected, actual

    def assert_same_losses(self, train, steps, batches=None, engine="devloader"):
        expected, actual = self.run(train)
        assert len(set(expected)) == steps, "each step must have a loss of its own"
        assert np.isfinite(expected).all()
        assert actual == expected
        self.assert_carried(batches or steps, engine)

    def assert_carried(self, batches, engine="devloader"):
        used = [stats for stats in self.stats() if stats.batches]
        assert {stats.engine for stats in used} == {engine}
        assert sum(stats.batches for stats in used) == batches

    def stats(self):
        return [call.args[0].stats() for call in self._recorders_made.call_args_list]


@contextlib.contextmanager
def _patched():
    devloader.patch()
    try:
        yield
    finally:
        devloader.unpatch()


def _stop_torchs_workers():
    """Trainers sit in reference cycles, and torch waits five seconds a worker for an iterator collected in one."""
    for found in gc.get_objects():
        if type(found) is _MultiProcessingDataLoaderIter:
            found._shutdown_workers()


def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


class NoisyImages(torch.utils.data.Dataset):
    """Augmented with torch's and Python's generators, so a loss depends on the order and on each worker's seed.

    Eight of them pass 1 MiB, the size from which a batch stays in the block that the worker wrote.
    """

    def __init__(self, length=32):
        self.images = torch.rand(length, 3, 112, 112)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] * random.uniform(0.5, 1) + torch.randn(3, 1, 1), index % 4


LOADING = {"batch_size": 8, "num_workers": 2}


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(784, 4))


def classify(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def fit(model, batches, loss_of=classify):
    """A plain training loop. Returns its losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for batch in batches:
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def two_epochs(loader):
    yield from loader
    yield from loader
