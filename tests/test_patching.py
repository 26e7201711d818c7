"""`patch()` and `unpatch()`."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader, dataloader

import devloader
from tests.engine.oracle import LARGE, Made, outcomes, ramp
from tests.support import output_of


@pytest.fixture(autouse=True)
def _unpatch():
    yield
    devloader.unpatch()


def on_our_engine(loader):
    """torch's workers deliver every tensor in shared memory, and ours a small one in ordinary memory."""
    [shared] = {batch.is_shared() for batch in loader}
    return not shared


class Subclass(DataLoader):
    def _get_iterator(self):
        self.iterations = getattr(self, "iterations", 0) + 1
        return super()._get_iterator()


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
def test_reaches_loaders_that_exist_already_and_lets_go_of_them(kind):
    loader = kind(range(2), num_workers=1)
    devloader.patch()
    assert on_our_engine(loader)
    devloader.unpatch()
    assert not on_our_engine(loader)
    assert getattr(loader, "iterations", 2) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_the_same(workers):
    def run():
        torch.manual_seed(0)
        dataset = Made(lambda i: {"image": ramp(LARGE, i), "noise": torch.rand(2)})
        return outcomes(DataLoader(dataset, batch_size=2, shuffle=True, num_workers=workers))

    expected = run()
    devloader.patch()
    assert run() == expected


def test_is_repeatable_and_leaves_nothing_behind():
    before = dict(vars(DataLoader))
    devloader.unpatch()
    for _ in range(2):
        devloader.patch()
        devloader.patch()
        assert [name for name, value in vars(DataLoader).items() if before.get(name) is not value] == ["_get_iterator"]
        devloader.unpatch()
        assert vars(DataLoader) == before


def test_rebinds_no_name_and_adds_nothing_to_a_loader():
    loader = DataLoader(range(2))
    attributes = dict(vars(loader))
    devloader.patch()
    list(loader)
    assert torch.utils.data.DataLoader is dataloader.DataLoader is DataLoader
    assert vars(loader) == attributes
    assert b"devloader" not in pickle.dumps(loader)


def test_iterators_carry_on_across_patch_and_unpatch():
    theirs = iter(DataLoader(range(3), num_workers=1))
    devloader.patch()
    persistent = DataLoader(range(3), num_workers=1, persistent_workers=True)
    ours = iter(persistent)
    assert list(theirs) == [0, 1, 2]
    devloader.unpatch()
    assert list(ours) == list(persistent) == [0, 1, 2]


def test_engine_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("DEVLOADER_ENGINE", "torch")
    devloader.patch()
    assert not on_our_engine(DataLoader(range(2), num_workers=1))


def test_subclass_with_an_iterator_of_its_own_keeps_it():
    class Stateful(DataLoader):
        def _get_iterator(self):
            return dataloader._SingleProcessDataLoaderIter(self)

    devloader.patch()
    assert type(iter(Stateful(range(2)))) is dataloader._SingleProcessDataLoaderIter


def test_loader_whose_constructor_never_ran():
    loader = DataLoader.__new__(DataLoader)
    vars(loader).update(vars(DataLoader(range(2), num_workers=1)))
    devloader.patch()
    assert on_our_engine(loader)


@pytest.mark.devices("npu", "mlu")
@pytest.mark.parametrize("workers", [0, 1])
def test_pins_for_the_vendor_and_moves_nothing(device, workers):
    loader = Subclass(range(2), num_workers=workers, pin_memory=True, pin_memory_device="cuda")
    loader.device = device
    devloader.patch()
    assert [(batch.is_pinned(), batch.device.type) for batch in loader] == [(True, "cpu")] * 2
    assert (loader.pin_memory, loader.pin_memory_device) == (True, "cuda")


@pytest.mark.devices("npu")
def test_our_own_loader_is_unaffected(device):
    for change in (devloader.patch, devloader.unpatch):
        change()
        assert next(iter(devloader.DataLoader(range(2), device=device))).device == device


def test_before_torch_is_imported():
    code = """
        import devloader

        devloader.patch()
        from torch.utils.data import DataLoader

        print(next(iter(DataLoader(range(2), num_workers=1))).is_shared())
    """
    assert output_of(code) == "False\n"
