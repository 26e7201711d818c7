"""One contract for every vendor's card, then what is particular to some."""

from types import SimpleNamespace

import pytest
import torch

import devloader
from devloader.vendors import device_target, pin_decision
from tests.vendors.fakes import RELEASE, STREAM_API


@pytest.fixture(params=["cuda", "npu", "mlu", "musa", "hpu", "xpu", "dipu", "sdaa"])
def vendor(request, host):
    name = request.param
    make = {"cuda": host.cuda, "dipu": host.dipu, "xpu": lambda: host.backend(name), "sdaa": lambda: host.backend(name)}
    driver = make.get(name, lambda: host.plugin(name))()
    device_type = "cuda" if name == "dipu" else name
    return SimpleNamespace(name=name, driver=driver, backend=pin_decision(name).backend, device_type=device_type)


def test_the_card_is_the_one_current_when_it_is_made(vendor):
    vendor.driver.current = 1
    card = vendor.backend.card()
    assert (card.vendor, str(card.device), card.can_pin) == (vendor.name, f"{vendor.device_type}:1", True)
    assert all(hasattr(card.runtime, name) for name in STREAM_API)
    with card.current():
        assert vendor.driver.current == 1
    assert vendor.driver.contexts <= {1}


def test_the_callers_card_comes_back_even_after_an_error(vendor):
    card = vendor.backend.card(1)
    inside = []

    def fail():
        with card.current():
            inside.append(vendor.driver.current)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (inside, vendor.driver.current) == ([1], 0)
    # DIPU has no way back but set_device.
    assert vendor.driver.contexts == ({0, 1} if vendor.name == "dipu" else {1})


def test_the_device_is_named_for_pinning_only_where_that_is_needed(vendor, host):
    host.record_pinning()
    vendor.backend.card().pin(torch.ones(1))
    assert host.pins == [(vendor.device_type,) if RELEASE < (2, 5) or vendor.name == "hpu" else ()]


def test_pinned_bytes_come_from_torch_whatever_the_default_device(vendor, host, monkeypatch):
    host.record_pinning()
    empty = torch.empty

    def fake_empty(*args, pin_memory=False, device="meta", **options):
        tensor = empty(*args, device=device, **options)
        return tensor.pin_memory() if pin_memory else tensor

    monkeypatch.setattr(torch, "empty", fake_empty)
    block = vendor.backend.card().empty_pinned(24)
    assert (block.shape, block.dtype, block.device.type, len(host.pins)) == ((24,), torch.uint8, "cpu", 1)


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="torch.accelerator came with 2.6")
def test_cuda_is_named_when_a_plugin_without_cards_took_the_accelerators_place(host):
    host.cuda()
    host.plugin("npu", cards=0)
    host.record_pinning()
    pin_decision("").backend.card().pin(torch.ones(1))
    assert host.pins == [("cuda",)]


@pytest.mark.skipif(RELEASE >= (2, 5), reason="DIPU runs on torch 2.0 to 2.2")
def test_a_dipu_that_is_not_mocking_is_never_given_cuda(host, monkeypatch):
    host.dipu(mockcuda=False)
    host.record_pinning()
    monkeypatch.setenv("DEVLOADER_MOCK_CUDA", "on")
    pin_decision("cuda").backend.card().pin(torch.ones(1))
    assert host.pins == [("xpu",)]


@pytest.mark.parametrize("name", ["mps", "xla"])
def test_a_card_without_streams_or_pinned_memory(host, monkeypatch, name):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    host.module("torch_xla")
    card = device_target(name).backend.card()
    with card.current():
        assert (str(card.device), card.runtime, card.can_pin, card.register(4096, 1)) == (
            f"{name}:0",
            None,
            False,
            False,
        )


class Cudart:
    def __init__(self, driver, result):
        self.driver, self.result = driver, result
        self.registered = {}
        self.last_error = 0

    def cudaHostRegister(self, address, nbytes, flags):
        self.last_error = self.result
        if not self.result:
            self.registered[address] = (nbytes, self.driver.current)
        return self.result

    def cudaHostUnregister(self, address):
        del self.registered[address]
        return 0

    def launch(self, *args, **options):
        error, self.last_error = self.last_error, 0
        if error:
            raise RuntimeError("CUDA error: invalid argument")


def test_cuda_registers_memory_on_its_own_card(host, monkeypatch):
    cudart = Cudart(host.cuda(), result=0)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cudart)
    card = pin_decision("").backend.card(1)
    assert card.register(4096, 100)
    assert cudart.registered == {4096: (100, 1)}
    card.unregister(4096)
    assert cudart.registered == {}


def test_a_failed_registration_does_not_fail_the_users_next_kernel(host, monkeypatch):
    cudart = Cudart(host.cuda(), result=1)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cudart)
    monkeypatch.setattr(torch, "ones", cudart.launch)
    assert not pin_decision("").backend.card().register(4096, 100)
    assert cudart.last_error == 0


@pytest.mark.parametrize("name", ["cuda", "npu", "mlu"])
def test_the_same_code_runs_on_the_simulator_and_keeps_nothing_of_it(name):
    before = devloader.detect()
    with devloader.simulate(name):
        assert devloader.detect().vendor == name
        card = pin_decision("cuda").confirmed().backend.card(1)
        with card.current():
            assert card.empty_pinned(8).is_pinned()
            assert card.pin(torch.ones(2)).is_pinned()
        assert str(torch.ones(2).to(card.device).device) == f"{name}:1"
        assert device_target(card.device).index == 1
    assert devloader.detect() == before
