"""Marks and helpers for the simulator's tests."""

import pytest
import torch

# On a real card where there is one, so that hardware checks what the simulator claims.
on_cards = pytest.mark.devices("cuda", "npu", "mlu")
# For what is the same on every vendor. "cuda" is torch's own kind of device, and "npu" has a stand-in.
on_two_vendors = pytest.mark.devices("cuda", "npu")
on_simulators = pytest.mark.devices("cuda-sim", "npu-sim")


def needs_torch(version, reason):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before torch {version}, {reason}")


def runtime_of(device):
    return getattr(torch, device.type)
