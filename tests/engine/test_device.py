"""`device=`: what moves, and where to."""

import collections
import dataclasses
import multiprocessing
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

import devloader
from devloader import DataLoader
from tests.engine.cards import both_routes, every_card, extremes, numbered, one_card, runtime_of, second_card
from tests.engine.containers import CONTAINERS, Holder, Image, subclassed
from tests.engine.oracle import LARGE, Calls, Made, outcomes, outline, ramp, unchanged, with_and_without_workers


class Slotted:
    __slots__ = ("first",)


class SlottedChild(Slotted):
    __slots__ = ("second",)

    def __init__(self, first, second):
        self.first, self.second = first, second


class Movable(Holder):
    def to(self, device):
        return Movable(moves=self.moves.to(device), stays=self.stays)


class MovableInPlace(Holder):
    def to(self, device, non_blocking=False):
        self.moves = self.moves.to(device, non_blocking=non_blocking)
        return self


@dataclasses.dataclass
class MovableRecord:
    moves: torch.Tensor
    stays: torch.Tensor

    def to(self, device):
        return MovableRecord(self.moves.to(device), self.stays)


def in_object_array(tensor):
    array = np.empty(1, object)
    array[0] = tensor
    return array


# Each makes a batch of `t`, and calls `move` on what is to end up on the device.
CONTENTS = {
    **{name: lambda t, move, make=make: make(move(t), [move(t[:5] + 1), "text"]) for name, make in CONTAINERS.items()},
    "namespace": lambda t, move: types.SimpleNamespace(values=move(t)),
    "inherited slots": lambda t, move: SlottedChild(move(t), move(t + 1)),
    "set": lambda t, move: {move(t)},
    "chain of dicts": lambda t, move: collections.ChainMap({"values": move(t)}),
    "named result": lambda t, move: torch.return_types.max((move(t), move(t.long()))),
    "own to()": lambda t, move: [Movable(moves=move(t), stays=t + 1)],
    "own to() in place": lambda t, move: MovableInPlace(moves=move(t), stays=t + 1),
    "dataclass with own to()": lambda t, move: MovableRecord(move(t), t + 1),
    "packed sequence": lambda t, move: move(pack_sequence([t[:9], t[:3]])),
    "arrays": lambda t, move: (move(t), t.numpy() + 1, np.arange(3), np.float32(1)),
    "object array": lambda t, move: (move(t), in_object_array(Holder(stays=t + 1))),
    "object array of tensors": lambda t, move: (move(t), in_object_array(t + 1)),
    "same tensor twice": lambda t, move: [move(t)] * 2,
    "views": lambda t, move: (move(t[1:]), move(t[::2]), move(t[:, None].expand(-1, 2))),
    "channels_last": lambda t, move: move(t.view(2, 2, 2, -1).contiguous(memory_format=torch.channels_last)),
    "scalar and empty": lambda t, move: (move(t[1].clone()), move(torch.empty(3, 0))),
    "only empty": lambda t, move: move(torch.empty(0)),
    "dtypes": lambda t, move: [move(t[:7].to(dtype)) for dtype in (torch.bool, torch.bfloat16, torch.int64)],
    "subclass": lambda t, move: move(t.as_subclass(Image)),
    "requires_grad": lambda t, move: move(t.requires_grad_()),
    "no tensor": lambda t, move: ("text", None, range(2), int),
}


@both_routes
@with_and_without_workers
def test_tensors_move_in_any_container(device, workers):
    dataset = Calls(lambda make=make: make(ramp(LARGE), unchanged) for make in CONTENTS.values())
    loader = DataLoader(dataset, batch_size=None, collate_fn=unchanged, num_workers=workers, device=device)
    ours = dict(zip(CONTENTS, outcomes(loader)))
    expected = {name: outline(make(ramp(LARGE), lambda value: value.to(device))) for name, make in CONTENTS.items()}
    assert [name for name in CONTENTS if ours[name] != expected[name]] == []


@one_card
def test_samples_of_the_dataset_stay_on_the_host(device):
    samples = [make(ramp(24), unchanged) for make in CONTENTS.values()]
    before = outline(samples)
    outcomes(DataLoader(samples, batch_size=None, collate_fn=unchanged, device=device))
    assert outline(samples) == before


