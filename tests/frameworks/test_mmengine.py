import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, InstanceData

from tests.frameworks.support import LOADING, NoisyImages, classify, small_cnn
from tests.support import output_of


class Samples(NoisyImages):
    """As OpenMMLab's pipelines pack them: small tensors in the attributes of nested objects."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        instances = InstanceData(boxes=torch.rand(1 + index % 3, 4))
        sample = BaseDataElement(metainfo={"path": f"{index}.jpg"}, label=torch.tensor(label), instances=instances)
        return {"inputs": image, "data_samples": sample}


class Classifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.model, self.losses = small_cnn(), []

    def forward(self, inputs, data_samples, mode):
        labels = torch.stack([sample.label for sample in data_samples])
        weight = torch.cat([sample.instances.boxes for sample in data_samples]).mean()
        assert all(int(sample.path[:-4]) % 4 == sample.label for sample in data_samples)
        loss = weight * classify(self.model, (torch.stack(inputs), labels))
        self.losses.append(loss.item())
        return {"loss": loss}


def trained(loader):
    model = Classifier()
    Runner(
        model,
        work_dir="work",
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": 2},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01}},
        default_hooks={"checkpoint": None},
        randomness={"seed": 0},
        log_level="ERROR",
    ).train()
    return model.losses


@pytest.mark.parametrize("workers", [0, 2])
def test_runner_with_pinning_on_and_mock_cuda_off(patched, monkeypatch, workers):
    monkeypatch.setenv("DIPU_MOCK_CUDA", "False")

    def train(_):
        return trained(
            {
                "dataset": Samples(),
                "sampler": {"type": "DefaultSampler", "shuffle": True},
                "batch_size": 8,
                "num_workers": workers,
                "persistent_workers": workers > 0,
                "pin_memory": True,
                "pin_memory_device": "cuda",
            }
        )

    patched.assert_same_losses(train, steps=8)


def test_runner_with_a_loader_of_the_users(both_ways, monkeypatch):
    monkeypatch.setenv("DIPU_MOCK_CUDA", "False")

    def train(cls):
        return trained(cls(Samples(), shuffle=True, collate_fn=pseudo_collate, pin_memory=True, **LOADING))

    both_ways.assert_same_losses(train, steps=8)


def test_runner_finds_a_simulated_npu(tmp_path):
    code = f"""
        import os, devloader
        from tests.frameworks import test_mmengine as here
        from mmengine.device import get_device

        os.chdir({str(tmp_path)!r})
        loader = devloader.DataLoader(here.Samples(), 8, collate_fn=here.pseudo_collate, pin_memory=True)
        print(get_device(), len(here.trained(loader)) == 2 * len(loader))
    """
    assert output_of(code, env={"DEVLOADER_SIMULATE": "npu"}).split()[-2:] == ["npu", "True"]
