import pytest
import torch
from monai import data, transforms
from monai.losses import DiceLoss
from monai.networks.nets import UNet

from tests.frameworks.support import fit, two_epochs

KEYS = ("image", "label")
LOADING = {"batch_size": 2, "shuffle": True}


def volumes(augment=True):
    def volume(number):
        image = data.MetaTensor(torch.rand(1, 52, 52, 52), torch.eye(4) * (1 + number), {"filename": f"{number}.nii"})
        return {"image": image, "label": (image > 0.5).float()}

    random = [transforms.RandFlipd(KEYS, prob=0.5, spatial_axis=0), transforms.RandGaussianNoised("image", prob=1)]
    transform = transforms.Compose([transforms.SpatialPadd(KEYS, 56), *(random if augment else [])])
    return data.Dataset([volume(number) for number in range(8)], transform.set_random_state(0))


def trained(loader):
    model, dice = UNet(3, 1, 1, channels=(2, 2), strides=(2,)), DiceLoss(sigmoid=True)
    return fit(model, two_epochs(loader), lambda model, batch: dice(model(batch["image"]), batch["label"]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader_class", [data.DataLoader, data.ThreadDataLoader])
def test_monais_own_loaders(patched, loader_class, workers):
    patched.assert_same_losses(lambda _: trained(loader_class(volumes(), num_workers=workers, **LOADING)), steps=8)


def test_threads_that_pose_as_workers_stay_on_torchs_transport(patched):
    def train(_):
        # Such threads share, and reseed, the process's generators, so nothing else may draw from them.
        order = torch.Generator().manual_seed(0)
        dataset = volumes(augment=False)
        return trained(
            data.ThreadDataLoader(dataset, use_thread_workers=True, num_workers=2, generator=order, **LOADING)
        )

    patched.assert_same_losses(train, steps=8, engine="torch")


def users_loader(cls, dataset, collate=data.list_data_collate, workers=2):
    return cls(dataset, num_workers=workers, collate_fn=collate, worker_init_fn=data.worker_init_fn, **LOADING)


def test_a_loader_of_the_users(both_ways):
    both_ways.assert_same_losses(lambda cls: trained(users_loader(cls, volumes())), steps=8)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [data.list_data_collate, None], ids=["monai-collate", "default-collate"])
def test_meta_tensors_keep_their_metadata(both_ways, collate, workers):
    for expected, actual in zip(*both_ways.run(lambda cls: list(users_loader(cls, volumes(), collate, workers)))):
        expected, actual = expected["image"], actual["image"]
        assert type(actual) is type(expected) is data.MetaTensor
        assert torch.equal(actual, expected)
        assert torch.equal(actual.affine, expected.affine)
        assert (actual.meta["filename"], actual.is_batch) == (expected.meta["filename"], expected.is_batch)
        assert len(actual.applied_operations) == len(expected.applied_operations) > 0
    both_ways.assert_carried(4)


def test_transforms_can_be_inverted_after_loading(patched):
    def load(_):
        dataset = volumes()
        batches = data.DataLoader(dataset, num_workers=2, **LOADING)
        return [dataset.transform.inverse(item)["label"] for batch in batches for item in data.decollate_batch(batch)]

    for expected, actual in zip(*patched.run(load)):
        assert actual.shape == (1, 52, 52, 52)
        assert torch.equal(actual, expected)
    patched.assert_carried(4)