class Columns(Mapping):
    """Makes a new tensor each time that a field is asked for."""

    def __init__(self, fields):
        self.names, self.table = list(fields), torch.stack(list(fields.values()))

    def __getitem__(self, name):
        return self.table[self.names.index(name)]

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@one_card
def test_mapping_that_makes_its_values_on_demand(device):
    dataset = Made(lambda i: Columns({name: torch.full((4,), name) for name in range(30)}))
    for batch in DataLoader(dataset, batch_size=None, collate_fn=unchanged, device=device):
        assert batch[0].device == device
        assert [batch[name][0].item() for name in batch] == list(range(30))


@every_card
@pytest.mark.parametrize("workers", [0, 2])
def test_auto_delivers_torchs_batches_on_the_detected_card(device, workers):
    if devloader.detect().vendor != device.type:
        pytest.skip("another vendor's card is detected first")
    dataset = Made(lambda i: (ramp(LARGE // 24, i), np.full(3, i), i), 120)
    loader = DataLoader(dataset, batch_size=24, num_workers=workers, pin_memory=True, device="auto")
    expected = [outline([tensor.to(device) for tensor in batch]) for batch in data.DataLoader(dataset, batch_size=24)]
    assert [outline(batch) for batch in list(loader)] == expected
    assert loader.stats().device == str(device)


@one_card
def test_torchs_transport_delivers_to_the_device_too(device, monkeypatch):
    monkeypatch.setenv("DEVLOADER_ENGINE", "torch")
    batches = DataLoader(numbered(2), num_workers=1, device=device)
    assert [(batch["image"].device, *extremes(batch["image"])) for batch in batches] == [(device, 0, 0), (device, 1, 1)]


@one_card
@pytest.mark.parametrize("options", [{}, {"device": "auto"}], ids=["left", "moved"])
def test_dataset_that_is_on_the_card_already(device, options):
    table = data.TensorDataset(ramp(6 * LARGE).view(6, -1).to(device), torch.arange(6).to(device))
    for dataset in (table, Made(table.__getitem__)):
        assert outcomes(DataLoader(dataset, batch_size=4, **options)) == outcomes(
            data.DataLoader(dataset, batch_size=4)
        )


@both_routes
@with_and_without_workers
def test_no_index_means_the_card_that_is_current_at_iter(device, workers):
    runtime, other = runtime_of(device), second_card(device)
    loader = DataLoader(numbered(3), num_workers=workers, persistent_workers=bool(workers), device=device.type)
    with runtime.device(other):
        iterator = iter(loader)
    assert {batch["image"].device for batch in iterator} == {other}
    assert {batch["image"].device for batch in loader} == {device}


@both_routes
def test_index_is_followed_and_the_current_card_left_alone(device):
    runtime, other = runtime_of(device), second_card(device)
    for name in (other, str(other), 1):
        for batch in DataLoader(numbered(2), device=name):
            assert (batch["label"].device, runtime.current_device()) == (other, 0)


@pytest.mark.devices("npu", "mlu")
def test_cuda_means_the_vendors_card_while_mock_cuda_is_on(device, monkeypatch):
    loader = DataLoader(range(1), device="cuda")
    assert next(iter(loader)).device == device
    monkeypatch.setenv("DEVLOADER_MOCK_CUDA", "off")
    with pytest.raises(RuntimeError, match="cuda"):
        iter(loader)


@with_and_without_workers
@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_on_a_plain_cpu_batches_stay_as_they_are(monkeypatch, name, workers):
    monkeypatch.setenv("DEVLOADER_VENDOR", "cpu")
    dataset = Made(lambda i: subclassed(Image, ramp(LARGE, i)), 2)
    assert outcomes(DataLoader(dataset, None, device=name, num_workers=workers)) == outcomes(
        data.DataLoader(dataset, None)
    )


@one_card
def test_card_that_is_not_there_is_an_error_and_leaves_no_worker(device):
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match="99"):
        next(iter(DataLoader(range(2), num_workers=1, device=f"{device.type}:99")))
    assert set(multiprocessing.active_children()) == before


@one_card
def test_tensor_in_an_array_of_objects_stays_though_an_array_of_text_came_first(device):
    objects = np.empty(1, object)
    objects[0] = ramp(3)
    dataset = Made(lambda i: [np.array(["text"]), objects, ramp(3)], 1)
    (batch,) = DataLoader(dataset, None, collate_fn=unchanged, num_workers=1, device=device)
    assert (batch[1][0].device.type, batch[2].device.type) == ("cpu", device.type)
