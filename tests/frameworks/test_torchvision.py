import pytest
import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.frameworks.support import LOADING, NoisyImages, fit, small_cnn, two_epochs


class Annotated(NoisyImages):
    def __getitem__(self, index):
        image, _ = super().__getitem__(index)
        boxes = tv_tensors.BoundingBoxes([[index, 2, 30, 40]], format="XYWH", canvas_size=(112, 112))
        sample = {"image": tv_tensors.Image(image), "boxes": boxes, "mask": tv_tensors.Mask(image[0] > 0.5)}
        return v2.RandomHorizontalFlip()(sample)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [list, None], ids=["as-they-are", "stacked"])
def test_tv_tensors_come_out_as_from_torch(both_ways, collate, workers):
    def load(cls):
        batches = cls(Annotated(), 8, shuffle=True, num_workers=workers, collate_fn=collate)
        return [tensor for batch in batches for sample in (batch if collate else [batch]) for tensor in sample.values()]

    expected, actual = both_ways.run(load)
    assert [(type(tensor), vars(tensor)) for tensor in actual] == [(type(tensor), vars(tensor)) for tensor in expected]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if collate:
        assert actual[1].format is tv_tensors.BoundingBoxFormat.XYWH
    both_ways.assert_carried(4)


@pytest.mark.parametrize("mix", [v2.MixUp, v2.CutMix])
def test_mixing_after_default_collate(both_ways, mix):
    def train(cls):
        def collate(samples):
            return mix(num_classes=4)(*default_collate(samples))

        return fit(small_cnn(), two_epochs(cls(NoisyImages(), shuffle=True, collate_fn=collate, **LOADING)))

    both_ways.assert_same_losses(train, steps=8)
