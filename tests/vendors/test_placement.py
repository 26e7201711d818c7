"""Where `device=` goes."""

import pytest
import torch

from devloader.vendors import device_target
from tests.vendors.fakes import TORCH_DEVICE


def place(device):
    target = device_target(device)
    return target and (target.backend.name, target.index)


@pytest.mark.parametrize("device", [None, "auto", "cpu", "cpu:0", TORCH_DEVICE("cpu")])
def test_the_cpu_on_a_plain_host(host, device):
    assert place(device) is None


@pytest.mark.parametrize("device", ["cuda", "cuda:0", TORCH_DEVICE("cuda"), "npu", "dipu", "gpu", 0])
def test_nobody_trains_on_the_cpu_by_accident(host, device):
    with pytest.raises(RuntimeError, match=r"is not available: .*device='auto'"):
        device_target(device)


@pytest.mark.parametrize(
    ("device", "index"),
    [
        ("auto", None),
        ("npu", None),
        (" NPU:1 ", 1),
        ("cuda", None),
        ("cuda:0", 0),
        (TORCH_DEVICE("cuda", 1), 1),
        (1, 1),
    ],
)
def test_the_vendors_device_has_many_names(host, device, index):
    host.plugin("npu")
    assert place(device) == ("npu", index)


def test_with_mock_cuda_off_cuda_is_real_cuda(host, monkeypatch):
    host.imitate_cuda(host.plugin("npu"))
    monkeypatch.setenv("DEVLOADER_MOCK_CUDA", "off")
    assert place("auto") == ("npu", None)
    with pytest.raises(RuntimeError, match="imitated by torch_npu"):
        device_target("cuda")
    host.cuda()
    assert place("cuda:1") == ("cuda", 1)


@pytest.mark.parametrize("device", ["auto", "cuda:7", "npu", "mlu", 3])
def test_a_forced_cpu_takes_every_device(host, monkeypatch, device):
    host.plugin("npu")
    monkeypatch.setenv("DEVLOADER_VENDOR", "cpu")
    assert place(device) is None


@pytest.mark.parametrize("device", ["auto", "cuda", "mlu"])
def test_a_forced_vendor_that_is_missing_raises(host, monkeypatch, device):
    host.cuda()
    monkeypatch.setenv("DEVLOADER_VENDOR", "mlu")
    assert place("cpu") is None
    with pytest.raises(RuntimeError, match="torch_mlu is not installed"):
        device_target(device)


def test_a_card_past_the_last_is_refused(host):
    host.plugin("mlu", cards=2)
    with pytest.raises(RuntimeError, match=r"'mlu:2'.*below 2"):
        device_target("mlu:2")


def test_meta_is_always_there(host):
    card = device_target("meta").backend.card()
    with card.current():
        assert torch.ones(1).to(card.device).is_meta


@pytest.mark.parametrize("device", ["", "cuda:", "cuda:x", "cuda:-1", "cuda:0,1", "cuda 0", -1, True])
def test_a_malformed_device_is_refused(host, device):
    with pytest.raises(ValueError, match="is not valid"):
        device_target(device)


@pytest.mark.parametrize("device", [1.0, ["cuda"], torch.float32])
def test_a_value_that_is_no_device_is_refused(host, device):
    with pytest.raises(TypeError, match="is not valid"):
        device_target(device)
