"""Detection against a backend that torch itself has registered. That cannot be undone, so it takes a process."""

import pytest
import torch

from tests.support import output_of


@pytest.mark.skipif(torch.__version__ < "2.10", reason="backends written in Python came with torch 2.10")
def test_privateuse1_under_a_vendors_name():
    code = """
        import torch, torch.utils.backend_registration as registration, devloader
        from devloader.vendors import device_target, pin_decision

        registration._setup_privateuseone_for_python_backend("npu")
        found = devloader.detect()
        assert type(found.device) is torch.device and found.device == torch.accelerator.current_accelerator()
        print(found.vendor, pin_decision("cuda").backend.name, device_target("cuda").backend.name)

        with devloader.simulate("mlu"):
            print(devloader.detect().vendor)
        print(devloader.detect().vendor)
    """
    assert output_of(code, env={"CUDA_VISIBLE_DEVICES": ""}).split() == ["npu", "npu", "npu", "mlu", "npu"]
