"""A script written for DIPU's mock-cuda, run on a CPU build with the switch off. Nothing here is faked."""

import pytest
import torch

import devloader
from tests.vendors.fakes import RELEASE

pytestmark = pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU build of torch")


@pytest.fixture(autouse=True)
def _mock_cuda_off(monkeypatch):
    monkeypatch.setenv("DIPU_MOCK_CUDA", "False")


def load(loader_class, workers):
    loader = loader_class(range(6), batch_size=3, num_workers=workers, pin_memory=True, pin_memory_device="cuda")
    return [batch.tolist() for batch in loader]


@pytest.mark.skipif(RELEASE != (2, 0), reason="these are the errors of torch 2.0")
# torch's half-made iterator fails again as it is collected.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("workers", "error", "message"),
    [
        (1, AssertionError, "Torch not compiled with CUDA enabled"),
        (0, NotImplementedError, "Could not run 'aten::_pin_memory'"),
    ],
)
def test_torch_fails(workers, error, message):
    with pytest.raises(error, match=message):
        load(torch.utils.data.DataLoader, workers)


@pytest.mark.parametrize("workers", [1, 0])
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_devloader_loads(monkeypatch, workers, engine):
    monkeypatch.setenv("DEVLOADER_ENGINE", engine)
    assert load(devloader.DataLoader, workers) == [[0, 1, 2], [3, 4, 5]]
