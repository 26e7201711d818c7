import numpy as np
import pytest
import torch
import webdataset

from tests.frameworks.support import LOADING, fit, small_cnn, two_epochs


@pytest.fixture
def samples(tmp_path):
    """Makes a pipeline over four shards of eight samples, which webdataset splits between the workers."""
    rng = np.random.default_rng(0)
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=8, verbose=0) as shards:
        for key in range(32):
            shards.write({"__key__": str(key), "npy": rng.random((3, 112, 112), np.float32), "cls": key % 4})

    def augment(image):
        return image + np.float32(torch.randn(()))

    def pipeline():
        dataset = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=False)
        return dataset.shuffle(8, seed=0).decode().to_tuple("npy", "cls").map_tuple(augment, None)

    return pipeline


def test_web_loader_with_batches_made_in_the_pipeline(patched, samples):
    def train(_):
        return fit(small_cnn(), two_epochs(webdataset.WebLoader(samples().batched(8), batch_size=None, num_workers=2)))

    patched.assert_same_losses(train, steps=8)


def test_web_loader_that_mixes_the_workers_batches(patched, samples):
    # The shuffle buffer holds rows of batches that arrived long before.
    def train(_):
        loader = webdataset.WebLoader(samples().batched(8), batch_size=None, num_workers=2)
        mixed = loader.unbatched().shuffle(32, seed=0).batched(8, collation_fn=torch.utils.data.default_collate)
        return fit(small_cnn(), two_epochs(mixed))

    patched.assert_same_losses(train, steps=8)


def test_a_loader_of_the_users(both_ways, samples):
    both_ways.assert_same_losses(lambda cls: fit(small_cnn(), two_epochs(cls(samples(), **LOADING))), steps=8)
