"""The frameworks' own batch types, pinned for and moved to a simulated card."""

import pytest
import torch
from mmengine.structures import BaseDataElement
from monai.data import MetaTensor
from timm.data.loader import PrefetchLoader
from tokenizers import Encoding
from torch_geometric.data import Batch, Data
from torchvision import tv_tensors
from transformers import BatchEncoding

import devloader
from tests.frameworks.support import LOADING, NoisyImages, fit, small_cnn, two_epochs

# How to wrap a tensor, how to get it back, and some state that a rebuild from the items would lose.
KINDS = {
    "BatchEncoding": (lambda x: BatchEncoding({"x": x}, [Encoding()]), lambda b: b.x, lambda b: b.is_fast),
    "PyG": (lambda x: Batch.from_data_list([Data(x=x)]), lambda b: b.x, lambda b: b.num_graphs),
    "mmengine": (lambda x: BaseDataElement(x=x, metainfo={"id": 7}), lambda b: b.x, lambda b: b.id),
    "MetaTensor": (lambda x: MetaTensor(x, meta={"id": 7}), lambda b: b, lambda b: b.meta["id"]),
    "tv_tensors": (
        lambda x: tv_tensors.BoundingBoxes(x, format="XYWH", canvas_size=(3, 5)),
        lambda b: b,
        vars,
    ),
}
ROWS = torch.rand(16, 4)


@pytest.fixture(params=["cuda", "npu"])
def vendor(request):
    with devloader.simulate(request.param):
        yield request.param


def load(wrap, workers, cls=devloader.DataLoader, **options):
    loader = cls(ROWS, 4, num_workers=workers, collate_fn=lambda r: wrap(torch.stack(r)), **options)
    batches = list(loader)
    assert len(batches) == 4
    return batches


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_reaches_the_card_whole(vendor, kind, workers):
    wrap, tensor_of, state_of = KINDS[kind]
    for batch, rows in zip(load(wrap, workers, device="auto"), ROWS.split(4)):
        assert type(batch) is type(wrap(rows))
        assert state_of(batch) == state_of(wrap(rows))
        assert tensor_of(batch).device.type == vendor
        assert torch.equal(tensor_of(batch).cpu(), rows)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_pinned_as_torch_pins_it(vendor, kind, workers):
    wrap, tensor_of, state_of = KINDS[kind]
    from_torch = load(wrap, workers, torch.utils.data.DataLoader, pin_memory=True)
    for batch, expected, rows in zip(load(wrap, workers, pin_memory=True), from_torch, ROWS.split(4)):
        assert type(batch) is type(expected)
        assert state_of(batch) == state_of(expected)
        assert tensor_of(batch).is_pinned() == tensor_of(expected).is_pinned()
        assert torch.equal(tensor_of(batch), rows)


def test_timms_prefetcher_copies_pinned_batches_on_a_stream_of_its_own(vendor, both_ways):
    # It drops each pinned batch while the copy is still pending, and the simulator fails on memory reused too soon.
    def train(cls):
        loader = cls(NoisyImages(), shuffle=True, pin_memory=True, **LOADING)
        return fit(small_cnn().to(vendor), two_epochs(PrefetchLoader(loader, device=torch.device(vendor))))

    both_ways.assert_same_losses(train, steps=8)
    assert all(stats.pinned for stats in both_ways.stats())
