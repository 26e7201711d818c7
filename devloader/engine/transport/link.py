"""The main process's end of one worker. To torch's iterator it is that worker's index queue."""

from __future__ import annotations

import array
import collections
import os
import pickle
import socket
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

from devloader.engine.batches.indices import COMPACT_FROM, Rows, as_rows
from devloader.engine.memory.block import Block
from devloader.engine.memory.limits import explain_limit
from devloader.engine.memory.system import Descriptor, closed_on_fork, memory_file
from devloader.engine.transport import channel, protocol


class Link:
    process: BaseProcess

    def __init__(self, number: int, lend: Callable[[], Block | None]) -> None:
        self.number = number
        self.tasks: dict[int, tuple[Any, Block | None]] = {}  # unanswered: the sampler's index, and the loan
        # The main process never waits to send.
        self.outbox: collections.deque[tuple[bytes, list[Descriptor]]] = collections.deque()
        self.dismissed = False
        self.sent_files = True  # with its last message
        self._lend = lend
        self._forgotten: list[bytes] = []

        self.socket, their_socket = channel.socket_pair()
        closed_on_fork.add(self.socket)
        # Nothing is ever written to this pipe. When our end closes, the kernel kills the worker.
        their_lifeline, self._lifeline = map(Descriptor, os.pipe())
        self._status = memory_file()
        closed_on_fork.update((self._lifeline, self._status))
        os.write(self._status.fd, bytes(protocol.STACKS_FROM))
        self.their_ends = [Descriptor(their_socket.detach()), Descriptor(os.dup(self._status.fd)), their_lifeline]
        # multiprocessing leaks descriptors if it runs out of them half-way through starting a process.
        spares = [Descriptor(os.dup(self._status.fd)) for _ in range(4)]
        del spares

    def put(self, item: Any) -> None:
        block = self._lend() if type(item) is tuple else None
        forgotten, self._forgotten = self._forgotten, []
        files = []
        if block is not None and self not in block.borrowers:
            block.borrowers.add(self)
            files.append(block.file)
        self.outbox.append((_pickle_message(item, block.id if block else None, forgotten), files))
        if type(item) is tuple:
            self.tasks[item[0]] = (item[1], block)
        elif item is None:
            self.dismissed = True
        self.flush()

    def cancel_join_thread(self) -> None:
        """There is no feeder thread."""

    def flush(self) -> None:
        try:
            while self.outbox:
                if not channel.send(self.socket, channel.padded(channel.packet(*self.outbox[0])), channel.NO_WAIT):
                    break
                self.outbox.popleft()
        except ConnectionError:  # reading from the worker will tell what became of it
            self.outbox.clear()
        except OSError as error:
            raise explain_limit(
                error, f"a list of indices of {len(self.outbox[0][0]):,} bytes cannot be sent"
            ) from None

    def forget(self, block_id: bytes) -> None:
        self._forgotten.append(block_id)

    def is_without_loan(self) -> bool:
        """For the task that it will answer next."""
        return next(iter(self.tasks.values()), (None, None))[1] is None

    def end_loans(self) -> list[Block]:
        """Only once the worker can no longer write to them."""
        tasks, self.tasks = self.tasks, {}
        return [block for _, block in tasks.values() if block is not None]

    def close_their_ends(self) -> None:
        while self.their_ends:
            self.their_ends.pop().close()

    def status(self) -> array.array[int]:
        return array.array("q", os.pread(self._status.fd, 8 * protocol.SLOTS, 0))

    def stacks(self) -> str:
        length = os.fstat(self._status.fd).st_size - protocol.STACKS_FROM
        return os.pread(self._status.fd, length, protocol.STACKS_FROM).decode(errors="replace")

    def clear_stacks(self) -> None:
        os.ftruncate(self._status.fd, protocol.STACKS_FROM)
        os.lseek(self._status.fd, 0, os.SEEK_END)  # the worker shares this position

    def hang_up(self) -> None:
        """The worker finishes the batch it is on, skips the rest and leaves."""
        self.dismissed = True
        if self.socket.fileno() >= 0:
            os.pwrite(self._status.fd, b"\1", 8 * protocol.DONE)
            self.socket.shutdown(socket.SHUT_RDWR)  # which also frees a worker that is waiting to send

    def close(self) -> None:
        self.outbox.clear()
        self.close_their_ends()
        for resource in (self.socket, self._status, self._lifeline):
            resource.close()


def _pickle_message(item: Any, loan: bytes | None, forgotten: list[bytes]) -> bytes:
    index = item[1] if type(item) is tuple else None
    if type(index) is list and len(index) >= COMPACT_FROM:
        index = as_rows(index) or index
    if type(index) is Rows:
        return pickle.dumps(((item[0], None), bytes(index), loan, forgotten))
    # A sampler may also give tensors, which must be shared, not pickled with their whole storage.
    first = index[0] if type(index) is list and index else index
    message = (item, None, loan, forgotten)
    return pickle.dumps(message) if first is None or type(first) is int else bytes(ForkingPickler.dumps(message))
