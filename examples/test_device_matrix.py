"""A training test on every device: `pytest -v examples/test_device_matrix.py`.

Take out one `.to(device)`, and it fails on each accelerator, real or simulated.
"""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from devloader import DataLoader


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    return nn.Linear(4, 1).to(device)


@pytest.mark.devices
def test_training_lowers_the_loss(model, device):
    inputs = torch.randn(256, 4)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, pin_memory=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x.to(device, non_blocking=True)), y.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
