"""The vendors, in the order in which detection tries them."""

from __future__ import annotations

from devloader.vendors.backend import Backend
from devloader.vendors.cuda import Cuda
from devloader.vendors.dipu import Dipu
from devloader.vendors.hpu import Hpu
from devloader.vendors.mlu import Mlu
from devloader.vendors.mps import Mps
from devloader.vendors.musa import Musa
from devloader.vendors.npu import Npu
from devloader.vendors.other import Meta, Other
from devloader.vendors.xla import Xla
from devloader.vendors.xpu import Xpu

CUDA = Cuda()
# DIPU drives other vendors' cards, and any plugin may imitate CUDA, so each comes before what it could be taken for.
BACKENDS: tuple[Backend, ...] = (Dipu(), Npu(), Mlu(), Musa(), Hpu(), Xla(), CUDA, Xpu(), Mps())


def backends() -> tuple[Backend, ...]:
    """The registered vendors, then whatever else `torch.accelerator` reports."""
    from devloader.vendors.torch_pinning import accelerator_type

    reported = accelerator_type()
    if reported is None or any(backend.answers_to(reported) for backend in BACKENDS):
        return BACKENDS
    return (*BACKENDS, Other(reported))


def backend_for(device_type: str) -> Backend:
    return next((backend for backend in (*BACKENDS, Meta()) if backend.answers_to(device_type)), Other(device_type))


def behind_cuda() -> Backend:
    """The vendor whose functions are in `torch.cuda`."""
    imitator = CUDA.imitator()
    return next((backend for backend in BACKENDS if imitator and backend.plugin.startswith(imitator)), CUDA)
