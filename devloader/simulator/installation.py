"""Putting a simulated host in place, for this thread and for the threads and processes that it starts."""

from __future__ import annotations

import importlib.util
import multiprocessing.spawn
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from devloader.simulator import adaptations, autocast, mode, plugins, saving
from devloader.simulator.host import Host
from devloader.simulator.patches import Patches

_DYNAMO = "torch._dynamo"


class Installation:
    """One simulation. It is made lifted."""

    def __init__(self, vendor: str, start_in_child: Callable[[str], None]) -> None:
        self.host = Host(vendor)
        self.lasting = False
        self._patches = Patches()
        self._imports = _Imports(self.host, self._patches)
        self._default_device: Any = None
        try:
            for part in (plugins, adaptations, autocast, saving):
                part.install(self.host, self._patches)
            _follow_threads_and_processes(self._patches, _Call(start_in_child, vendor))
            if _DYNAMO in sys.modules:
                adaptations.run_compiled_code_eagerly(self._patches)
        finally:
            self._patches.lift()

    def apply(self) -> None:
        Host.current = self.host
        self._patches.apply()
        sys.meta_path.insert(0, self._imports)
        mode.switch(True)
        _forget_lookups()
        self._swap_default_device()

    def lift(self) -> None:
        self._swap_default_device()
        mode.switch(False)
        if self._imports in sys.meta_path:
            sys.meta_path.remove(self._imports)
        self._patches.lift()
        Host.current = None
        _forget_lookups()

    def _swap_default_device(self) -> None:
        """A default device that was set inside a simulation belongs to it."""
        holder = torch._GLOBAL_DEVICE_CONTEXT
        context = holder if isinstance(holder, DeviceContext) else getattr(holder, "device_context", None)
        current = getattr(context, "device", None)
        if self._default_device is not None:
            torch.set_default_device(self._default_device)
            self._default_device = None
        elif current is not None and self.host.answers_to(current.type) and self._imports in sys.meta_path:
            self._default_device = current
            torch.set_default_device(None)


def _forget_lookups() -> None:
    """torch remembers which module and which classes go with a name."""
    for module, name in [
        ("torch", "get_device_module"),
        ("torch._utils", "_get_device_module"),
        ("torch._weights_only_unpickler", "_get_allowed_globals"),
    ]:
        lookup = vars(sys.modules[module]).get(name) if module in sys.modules else None
        getattr(lookup, "cache_clear", lambda: None)()


class _Call:
    """Unpickling it makes the call."""

    def __init__(self, function: Callable[..., None], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _follow_threads_and_processes(patches: Patches, start: _Call) -> None:
    def run_thread(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        with mode.MODE:
            original(thread)

    patches.wrap(threading.Thread, "_bootstrap_inner", run_thread)
    # The first thing that a spawned or forkserver child unpickles, before it imports the main module. A variable in the
    # environment would stay with a forkserver after the simulation.
    patches.wrap(
        multiprocessing.spawn, "get_preparation_data", lambda original, name: {**original(name), "devloader": start}
    )


class _Imports:
    """A finder and loader for the modules whose import the simulation must know of."""

    def __init__(self, host: Host, patches: Patches) -> None:
        self._host = host
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name in plugins.ALIASING_MODULES.get(self._host.vendor, ()):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name == _DYNAMO and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            self._dynamo_loader, spec.loader = spec.loader, self  # type: ignore[assignment]
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ != _DYNAMO:
            plugins.alias_cuda(self._host, self._patches)
            return
        # Optimizers import dynamo, which fills its tables with whatever torch holds at that moment, for good.
        module.__loader__ = module.__spec__.loader = self._dynamo_loader
        self._patches.lift()
        try:
            with mode.set_aside():
                self._dynamo_loader.exec_module(module)
        finally:
            self._patches.apply()
        adaptations.run_compiled_code_eagerly(self._patches)
