"""Hardware corrupts silently in these, so they run on the simulator alone."""

import ctypes
import io
import mmap
import os

import pytest
import torch

import devloader
from tests.simulator.kit import needs_torch, on_simulators, runtime_of

OVERWRITTEN = "source of a non-blocking copy was overwritten"
EARLY = "result of a non-blocking copy was used"

WAITS = {
    "device": lambda runtime, result: runtime.synchronize(),
    "stream": lambda runtime, result: runtime.current_stream().synchronize(),
    "event": lambda runtime, result: runtime.current_stream().record_event().synchronize(),
    "polling": lambda runtime, result: poll(runtime),
    "item": lambda runtime, result: result.sum().item(),
    "blocking-copy": lambda runtime, result: result.cpu(),
    "mask": lambda runtime, result: result[result > 0],
    "saving": lambda runtime, result: save(result),
}
WRITES = {
    "method": lambda source: source.zero_(),
    "view": lambda source: source[1:].copy_(torch.zeros(3)),
    "assignment": lambda source: source.__setitem__(0, 0),
    "numpy": lambda source: source.numpy().fill(0),
    "ctypes": lambda source: ctypes.memset(source.data_ptr(), 0, 4),
}


def poll(runtime):
    event = runtime.current_stream().record_event()
    while not event.query():
        pass


def save(tensor):
    torch.save(tensor, io.BytesIO())


def pinned():
    return torch.ones(4, pin_memory=True)


def copy_on_side_stream(source, device):
    side = runtime_of(device).Stream(device)
    with runtime_of(device).stream(side):
        return source.to(device, non_blocking=True), side


@on_simulators
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_source_overwritten_too_soon(device, write):
    source = pinned()
    result = source.to(device, non_blocking=True) * 2  # launching work is not waiting for it
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        (write(source), result.cpu())


@on_simulators
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_source_may_be_overwritten_after_any_wait(device, wait):
    source = pinned()
    result = source.to(device, non_blocking=True)
    wait(runtime_of(device), result)
    source.zero_()
    assert result.tolist() == [1] * 4


@on_simulators
def test_a_source_that_is_pageable_dropped_or_beside_the_write_is_safe(device):
    pageable, halves = torch.ones(4), pinned()
    results = [each.to(device, non_blocking=True) for each in (pageable, pinned(), halves[:2])]
    pageable.zero_()
    halves[2:].zero_()
    assert not any(torch.zeros(4, pin_memory=True).any() for _ in range(8))
    assert torch.cat(results).tolist() == [1] * 10


@on_simulators
def test_waiting_for_another_stream_or_an_earlier_event_is_no_wait(device):
    runtime, source = runtime_of(device), pinned()
    side = runtime.Stream()
    earlier = side.record_event()
    with runtime.stream(side):
        source.to(device, non_blocking=True)
    earlier.synchronize()
    runtime.current_stream().synchronize()
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        source.zero_()


@on_simulators
@pytest.mark.parametrize("use", [torch.sum, torch.Tensor.cpu, torch.Tensor.zero_, torch.Tensor.tolist, repr])
def test_a_result_used_on_a_stream_that_did_not_wait(device, use):
    result, _ = copy_on_side_stream(pinned(), device)
    assert result[1:].view(-1, 1).shape == (3, 1)  # views read nothing
    with pytest.raises(RuntimeError, match=f"{EARLY} on another stream"):
        use(result)


@on_simulators
def test_order_passes_from_stream_to_stream(device):
    runtime = runtime_of(device)
    result, side = copy_on_side_stream(pinned(), device)
    between = runtime.Stream()
    between.wait_stream(side)
    runtime.current_stream().wait_event(between.record_event())
    assert result.sum() == 4


@on_simulators
@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.numpy, torch.Tensor.tolist, lambda t: float(t[0]), save])
@pytest.mark.parametrize(
    "fetch",
    [lambda x: x.to("cpu", non_blocking=True), lambda x: pinned().copy_(x, non_blocking=True)],
    ids=["to", "copy_"],
)
def test_a_result_read_on_the_host_too_soon(device, fetch, read):
    on_card = torch.full((4,), 2.0, device=device)
    with pytest.raises(RuntimeError, match=f"{EARLY} on the host"):
        read(fetch(on_card))
    result = fetch(on_card)
    runtime_of(device).synchronize()
    assert result.tolist() == [2] * 4


@on_simulators
def test_one_stream_may_use_a_buffer_in_both_directions(device):
    buffer = pinned()
    buffer.copy_(buffer.to(device, non_blocking=True) + 1, non_blocking=True)
    assert buffer.to(device, non_blocking=True).tolist() == [2] * 4


@on_simulators
def test_a_loop_that_never_waits_does_not_keep_every_source(device):
    first = pinned()
    storage = torch.multiprocessing.reductions.StorageWeakRef(first.untyped_storage())
    first.to(device, non_blocking=True)
    del first
    for _ in range(300):
        pinned().to(device, non_blocking=True)
    assert storage.expired()


def test_a_race_that_nobody_waited_for_is_raised_as_the_block_ends():
    def race():
        with devloader.simulate("mlu"):
            source = pinned()
            source.to("mlu", non_blocking=True)
            source.numpy().fill(0)

    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        race()


@pytest.mark.devices("cuda-sim")
class TestRegisteredMemory:
    @pytest.fixture
    def block(self, device):
        block = mmap.mmap(-1, mmap.PAGESIZE)
        tensor = torch.frombuffer(block, dtype=torch.uint8)
        assert not tensor.is_pinned()
        assert torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), len(block), 0) == 0
        return block

    def test_it_is_pinned_until_it_is_unregistered(self, block):
        tensor, cudart = torch.frombuffer(block, dtype=torch.uint8), torch.cuda.cudart()
        assert torch.frombuffer(block, dtype=torch.int32, offset=64).is_pinned()
        assert cudart.cudaHostRegister(tensor.data_ptr() + 8, 8, 0) == 712
        assert [cudart.cudaHostUnregister(tensor.data_ptr()) for _ in range(2)] == [0, 713]
        assert not tensor.is_pinned()

    def test_another_process_overwrites_it(self, block, device):
        torch.frombuffer(block, dtype=torch.uint8).to(device, non_blocking=True)
        if (child := os.fork()) == 0:
            block[0] = 1
            os._exit(0)
        os.waitpid(child, 0)
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            torch.frombuffer(block, dtype=torch.uint8).to(device, non_blocking=True)

    def test_unmapping_it_under_a_copy_is_an_error_and_no_crash(self, block, device):
        torch.frombuffer(block, dtype=torch.uint8).to(device, non_blocking=True)
        block.close()
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            torch.cuda.synchronize()


@on_simulators
@needs_torch("2.1", "there is no _foreach_copy_")
def test_copies_made_together_are_watched_too(device):
    source = pinned()
    torch._foreach_copy_([torch.zeros(4, device=device)], [source], non_blocking=True)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        source.zero_()


@on_simulators
def test_a_copy_into_a_column_is_no_race_with_the_column_beside_it(device):
    table = pinned().view(2, 2)
    table[:, 0].copy_(torch.zeros(2, device=device), non_blocking=True)
    assert table[:, 1].tolist() == [1, 1]
