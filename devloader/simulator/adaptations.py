"""The parts of torch that no mode sees, or that would go wrong on believing in a card."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._device import DeviceContext

from devloader.simulator import autograd, mode, rules, streams, transfers
from devloader.simulator.device import TorchDevice, parse, refusing, unsupported
from devloader.simulator.host import Host
from devloader.simulator.patches import Patches, impostor

__tracebackhide__ = True

_TorchGenerator = torch._C.Generator


def install(host: Host, patches: Patches) -> None:
    _intercept_the_unseen(host, patches)
    _keep_to_cpu_algorithms(patches)
    engine = torch.autograd.Variable._execution_engine
    patches.set(torch.autograd.Variable, "_execution_engine", autograd.Engine(engine, mode.turned_on))

    # torch.set_default_device wants the bottom of the stack of modes, but what it adds to a call must reach ours.
    def above_ours(original: Callable[..., Any], *args: Any) -> Any:
        with mode.set_aside():
            return original(*args)

    patches.wrap(DeviceContext, "__enter__", above_ours)
    patches.wrap(DeviceContext, "__exit__", above_ours)

    for name in ("_scatter", "_scatter_out", "_gather", "_gather_out", "_broadcast", "_broadcast_coalesced"):
        patches.set(torch._C, name, refusing("DataParallel", "Use DistributedDataParallel, or one card"))


def _intercept_the_unseen(host: Host, patches: Patches) -> None:
    def record_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
        if host.memory.card_of(tensor) is None:
            raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")

    patches.set(torch.Tensor, "record_stream", record_stream)
    patches.set(torch, "Generator", impostor(_TorchGenerator, _generator))
    if torch.__version__ >= "2.4":
        patches.set(torch, "Stream", impostor(torch.Stream, _generic(torch.Stream, streams.Stream), streams.Stream))
        patches.set(torch, "Event", impostor(torch.Event, _generic(torch.Event, _event), streams.Event))
    for scripted in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patches.set(scripted, "__call__", mode.intercepted(scripted.__call__, rules.scripted))
    patches.set(torch.nested, "nested_tensor", mode.intercepted(torch.nested.nested_tensor, transfers.with_device))
    if not _mode_sees_devices():
        patches.set(torch, "device", impostor(TorchDevice, mode.intercepted(TorchDevice, transfers.device)))
        patches.set(torch, "asarray", mode.intercepted(torch.asarray, transfers.from_data))


@functools.cache
def _mode_sees_devices() -> bool:
    """Whether this torch shows modes the calls of `torch.device`. 2.0 does not."""

    class Swallow(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args: Any, **kwargs: Any) -> None:
            return None

    with Swallow():
        return not isinstance(TorchDevice("cpu"), TorchDevice)


class _Generator(_TorchGenerator):
    """A CPU generator that says it is on a card."""

    device: Any = None


def _generator(device: Any = "cpu") -> Any:
    if Host.current is None or Host.current.card(device) is None:
        return _TorchGenerator(device)
    generator = _Generator()
    generator.device = torch.device(device)
    return generator


def _event(device: object = None, **options: bool) -> streams.Event:
    return streams.Event(**options)


def _generic(real: Callable[..., Any], simulated: Callable[..., Any]) -> Callable[..., Any]:
    """The constructor of `torch.Stream` or `torch.Event`, which are on the accelerator unless told otherwise."""

    def make(*args: Any, **kwargs: Any) -> Any:
        on_cpu = parse(args[0] if args else kwargs.get("device"))[0] == "cpu"
        return (real if on_cpu or Host.current is None else simulated)(*args, **kwargs)

    return make


def _keep_to_cpu_algorithms(patches: Patches) -> None:
    # On a card the optimizers default to their foreach forms, some of which round differently.
    optimizer = importlib.import_module("torch.optim.optimizer")
    if hasattr(optimizer, "_get_foreach_kernels_supported_devices"):
        patches.set(optimizer, "_get_foreach_kernels_supported_devices", list)
    else:
        patches.set(optimizer, "_foreach_supported_types", [])

    # Checkpointing compares devices that it noted inside an operation, where all is CPU, with ones from outside.
    checks = getattr(torch.utils.checkpoint, "_allowed_determinism_checks_to_fns", {})
    if "default" in checks:
        patches.set_item(checks, "default", lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype})


def run_compiled_code_eagerly(patches: Patches) -> None:
    """A compiler would trace the simulator itself, and build kernels for a card that is not there."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if hasattr(frames, "DynamoStance"):  # 2.6 and later
        patches.set(frames, "_stance", frames.DynamoStance("force_eager"))  # type: ignore[union-attr]
    else:
        patches.wrap(torch, "compile", lambda original, *args, **kwargs: original(*args, **{**kwargs, "disable": True}))
