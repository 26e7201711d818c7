"""Data-parallel training: each rank loads its own shard onto its own card, or with no accelerator the CPU.

Run it with `torchrun --nproc_per_node 2 examples/ddp.py`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset

import devloader

# The name of each device type's collective library in torch.distributed.
BACKENDS = {"cuda": "nccl", "npu": "hccl", "mlu": "cncl", "xpu": "xccl"}


def make_dataset():
    """The same on every rank: the sampler does the sharding."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(8192, 32, generator=generator)
    return TensorDataset(features, (features @ torch.randn(32, 10, generator=generator)).argmax(1))


def main():
    device = devloader.detect().device
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default=BACKENDS.get(device.type, "gloo"))
    backend = parser.parse_args().backend

    if device.type != "cpu":
        # Before anything touches a device: device="auto" means the card that is current.
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        getattr(torch, device.type).set_device(device)
    dist.init_process_group(backend)

    dataset = make_dataset()
    sampler = DistributedSampler(dataset)
    loader = devloader.DataLoader(dataset, batch_size=256, sampler=sampler, num_workers=2, device="auto")
    model = DistributedDataParallel(nn.Linear(32, 10).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for features, labels in loader:  # already on this rank's card
            loss = nn.functional.cross_entropy(model(features), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        # One write, so that the ranks' lines don't mix.
        print(
            f"rank {dist.get_rank()} on {features.device}: epoch {epoch}, loss {loss.item():.3f}\n", end="", flush=True
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
