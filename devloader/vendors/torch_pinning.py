"""How the installed torch pins. Every difference between its versions is here."""

from __future__ import annotations

from typing import Any

import torch
from packaging.version import Version
from torch.utils.data._utils.pin_memory import pin_memory as _torch_pin

_RELEASE = Version(str(torch.__version__)).release[:2]


class _Marked(dict[str, Any]):
    mark = False


class _Hooked(list[Any]):
    def pin_memory(self) -> None:
        return None


def _copies_containers() -> bool:
    container = _Marked()
    container.mark = True
    return bool(_torch_pin(container).mark)


# Asked of torch's helper, with containers that hold no tensor: nightly and vendors' builds fall between the releases.
KEEPS_TUPLES = isinstance(_torch_pin(()), tuple)  # else plain tuples become lists
HOOK_FIRST = _torch_pin(_Hooked()) is None  # a container's own pin_memory() outranks recursion
COPIES_CONTAINERS = _copies_containers()  # mutable containers are copied and updated, not rebuilt from their type

# Whether torch's own loader asks `torch.accelerator` if it can pin. Earlier ones ask `torch.cuda`.
ASKS_ACCELERATOR = _RELEASE >= (2, 7)


def accelerator_type() -> str | None:
    """The device type that torch was built for or that a plugin registered, whether or not it has a card."""
    try:
        device = torch.accelerator.current_accelerator()
    except (AttributeError, RuntimeError):  # the module came with 2.6, where it raises if there is none
        return None
    return None if device is None else device.type


def pin_arguments(device_type: str) -> tuple[str, ...]:
    """What `Tensor.pin_memory` must be given in order to pin for `device_type`."""
    # Up to 2.4 the default is CUDA. From 2.5 it is the accelerator, and naming a device draws deprecation warnings,
    # so that is left for when a plugin with no card has taken the accelerator's place.
    if _RELEASE < (2, 5) or accelerator_type() not in (None, device_type):
        return (device_type,)
    return ()
