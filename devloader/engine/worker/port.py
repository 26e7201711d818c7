"""A worker's end of its link. To torch's worker loop it is both queues, the done event and the fetcher."""

from __future__ import annotations

import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data.dataloader import _DatasetKind

from devloader.engine.batches.collation import Collator
from devloader.engine.batches.early_stacking import EarlyStacks
from devloader.engine.batches.fetching import IDLE, WHOLE_BATCH, Fetcher
from devloader.engine.batches.indices import Rows
from devloader.engine.batches.packing import Packed, pack
from devloader.engine.memory.limits import explain_no_memory
from devloader.engine.memory.system import Descriptor, Mapping, closed_on_fork
from devloader.engine.transport import channel, protocol
from devloader.engine.worker.stacks import serve_stacks
from devloader.engine.worker.workspace import Workspace


class Port:
    def __init__(self, connection: socket.socket, status: Descriptor) -> None:
        self._connection = connection
        self._status_file = status
        self._status = memoryview(Mapping(status, protocol.STACKS_FROM).at(0))[: 8 * protocol.SLOTS].cast("B").cast("q")
        self._status[protocol.PROGRESS] = IDLE
        self._workspace = Workspace()
        self._hung_up = False
        self._where = ""
        self._fetcher: Fetcher
        closed_on_fork.add(connection)

    def take_over(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The loop's arguments that must change for it to fetch through this port. The process is ours to patch."""
        collate_fn, init_fn = arguments["collate_fn"], arguments["init_fn"]
        self._where = f"in DataLoader worker process {arguments['worker_id']}"
        create_theirs: Callable[..., Any] = _DatasetKind.create_fetcher

        def set_up(worker_id: int) -> None:
            serve_stacks(self._status_file.fd, self._status)
            # torch's handler would report the main process's SIGTERM as a clean exit.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._status[protocol.STAGE] = protocol.SETTING_UP
            if init_fn is not None:
                init_fn(worker_id)
            self._lend_block_as_shared_memory()

        def create_fetcher(kind: Any, dataset: Any, batched: bool, collate: Any, drop_last: bool) -> Any:
            if collate is not self:  # for a loader inside the dataset
                return create_theirs(kind, dataset, batched, collate, drop_last)
            theirs = create_theirs(kind, dataset, batched, collate_fn, drop_last)
            if not hasattr(self, "_collator"):  # after worker_init_fn, which may register functions of its own
                space = self._workspace
                self._collator = Collator(space.allocate, True, space.slot, EarlyStacks(space.allocate_early))
                # So that a collate_fn which calls default_collate also writes to the block.
                torch_collate.default_collate_fn_map.update(self._collator.functions)
            self._fetcher = Fetcher(theirs, self._collator, self._status, self._workspace.collating)
            return self

        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
        return {"collate_fn": self, "init_fn": set_up}

    def _lend_block_as_shared_memory(self) -> None:
        """torch's collation of tensor subclasses, and libraries that imitate it, stack into `_new_shared`."""
        new_shared: Callable[..., Any] = torch.UntypedStorage._new_shared

        def in_block(size: int, *, device: Any = "cpu") -> Any:
            if str(device) == "cpu":
                return self._workspace.allocate((size,), torch.uint8).zero_().untyped_storage()
            return new_shared(size, device=device)

        torch.UntypedStorage._new_shared = staticmethod(in_block)  # type: ignore[method-assign]

    def get(self, timeout: float) -> Any:
        """The next task. It waits without limit, since the socket closes when the main process goes."""
        self._status[protocol.STAGE] = protocol.SERVING
        try:
            (item, rows, loan, forgotten), files = channel.receive(self._connection)
        except ConnectionError:
            item = None
        else:
            self._workspace.begin(loan, files, forgotten)
            if rows is not None:
                item = (item[0], Rows(rows))
        if type(item) is tuple:
            self._status[protocol.TASK] = item[0]
        self._hung_up = item is None
        return item

    def is_set(self) -> bool:
        return self._hung_up or self._status[protocol.DONE] != 0

    def fetch(self, index: Any) -> Packed:
        batch = self._fetcher.fetch(index)
        self._status[protocol.PROGRESS] = WHOLE_BATCH
        self._status[protocol.STAGE] = protocol.SENDING
        return pack(batch, self._workspace)

    def put(self, item: tuple[Any, Any]) -> None:
        task, answer = item
        if isinstance(answer, (Packed, ExceptionWrapper)):
            message = self._reply(task, answer)
        else:
            message = channel.packet(pickle.dumps((protocol.SIGNAL, item)))
        try:
            while not channel.send(self._connection, message):
                time.sleep(0.01)
        except ConnectionError:  # the loop finds the same on its next `get`
            pass
        self._status[protocol.PROGRESS] = IDLE

    def _reply(self, task: int, answer: Packed | ExceptionWrapper) -> channel.Packet:
        workspace = self._workspace
        spoilt = workspace.is_spoilt()
        if isinstance(answer, Packed):
            try:
                return self._batch_packet(task, answer, spoilt)
            except Exception:
                answer = ExceptionWrapper(where=self._where)
        workspace.used = 0
        fields = tuple(Packed(pickle.dumps(_PortableError(answer)), [], [], plain=False))
        return channel.packet(pickle.dumps((protocol.BATCH, task, None, 0, spoilt, fields, None, (0.0, 0.0))))

    def _batch_packet(self, task: int, packed: Packed, spoilt: bool) -> channel.Packet:
        workspace = self._workspace
        if spoilt:
            workspace.move_out()
        shared = None
        if by_torch := [(number, where) for number, where in enumerate(packed.storages) if type(where) is not tuple]:
            shared = bytes(ForkingPickler.dumps(by_torch))
            for number, _ in by_torch:
                packed.storages[number] = None
        block_id, files = workspace.finish()
        seconds = self._fetcher.seconds
        pickled = pickle.dumps((protocol.BATCH, task, block_id, workspace.used, spoilt, tuple(packed), shared, seconds))
        try:
            return channel.packet(pickled, files)
        except OSError as error:
            raise explain_no_memory(error, len(pickled)) from None

    def cancel_join_thread(self) -> None:
        """There is no feeder thread."""

    def close(self) -> None:
        """The socket stays open until the process ends, which is what its closing tells the main process."""

    def note_interrupt(self) -> None:
        if not self.is_set():
            self._status[protocol.STAGE] = protocol.INTERRUPTED

    def drop_fetcher(self) -> None:
        """So that an iterable dataset's `finally` runs before the process ends."""
        vars(self).pop("_fetcher", None)


class _PortableError:
    """Arrives as the wrapper, with the nearest base class in the place of one that the main process cannot get."""

    def __init__(self, wrapper: ExceptionWrapper) -> None:
        self._wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        kinds = []
        for kind in self._wrapper.exc_type.__mro__:
            if issubclass(kind, Exception):
                with suppress(Exception):
                    kinds.append(pickle.dumps(kind))
        return _rebuild_error, (kinds, {**vars(self._wrapper), "exc_type": Exception})


def _rebuild_error(kinds: list[bytes], fields: dict[str, Any]) -> ExceptionWrapper:
    wrapper = ExceptionWrapper.__new__(ExceptionWrapper)
    vars(wrapper).update(fields)
    for kind in kinds:
        with suppress(Exception):
            wrapper.exc_type = pickle.loads(kind)
            break
    return wrapper
