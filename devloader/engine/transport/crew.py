"""The workers of one iterator, as the main process sees them. To torch's iterator it is the multiprocessing context.

A loan ends with the task's reply, with the worker's word that it has resumed, or once the worker is reaped. Not every
task is answered: an iterable dataset that has run out skips the rest.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.util
import pickle
import select
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import _utils

from devloader.engine.batches import blame
from devloader.engine.batches.packing import Packed
from devloader.engine.interrupts import HeldInterrupt
from devloader.engine.memory import retirement
from devloader.engine.memory.arena import UNKNOWN_BYTES, Arena, workers_gone
from devloader.engine.memory.block import Block
from devloader.engine.memory.limits import explain_limit, explain_no_memory, remedy_for
from devloader.engine.memory.system import Descriptor, on_fork
from devloader.engine.transport import channel, protocol
from devloader.engine.transport.link import Link
from devloader.engine.transport.reply import Reply
from devloader.engine.worker.launch import Launch, run_worker

# A dead worker's socket stays open if a process that it started has inherited it, so its pulse is taken too.
_PULSE_SECONDS = 0.5
_NO_HOLD = contextlib.nullcontext()
_NO_ROOM = (errno.ENOMEM, errno.EMFILE)

# Also keeps a crew's sockets from being finalized ahead of its iterator, when that is part of a garbage cycle.
_running: set[Crew] = set()


class WorkerLost(Exception):
    def __init__(self, link: Link, reason: str | None = None) -> None:
        self.link = link
        self.reason = reason  # where it is known without looking at the process


class Crew:
    def __init__(self, context: BaseContext, arena: Arena, usual_bytes: int) -> None:
        self.start_method = context.get_start_method()
        self.links: list[Link] = []
        self.arrived: dict[int, Reply] = {}  # by task, until the iterator takes them
        self.usual_bytes = usual_bytes  # of the last batch that had a block; 0 while none has
        self.waiting = False  # while this is true an interrupt leaves everything in order
        self.disowned = False  # in a forked child, where the workers are still the parent's
        self._context: Any = context
        self._arena = arena
        self._inbox: collections.deque[tuple[Any, Any]] = collections.deque()
        self._lost: WorkerLost | None = None
        self._poller = select.poll()
        self._heard: dict[int, Link] = {}  # by socket
        self._has_reply_queue = False
        self._interrupt: HeldInterrupt | None = None
        self._closed = False
        _running.add(self)

    # What torch's iterator calls. Waiting and shutting down are ours: it gets no reply queue, and an event never set.

    def Queue(self) -> Link | None:
        if not self._has_reply_queue:
            self._has_reply_queue = True
            return None
        self.started()
        self._interrupt = HeldInterrupt()
        try:
            self.links.append(Link(len(self.links), self._lend))
        except OSError as error:
            raise explain_limit(error, f"worker {len(self.links)} cannot be started") from None
        return self.links[-1]

    def Event(self) -> Crew:
        return self

    def Process(self, target: Callable[..., None], args: Sequence[Any]) -> BaseProcess:
        link = self.links[-1]
        assert self._interrupt is not None
        launch = Launch(target, args, link.their_ends, self.start_method, self._interrupt)
        retirement.forking.child = self
        process: BaseProcess = self._context.Process(target=run_worker, args=(launch,))
        link.process = process
        self._heard[link.socket.fileno()] = link
        self._poller.register(link.socket, select.POLLIN)
        return process

    def is_set(self) -> bool:
        return False

    def started(self) -> None:
        """The newest worker has started. Its ends must close here before the next one inherits them."""
        if self.links:
            self.links[-1].close_their_ends()
        retirement.forking.child = None
        if self._interrupt is not None:
            self._interrupt.release()

    def receive(self, until: float) -> tuple[Any, Any] | None:
        """The next item for torch's iterator, or None at `until` by `perf_counter`."""
        while not self._inbox:
            if self._closed:  # by another thread, or by the process's exit
                raise (
                    SystemExit if threading.current_thread().daemon else RuntimeError("The workers have been stopped.")
                )
            if self._lost is not None:
                raise self._lost
            left = until - time.perf_counter()
            if not self.collect(min(max(left, 0), _PULSE_SECONDS)):
                self._take_pulse()
                if left <= 0:
                    return None
        return self._inbox.popleft()

    def collect(self, seconds: float = 0) -> bool:
        """Take in what has arrived, or arrives within `seconds`. Returns whether anything did."""
        blocked = [link for link in self._heard.values() if link.outbox]
        for link in blocked:
            self._poller.modify(link.socket, select.POLLIN | select.POLLOUT)
        self.waiting = seconds > 0
        events = self._poller.poll(seconds * 1000)
        self.waiting = False
        for link in blocked:
            self._poller.modify(link.socket, select.POLLIN)
            link.flush()
        readable = [fd for fd, event in events if event != select.POLLOUT and not self._closed]
        for fd in readable:
            link = self._heard[fd]
            # Only where a descriptor is likely to come, so that an ordinary batch does not pay for it.
            with HeldInterrupt() if link.sent_files or (self.usual_bytes and link.is_without_loan()) else _NO_HOLD:
                self._read(link)
        if events and not readable and seconds:
            time.sleep(0.001)  # a socket with room may still refuse descriptors
        return bool(readable)

    def _discard_arrived(self) -> None:
        arrived, self.arrived = self.arrived, {}
        for reply in arrived.values():
            reply.release()

    def close(self) -> None:
        """Stop the workers, with the time that torch gives them: each to leave by itself, then each after SIGTERM."""
        if self.disowned or self not in _running:
            return
        with HeldInterrupt() as interrupt:
            self._closed = True
            running = [link.process for link in self.links if hasattr(link, "process") and link.process.pid is not None]
            try:
                for link in self.links:
                    link.hang_up()
                if not multiprocessing.util.is_exiting():
                    _wait_for(running, interrupt)
                for process in running:
                    process.terminate()
                _wait_for(running, interrupt)
            finally:
                self._clear_up(running)

    def _clear_up(self, running: list[BaseProcess]) -> None:
        links, self.links = self.links, []
        _running.discard(self)
        self._heard.clear()
        self._inbox.clear()
        self._lost = None
        for link in links:
            link.close()
        for process in running:
            if process.is_alive():
                process.kill()
                _join(process, _utils.MP_STATUS_CHECK_INTERVAL)
        self._discard_arrived()
        if all(process.exitcode is not None for process in running):
            for process in running:
                process._popen.close()  # type: ignore[attr-defined]  # its pipes; `process.close` would break `is_alive`
            for link in links:
                self._end_loans(link)
            workers_gone(self)

    def _lend(self) -> Block | None:
        return self._arena.lend(self.usual_bytes) if self.usual_bytes else None

    def _read(self, link: Link) -> None:
        try:
            try:
                message, files = channel.receive(link.socket)
            except ConnectionResetError:  # reported once, ahead of the worker's last messages, if it left ours unread
                message, files = channel.receive(link.socket)
        except ConnectionError:
            self._lose(link)
            return
        except OSError as error:
            self._lose(link, f"sent a batch that could not be received: {error.strerror}. {remedy_for(error)}")
            return
        link.sent_files = bool(files)
        if message[0] == protocol.BATCH:
            reply = self._accept(link, files, *message[1:])
            self.arrived[reply.task] = reply
            self._inbox.append((reply.task, reply))
        elif message[0] == protocol.SIGNAL:
            if isinstance(message[1][0], _utils.worker._ResumeIteration):
                self._end_loans(link)
                self._discard_arrived()  # all of the old epoch: the new one's tasks follow the last worker's word
            self._inbox.append(message[1])
        else:
            self._lose(link, f"exited unexpectedly: {message[1]}")

    def _accept(
        self,
        link: Link,
        files: list[Descriptor],
        task: int,
        block_id: bytes | None,
        used: int,
        spoilt: bool,
        fields: tuple[Any, ...],
        shared: bytes | None,
        seconds: tuple[float, float],
    ) -> Reply:
        index, loan = link.tasks.pop(task)
        packed = Packed(*fields)
        nbytes = used + len(packed.containers) if type(packed.containers) is bytes else used
        reply = Reply(self._arena, task, index, packed, nbytes, seconds)
        block = loan
        if loan is not None and loan.id != block_id:
            block = None
            loan.close() if spoilt else self._arena.take_back(loan)
        if files:
            assert block_id is not None
            block = Block(block_id, files[0])
            block.borrowers.add(link)
        # One failed or empty batch must not stop the lending: each task without a loan adds a block to the pool.
        if used or self.usual_bytes == UNKNOWN_BYTES:
            self.usual_bytes = used
        try:
            if block is not None:
                block.read(used)
                block.roomy_trips = block.roomy_trips + 1 if block.size > 2 * used + (1 << 20) else 0
            if shared is not None:  # now, while the worker is there to hand over their descriptors
                for number, storage in pickle.loads(shared):
                    packed.storages[number] = storage
            reply.block = block
        except Exception as error:
            reply.error = blame.postpone(
                explain_no_memory(error, used) if isinstance(error, OSError) and error.errno in _NO_ROOM else error
            )
            if block is not None:
                block.close()
        return reply

    def _end_loans(self, link: Link) -> None:
        for block in link.end_loans():
            self._arena.take_back(block)

    def _take_pulse(self) -> None:
        for link in list(self._heard.values()):
            # A last message may have come since the poll.
            if not link.process.is_alive() and not self.collect():
                self._lose(link)

    def _lose(self, link: Link, reason: str | None = None) -> None:
        if self._heard.pop(link.socket.fileno(), None) is not None:
            self._poller.unregister(link.socket)
            if not link.dismissed and self._lost is None:
                self._lost = WorkerLost(link, reason)


def _wait_for(processes: list[BaseProcess], interrupt: HeldInterrupt) -> None:
    for process in processes:
        deadline = time.monotonic() + _utils.MP_STATUS_CHECK_INTERVAL
        while process.is_alive() and time.monotonic() < deadline and not interrupt.pressed:
            _join(process, 0.1)


def _join(process: Any, seconds: float) -> None:
    if multiprocessing.connection.wait([process.sentinel], seconds):
        process.join()
        if process.exitcode is None:  # SIGCHLD is ignored or another has reaped it, so it would pass for alive for ever
            process._popen.returncode = 255  # as multiprocessing has it for a status that is lost


def _disown_inherited() -> None:
    # At its exit a forked child would otherwise terminate them as its own.
    for crew in _running:
        crew.disowned = True
        for link in crew.links:
            multiprocessing.process._children.discard(getattr(link, "process", None))  # type: ignore[attr-defined]
    _running.clear()


on_fork(after_in_child=_disown_inherited)
