"""One contract for every vendor: device x mock-cuda x pin_memory_device x workers. Real cards run it where present."""

import warnings

import pytest
import torch

import devloader
from devloader import DataLoader, simulator

pytestmark = pytest.mark.devices

SAMPLES = [{"image": torch.full((3, 4, 4), float(index)), "label": index} for index in range(6)]
EXPECTED = list(torch.utils.data.DataLoader(SAMPLES, batch_size=2))


@pytest.fixture(autouse=True)
def vendor(device, monkeypatch):
    """A host with several real vendors, or with one while the test is for the CPU, is told which is meant."""
    if not simulator.active() and devloader.detect().vendor != device.type:
        monkeypatch.setenv("DEVLOADER_VENDOR", device.type)
    return device.type


@pytest.fixture(params=[True, False], ids=["mock", "no_mock"])
def mock_cuda(request, monkeypatch):
    monkeypatch.setenv("DEVLOADER_MOCK_CUDA", str(request.param))
    return request.param


@pytest.fixture(params=[0, 2], ids=lambda count: f"{count}_workers")
def load(request):
    context = {"multiprocessing_context": "fork"} if request.param else {}
    return lambda **options: list(DataLoader(SAMPLES, batch_size=2, num_workers=request.param, **context, **options))


def tensors_of(batches):
    """Checks that the values are torch's."""
    for batch, expected in zip(batches, EXPECTED):
        assert list(batch) == list(expected)
        assert all(torch.equal(batch[key].cpu(), expected[key]) for key in batch)
    assert len(batches) == len(EXPECTED)
    return [tensor for batch in batches for tensor in batch.values()]


def pins(vendor, mock_cuda, named):
    """The table in docs/vendors.md, for a host that has only `vendor`."""
    if "cpu" in (vendor, named):
        return False
    if named == "own" or vendor == "cuda" or mock_cuda:
        return True
    return named == "" and torch.__version__ >= "2.7"


def test_detection(vendor, mock_cuda):
    found = devloader.detect()
    assert (found.vendor, found.device) == (vendor, torch.device(vendor))


@pytest.mark.parametrize("named", ["", "cuda", "own", "cpu"], ids=lambda name: f"pin_{name or 'default'}")
def test_pinning(vendor, mock_cuda, named, load):
    with warnings.catch_warnings():
        warnings.simplefilter("error", devloader.DevloaderWarning)
        batches = load(pin_memory=True, pin_memory_device=vendor if named == "own" else named)
    assert {tensor.is_pinned() for tensor in tensors_of(batches)} == {pins(vendor, mock_cuda, named)}


@pytest.mark.parametrize("named", ["auto", "own", "cuda"], ids=lambda name: f"to_{name}")
def test_delivery(device, vendor, mock_cuda, named, load):
    forced_to_cpu = vendor == "cpu" and "forces" in devloader.detect().reason
    if named == "cuda" and not (vendor == "cuda" or forced_to_cpu or (mock_cuda and vendor != "cpu")):
        with pytest.raises(RuntimeError, match="device='cuda' is not available"):
            load(device="cuda")
    else:
        batches = load(device=device if named == "own" else named)
        assert {tensor.device for tensor in tensors_of(batches)} == {device}


@pytest.mark.devices("cuda", "npu", "mlu")
def test_batches_go_to_the_card_that_is_current(vendor, load):
    runtime = getattr(torch, vendor)
    last = runtime.device_count() - 1
    with runtime.device(last):
        assert {tensor.device.index for tensor in tensors_of(load(device="auto"))} == {last}
    assert runtime.current_device() == 0


@pytest.mark.devices("npu-sim", "mlu-sim")
def test_a_plugin_that_imitates_cuda_is_seen_through(vendor, mock_cuda, load):
    __import__({"npu": "torch_npu.contrib.transfer_to_npu", "mlu": "torch_mlu.utils.gpu_migration"}[vendor])
    assert devloader.detect().vendor == vendor
    assert {tensor.is_pinned() for tensor in tensors_of(load(pin_memory=True, pin_memory_device="cuda"))} == {mock_cuda}
