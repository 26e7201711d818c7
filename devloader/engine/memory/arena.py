"""The pool of blocks, reused across batches, epochs and loaders.

The main process owns every block, and each is in one place: free here, on loan to a worker with a task, under a reply
that waits for its turn, or held here while the user's tensors stand on it. A block that an interrupt drops between two
places is closed by the garbage collector, never reused.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref

from devloader.engine.memory import heap, retirement
from devloader.engine.memory.block import Block
from devloader.engine.memory.system import on_fork
from devloader.engine.memory.views import Views

UNKNOWN_BYTES = sys.maxsize  # for a batch of this size the largest block is lent

# A loop holds two batches of each loader, the last one and the next. More than this many beyond those are being kept.
_SPARE_HELD = 3
# A block that stays less than half full for this many batches is closed, so that one outlier is not paid for for ever.
_MOST_ROOMY_TRIPS = 8

# Held across a fork, so that no batch is handed out between retiring the held blocks and the fork itself.
_lock = threading.RLock()


class Arena:
    def __init__(self) -> None:
        self._free: list[Block] = []
        self._held: list[tuple[Block, Views]] = []  # oldest first
        self._users: set[int] = set()
        self._most_open = 0
        on_fork(before=self._retire_for_fork, after_in_child=self._free.clear)

    def serve(self, user: object) -> None:
        """Keep blocks for as long as `user` lives."""
        self._most_open = os.sysconf("SC_OPEN_MAX") // 4
        if id(user) not in self._users:
            weakref.finalize(user, self._leave, id(user)).atexit = False  # first, in case of an interrupt between
            self._users.add(id(user))

    def lend(self, nbytes: int) -> Block | None:
        """The free block that best fits a batch of about `nbytes`. Given none, a worker makes its own."""
        with _lock:
            if self._held:
                self._collect()
            if len(self._free) < 2:
                return self._free.pop() if self._free else None
            # No sort: the garbage collector may end another iterator in the middle, whose blocks then come back.
            best = max(reversed(self._free), key=lambda block: (block.size >= nbytes, -abs(block.size - nbytes)))
            self._free.remove(best)
            return best

    def take_back(self, block: Block) -> None:
        """Nobody reads or writes `block` any more."""
        with _lock:
            if self._users and block.roomy_trips < _MOST_ROOMY_TRIPS and len(Block.open) <= self._most_open:
                self._free.append(block)
            else:
                block.close()

    def hold(self, block: Block, views: Views) -> None:
        """Take `block` back once the user has dropped all that stands on `views`."""
        with _lock:
            self._held.append((block, views))

    def _collect(self) -> None:
        # Moved out first: a finalizer that runs in the middle may come back here.
        held, self._held = self._held, []
        surplus = len(held) - 2 * len(self._users) - _SPARE_HELD
        for block, views in held:
            if views.storages.all_expired():
                self.take_back(block)
            elif surplus > 0:
                retirement.retire(block, views)
            else:
                self._held.append((block, views))
            surplus -= 1
        retirement.release_moved(most=2)

    def _retire_held(self) -> None:
        self._collect()
        while self._held:
            retirement.retire(*self._held.pop())

    def _retire_for_fork(self) -> None:
        with _lock:
            self._retire_held()
            retirement.keep_pages_for_child()

    def _leave(self, user_id: int) -> None:
        with _lock:
            self._users.discard(user_id)
            if not self._users:
                self._retire_held()
                while self._free:
                    self._free.pop().close()
                retirement.release_moved()
                heap.release_abandoned()


def workers_gone(crew: object) -> None:
    """Free the pages that were kept for its forked workers."""
    with _lock:  # another thread may be retiring blocks
        retirement.child_gone(crew)


HOST = Arena()
DEVICE = Arena()  # apart, because registering a block with a driver is slow and a host batch would undo it

# Registered last, so that it is taken before the arenas' own hooks run.
on_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
