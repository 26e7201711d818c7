"""A dataset and a loader's arguments, drawn at random, and the batches that they must give."""

import collections
import dataclasses
import os
from collections.abc import Callable
from typing import Optional

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

import devloader

# Every field is a window on these, so a batch from another epoch, loader or place in memory cannot pass.
NOISE = np.random.default_rng(0).integers(0, 120, 1 << 22, dtype=np.uint8)
LONGEST = 1 << 20
ARMED = "armed"

Row = collections.namedtuple("Row", "index data")


@dataclasses.dataclass
class Record:
    index: int
    data: object


def window(seed, nbytes):
    start = seed * 40_503 * 8 % (len(NOISE) - 2 * LONGEST)
    return NOISE[start : start + nbytes]


def tensor(seed, nbytes, dtype=np.uint8):
    return torch.from_numpy(window(seed, nbytes).view(dtype).copy())


# What a sample holds beside its index. These stack; the others are listed.
STACKED = {
    "tensor": tensor,
    "floats": lambda seed, nbytes: tensor(seed, nbytes, np.float32).view(2, -1),
    "array": lambda seed, nbytes: window(seed, nbytes).view(np.int64),
    "transposed": lambda seed, nbytes: tensor(seed, nbytes, np.int16).view(2, -1).T,
    "nested": lambda seed, nbytes: {"x": [tensor(seed, nbytes), seed / 7], "name": f"sample {seed}"},
}
LISTED = {
    "ragged": lambda seed, nbytes: tensor(seed, seed * 31 % nbytes),
    "views": lambda seed, nbytes: tensor(seed, nbytes).chunk(2),
    "bytes": lambda seed, nbytes: window(seed, nbytes).tobytes(),
    "record": lambda seed, nbytes: Record(seed, window(seed, nbytes)),
}
FIELDS = {**STACKED, **LISTED}
CONTAINERS = {"tuple": lambda index, data: (index, data), "dict": dict, "namedtuple": Row}


class Mixup:
    """Keeps what it returns."""

    def __call__(self, samples):
        self.previous = default_collate(samples)
        return self.previous


def by_way_of_default_collate(samples):
    return default_collate(samples)


COLLATIONS = {"default": None, "wrapped": by_way_of_default_collate, "mixup": Mixup, "list": list}


@dataclasses.dataclass
class Recipe:
    salt: int
    field: str
    nbytes: int
    container: str
    collation: str
    source: str
    batch_size: int
    length: int  # in batches
    options: dict
    target: int  # the batch that a fault strikes
    fault: Optional[Callable] = None  # given the target's last sample, once while armed; returns what replaces it

    @classmethod
    def draw(cls, rng, batches, workers):
        """With `batches` on average: many where they are light, and a few where they are heavy."""
        heavy = rng.random() < 0.4
        field = rng.choice(list(FIELDS))
        options = {"num_workers": rng.choice(workers)}
        if options["num_workers"]:
            options.update(
                prefetch_factor=rng.choice([1, 2, 2, 4, 8]),
                persistent_workers=rng.random() < 0.5,
                in_order=rng.random() < 0.85,
                multiprocessing_context=rng.choices(["fork", "forkserver", "spawn"], [97, 2.8, 0.2])[0],
            )
        length = rng.randint(8, 24) if heavy else max(8, round(batches / 0.6 * rng.uniform(0.5, 1.5)))
        return cls(
            salt=rng.randrange(1 << 30),
            field=field,
            nbytes=8 * int(2 ** (rng.uniform(10, 17) if heavy else rng.uniform(0, 6))),
            container=rng.choice(list(CONTAINERS)),
            collation="list" if field in LISTED else rng.choices(list(COLLATIONS), [6, 1, 1, 1])[0],
            source=rng.choice(["sampler", "sampler", "batch_sampler", "iterable"]),
            batch_size=rng.choice([2, 3, 5, 8] if heavy else [2, 2, 3]),
            length=length,
            options=options,
            target=rng.randrange(min(length, 16)),
        )

    def but(self, **options):
        return dataclasses.replace(self, options={**self.options, **options})

    def shortened(self, length=24):
        return dataclasses.replace(self, length=min(self.length, length))

    @property
    def num_workers(self):
        return self.options["num_workers"]

    def indices(self, number):
        """Of the batch of that number. They count down, so that none is its position."""
        last = (self.length - number) * self.batch_size
        return list(range(last - 1, last - 1 - self.batch_size, -1))

    @property
    def bad_index(self):
        return self.indices(self.target)[-1]

    def sample(self, index):
        return CONTAINERS[self.container](index=index, data=FIELDS[self.field](self.salt + index, self.nbytes))

    def loader(self):
        collate_fn = COLLATIONS[self.collation]
        options = {**self.options, "collate_fn": Mixup() if collate_fn is Mixup else collate_fn}
        batches = [self.indices(number) for number in range(self.length)]
        if self.source == "iterable":
            return devloader.DataLoader(Stream(self), self.batch_size, **options)
        if self.source == "batch_sampler":
            return devloader.DataLoader(Samples(self), batch_sampler=batches, **options)
        sampler = [index for batch in batches for index in batch]
        return devloader.DataLoader(Samples(self), self.batch_size, sampler=sampler, **options)

    def check(self, batch):
        """The number of `batch`, once every byte of it has been compared with what torch makes of those samples."""
        first = batch[0] if self.collation == "list" else batch
        index = first["index"] if self.container == "dict" else first[0]
        number = self.length - 1 - int(index if self.collation == "list" else index[0]) // self.batch_size
        samples = [self.sample(index) for index in self.indices(number)]
        expected = samples if self.collation == "list" else default_collate(samples)
        assert same(batch, expected), f"batch {number} is wrong:\n{batch}\nand should be:\n{expected}"
        return number


def same(ours, theirs):
    kind = type(theirs)
    if type(ours) is not kind:
        return False
    if kind is torch.Tensor:
        return ours.dtype is theirs.dtype and torch.equal(ours, theirs)  # the noise holds no NaN and no minus zero
    if kind is np.ndarray:
        return (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
    if kind is dict:
        return list(ours) == list(theirs) and all(map(same, ours.values(), theirs.values()))
    if kind in (list, tuple, Row):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    return same(vars(ours), vars(theirs)) if kind is Record else ours == theirs


class Samples(Dataset):
    def __init__(self, recipe):
        self.recipe, self.bad_index = recipe, recipe.bad_index

    def __getitem__(self, index):
        sample = self.recipe.sample(index)
        if index == self.bad_index and self.recipe.fault and os.path.exists(ARMED):
            os.remove(ARMED)
            return self.recipe.fault(sample)
        return sample


class Stream(IterableDataset):
    def __init__(self, recipe):
        self.recipe = recipe

    def __iter__(self):
        # Without workers of its own it may still be inside another loader's.
        shares = self.recipe.num_workers
        numbers = range(get_worker_info().id if shares else 0, self.recipe.length, shares or 1)
        return map(Samples(self.recipe).__getitem__, (i for number in numbers for i in self.recipe.indices(number)))
