"""Shared memory stays flat, follows what is kept, and goes with the last loader."""

import gc
import itertools
import os
import tracemalloc
from pathlib import Path

import pytest
import torch

from devloader import DataLoader
from devloader.engine.memory import huge_pages
from devloader.engine.memory.arena import Arena
from devloader.engine.memory.block import Block
from tests.engine.oracle import Made, outcomes
from tests.engine.shared_memory import meter

MB = 1 << 20
PAGES = 64 << 10  # rounding, and each worker's status


def sample(i):
    """Two MB of image and half a MB of mask."""
    return torch.full((MB // 2,), float(i)), torch.full((MB // 2,), i % 100, dtype=torch.uint8), i


BATCH = 5 * MB // 2


@pytest.mark.parametrize(
    ("persistent", "epochs"), [(True, 50), (False, 8), pytest.param(False, 50, marks=pytest.mark.slow)]
)
def test_flat_over_the_epochs_and_gone_with_the_loader(persistent, epochs):
    shared_bytes = meter()
    loader = DataLoader(Made(sample, 8), num_workers=2, prefetch_factor=2, persistent_workers=persistent)
    sizes = []
    for epoch in range(epochs):
        for batch in itertools.islice(loader, 3 if epoch % 3 == 1 else None):  # noqa: B007
            pass
        sizes.append(shared_bytes())
    in_flight = 2 * 2 * BATCH
    assert BATCH <= max(sizes) <= 2 * in_flight
    del loader, batch
    assert shared_bytes() == 0


def test_later_loaders_reuse_the_blocks():
    shared_bytes = meter()
    first = DataLoader(Made(sample, 8), num_workers=1)
    for loader in (first, *(DataLoader(Made(sample, 8), num_workers=1) for _ in range(3))):
        assert sum(1 for _ in loader) == 8
        assert BATCH <= shared_bytes() <= 4 * BATCH + PAGES


def test_no_workers_no_shared_memory():
    shared_bytes = meter()
    kept = list(DataLoader(Made(sample)))
    assert (len(kept), shared_bytes()) == (6, 0)


def test_kept_labels_keep_no_image():
    shared_bytes = meter()
    loader = DataLoader(Made(sample, 30), num_workers=1)
    labels = [batch[2] for batch in loader]
    assert shared_bytes() <= 4 * BATCH + PAGES
    del loader
    assert (len(labels), shared_bytes()) == (30, 0)


@pytest.mark.parametrize(("field", "size"), [(0, 2 * MB), (1, MB // 2)], ids=["images", "masks"])
def test_kept_tensors_keep_their_own_bytes(field, size):
    shared_bytes = meter()
    loader = DataLoader(Made(sample, 40), num_workers=1)
    kept = [batch[field] for batch in loader]
    assert shared_bytes() <= 40 * size + 10 * BATCH
    del loader
    assert 40 * size <= shared_bytes() <= 40 * size + PAGES
    kept.clear()
    assert shared_bytes() == 0


def test_tensors_dropped_later_give_their_bytes_back():
    shared_bytes = meter()
    batches = list(DataLoader(Made(sample, 20), num_workers=1))
    assert shared_bytes() >= 20 * BATCH
    batches = [batch[1] for batch in batches]
    assert shared_bytes() <= 20 * MB // 2 + PAGES


def test_masks_kept_over_epochs_that_fork_keep_no_image():
    shared_bytes = meter()
    loader, masks = DataLoader(Made(sample, 2), num_workers=1), []
    for _ in range(6):
        for batch in loader:  # the last batch is still whole when the next epoch forks
            masks.append(batch[1])
    del loader, batch
    assert shared_bytes() <= len(masks) * MB // 2 + PAGES


def test_kept_batches_keep_no_descriptor():
    before = len(os.listdir("/proc/self/fd"))
    loader = DataLoader(Made(lambda i: sample(i)[1], 100), num_workers=1)
    kept = list(loader)
    assert len(os.listdir("/proc/self/fd")) - before < 20 < len(kept)


def test_one_outsize_batch_is_not_paid_for_for_ever():
    shared_bytes = meter()
    loader = DataLoader(Made(lambda i: torch.zeros(24 * MB if i == 3 else MB, dtype=torch.uint8), 80), num_workers=1)
    assert sum(1 for _ in loader) == 80
    assert shared_bytes() <= 4 * MB + PAGES


def test_row_of_a_large_table_does_not_bring_the_table():
    shared_bytes = meter()
    table = torch.zeros(16, MB // 4)
    loader = DataLoader(Made(lambda i: (table[i], table[15 - i])), batch_size=None, num_workers=1)
    kept = list(loader)
    del loader
    assert shared_bytes() <= 2 * MB * len(kept) + PAGES


@pytest.mark.parametrize("gap", [lambda: None, lambda: 1 // 0], ids=["None", "error"])
def test_batches_without_bytes_do_not_make_the_pool_grow(gap):
    shared_bytes = meter()
    loader = DataLoader(Made(lambda i: sample(i)[1] if i % 3 else gap(), 90), batch_size=None, num_workers=1)
    assert len(outcomes(loader)) == 90
    assert shared_bytes() <= 6 * MB // 2 + PAGES


def test_blocks_may_come_back_while_one_is_being_chosen():
    """As they do when the garbage collector ends an iterator."""

    class Wanted(int):
        def __rsub__(self, size):
            while late:
                pool.take_back(late.pop())
            return size - int(self)

    pool, user = Arena(), Made(sample)
    pool.serve(user)
    blocks = [Block.create() for _ in range(3)]
    late = blocks[2:]
    for block in blocks[:2]:
        pool.take_back(block)
    assert {pool.lend(Wanted(MB)) for _ in blocks} == set(blocks)


def huge_bytes_under(tensor):
    address, inside = tensor.data_ptr(), False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, value, *_ = line.split()
        if not name.endswith(":"):
            start, end = (int(bound, 16) for bound in name.split("-"))
            inside = start <= address < end
        elif inside and name == "ShmemPmdMapped:":
            return int(value) << 10
    return 0


def test_large_batch_is_mapped_in_huge_pages():
    refusals = Made(lambda i: (torch.ones(17 * MB, dtype=torch.uint8), None) if i == 0 else huge_pages._worth_asking, 2)
    (tensor, _), granted = DataLoader(refusals, batch_size=None, num_workers=1)
    if not granted:
        pytest.skip("the kernel gave no huge pages")
    assert tensor.min() == 1
    assert huge_bytes_under(tensor) >= 8 * MB  # a block from the pool may have begun with small pages


def test_kept_batch_costs_one_mapping():
    def mappings():
        return Path("/proc/self/maps").read_text().count("/memfd:devloader")

    gc.collect()
    before = mappings()
    kept = list(DataLoader(Made(lambda i: sample(i)[0], 20), num_workers=1))
    assert mappings() - before <= len(kept)


def test_small_tensors_that_were_shared_give_their_bytes_back():
    tracemalloc.start()
    try:
        for batch in DataLoader(Made(lambda i: torch.ones(15_000), 100), num_workers=1):
            batch.share_memory_()
        assert tracemalloc.get_traced_memory()[1] < 2 * MB
    finally:
        tracemalloc.stop()
