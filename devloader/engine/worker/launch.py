"""Getting torch's worker loop, and all it needs, into a new process."""

from __future__ import annotations

import errno
import functools
import gc
import inspect
import os
import pickle
import select
import signal
import socket
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import reduction
from typing import Any

from devloader.engine.batches import blame
from devloader.engine.interrupts import HeldInterrupt
from devloader.engine.libc import libc
from devloader.engine.memory.limits import explain_limit
from devloader.engine.memory.system import Descriptor, memory_file
from devloader.engine.transport import channel, protocol
from devloader.engine.worker.job_pickler import JobPickler
from devloader.engine.worker.port import Port

# The parameters of torch's worker loop that the port stands in for.
PORT_PARAMETERS = ("index_queue", "data_queue", "done_event")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LONGEST_REASON = 6000  # characters that fit in a packet with no file behind it


@functools.lru_cache(maxsize=4)
def parameters_of(loop: Callable[..., None]) -> tuple[str, ...]:
    return tuple(inspect.signature(loop).parameters)


class Launch:
    """A forked worker inherits this. For any other it is pickled, and arrives as a `_Shipped`."""

    def __init__(
        self,
        loop: Callable[..., None],
        args: Sequence[Any],
        ends: list[Descriptor],
        start_method: str,
        interrupt: HeldInterrupt,
    ) -> None:
        self.ends = ends  # the socket, the status file and the lifeline; the link closes them once the worker has them
        self._start_method = start_method
        self._interrupt = interrupt
        arguments = {**dict(zip(parameters_of(loop), args)), **dict.fromkeys(PORT_PARAMETERS)}
        self._job = [(loop, arguments)]

    def take_job(self) -> tuple[Callable[..., None], dict[str, Any]]:
        self._interrupt.release()  # a forked worker starts with it held
        return self._job.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        # In a file of its own, not in multiprocessing's pipe: workers then start side by side, one that dies early
        # cannot leave this process waiting to write, and one that cannot unpickle it can say why.
        self.ends.append(memory_file())
        with open(self.ends[-1].fd, "wb", closefd=False) as stream:
            try:
                JobPickler(stream).dump(self._job[0])
            except OSError:
                raise
            except Exception as error:
                blame.extend_message(error, self._explain_unpicklable())
                raise
            stream.seek(0)
        return _Shipped, ([reduction.DupFd(end.fd) for end in self.ends], self._start_method)

    def _explain_unpicklable(self) -> str:
        arguments = self._job[0][1]
        dataset = arguments["dataset"] if "dataset" in arguments else arguments["dataset_holder"][0]
        given = {"dataset": dataset, "collate_fn": arguments["collate_fn"], "worker_init_fn": arguments["init_fn"]}
        for name, value in given.items():
            if found := blame.find_unpicklable(value, name, JobPickler.dumps):
                path, culprit = found
                break
        else:
            path, culprit = "dataset", dataset
        return (
            f"{path} ({getattr(culprit, '__qualname__', None) or blame.a_type(culprit)}) cannot be pickled, "
            f"which the {self._start_method!r} start method needs. Define classes and functions at the top level of a "
            "module, open files and connections in the worker, or pass multiprocessing_context='fork'."
        )


class _Shipped:
    def __init__(self, handles: list[Any], start_method: str) -> None:
        *self.ends, self._file = [Descriptor(handle.detach()) for handle in handles]
        self._start_method = start_method

    def take_job(self) -> tuple[Callable[..., None], dict[str, Any]]:
        try:
            with open(self._file.fd, "rb", closefd=False) as stream:
                job: tuple[Callable[..., None], dict[str, Any]] = pickle.load(stream)
        except Exception as error:
            raise _NotStarted(
                f"it could not unpickle the dataset, collate_fn or worker_init_fn: {error!r}. With the "
                f"{self._start_method!r} start method a worker imports each class and function by name, so one from a "
                'notebook, or from under `if __name__ == "__main__":`, cannot be found. Move it into a module, or pass '
                f"multiprocessing_context='fork'.\n{traceback.format_exc()}"
            ) from None
        finally:
            self._file.close()
        return job


class _NotStarted(Exception):
    pass


def run_worker(launch: Launch | _Shipped) -> None:
    socket_end, status, lifeline = launch.ends
    connection = socket.socket(fileno=os.dup(socket_end.fd))
    connection.setblocking(True)
    socket_end.close()
    if not _die_with_main_process(lifeline):
        return
    gc.freeze()  # collecting would write to, and so copy, every page of objects inherited from the main process
    _keep_heap()
    _yield_to_main_process()
    port = Port(connection, status)
    try:
        loop, arguments = launch.take_job()
        arguments.update(dict.fromkeys(PORT_PARAMETERS, port), **port.take_over(arguments))
        loop(*arguments.values())
        port.note_interrupt()  # torch's loop swallows KeyboardInterrupt
    except KeyboardInterrupt:
        port.note_interrupt()
    except Exception as error:
        reason = str(error) if isinstance(error, _NotStarted) else _explain_failure(error)
        with suppress(ConnectionError):
            channel.send(connection, channel.packet(pickle.dumps((protocol.FAILED, reason[:_LONGEST_REASON]))))
    finally:
        port.drop_fetcher()


def _keep_heap() -> None:
    """Stop malloc from returning a batch's samples to the kernel, only to fault them in again for the next."""
    if hasattr(libc(), "mallopt") and not any(name.startswith("MALLOC_") for name in os.environ):
        libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _yield_to_main_process() -> None:
    """The same share of the processor, but a task that wakes this worker no longer takes the core from its sender."""
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _explain_failure(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return str(explain_limit(error, "it cannot take a task"))
    return f"it failed outside the dataset's code.\n{traceback.format_exc()}"


def _die_with_main_process(lifeline: Descriptor) -> bool:
    """Have the kernel send SIGKILL when the pipe's other end closes. False if it already has.

    That works in the middle of native code and under a fork server. PR_SET_PDEATHSIG follows a thread, not a process.
    """
    import fcntl

    os.set_inheritable(lifeline.fd, False)
    with suppress(OSError):  # some sandboxes refuse; torch's loop then notices between batches
        fcntl.fcntl(lifeline.fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline.fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline.fd, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline.fd)
    return not poller.poll(0)
