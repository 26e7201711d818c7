"""Whether workers can run on the engine here."""

from __future__ import annotations

import importlib
import multiprocessing
import sys
import warnings
from multiprocessing.context import BaseContext

import torch
from torch.utils.data import _utils, dataloader

from devloader.engine.interrupts import HeldInterrupt
from devloader.engine.memory.system import memory_file
from devloader.engine.transport.channel import socket_pair
from devloader.engine.worker.launch import PORT_PARAMETERS, parameters_of
from devloader.errors import DevloaderWarning

# The private names of torch's that the engine calls or overrides.
_NEEDED = (
    (dataloader._MultiProcessingDataLoaderIter, ("_get_data", "_next_data", "_reset", "_shutdown_workers")),
    (dataloader._DatasetKind, ("create_fetcher",)),
    (_utils.worker, ("_ResumeIteration", "_worker_loop")),
    (torch._C, ("_remove_worker_pids",)),
    (torch.UntypedStorage, ("_new_shared", "_weak_ref", "_expired", "_free_weak_ref")),
)
_NEEDED_PARAMETERS = (*PORT_PARAMETERS, "collate_fn", "init_fn", "worker_id")


def usable_context(given: BaseContext | None) -> BaseContext | None:
    """The context to start workers from, or None if batches must travel by torch's transport."""
    if sys.platform != "linux":
        return None
    context = (given or multiprocessing).get_context()
    # Another class may start anything, such as MONAI's threads that pose as processes.
    if type(context) not in [
        type(multiprocessing.get_context(name)) for name in multiprocessing.get_all_start_methods()
    ]:
        return None
    if obstacle := _obstacle():
        warnings.warn(
            f"devloader is using torch's slower transport, because {obstacle}.", DevloaderWarning, stacklevel=5
        )
        return None
    if _utils.HAS_NUMPY:
        importlib.import_module("numpy.random")  # NumPy 2 puts this off, and each forked worker would repeat it
    return context


def _obstacle() -> str | None:
    missing = [name for owner, names in _NEEDED for name in names if not hasattr(owner, name)]
    missing = missing or [name for name in _NEEDED_PARAMETERS if name not in parameters_of(_utils.worker._worker_loop)]
    if missing:
        return f"torch {torch.__version__} has no {missing[0]} where devloader expects it"
    try:
        with HeldInterrupt():
            for probe in (memory_file(), *socket_pair()):
                probe.close()
    except OSError as error:
        return f"this system gives it no memory file or no Unix socket ({error})"
    return None
