"""Blocks whose batch the user keeps. Such a block leaves the pool for good, and its pages go as its tensors do."""

from __future__ import annotations

import collections
import mmap
import os
import threading
import weakref

from devloader.engine.memory.block import Block
from devloader.engine.memory.system import Mapping, advise, on_fork
from devloader.engine.memory.views import View, Views


class _Twin:
    """A shared mapping of a retired block's file: the only way to free its pages once the descriptor is closed."""

    def __init__(self, mapping: Mapping) -> None:
        self.mapping = mapping
        self.children: set[int] = set()  # that may still read a tensor which has died here
        self.dead: list[tuple[int, int]] = []

    def free_dead(self) -> None:
        while self.dead and not self.children:
            start, nbytes = self.dead.pop()
            advise(self.mapping.address + start, nbytes, mmap.MADV_REMOVE)


_twins: weakref.WeakKeyDictionary[Mapping, _Twin] = weakref.WeakKeyDictionary()
# `forking.child` stands for the workers that this thread is about to fork. Nothing tells when any other child ends.
forking = threading.local()
# Views whose storage has moved elsewhere. A NumPy array made before the move still points into the block.
_moved: collections.deque[tuple[Mapping, View]] = collections.deque()


def retire(block: Block, views: Views) -> None:
    mapping = block.mapping
    live = sorted((view for view in views if not view.expired()), key=lambda view: view.start)
    try:
        # Private, so that after a fork neither side sees the other's writes.
        mapping.make_private(block.file)
        _twins[mapping] = _Twin(Mapping(block.file, mapping.size))
        end = 0
        for view in live:
            _free(mapping, end, view.start - end)
            end = view.start + view.nbytes
        os.ftruncate(block.file.fd, end)
        if len(live) < 2:
            del _twins[mapping]
    except OSError:  # out of address space: the batch is safe, and its pages go all at once
        pass
    finally:
        for view in live:
            if (buffer := view.buffer()) is None:
                _moved.append((mapping, view))
            else:
                weakref.finalize(buffer, _release, mapping, view).atexit = False
        block.close()


def keep_pages_for_child() -> None:
    """Before a fork. Freeing a page of the file would also take it from under the child's copy of the tensor."""
    if (child := getattr(forking, "child", None)) is None:
        _twins.clear()
    for twin in list(_twins.values()):
        twin.children.add(id(child))


def child_gone(child: object) -> None:
    for twin in list(_twins.values()):
        twin.children.discard(id(child))
        twin.free_dead()


def _forget_in_child() -> None:
    _twins.clear()
    forking.child = None


on_fork(after_in_child=_forget_in_child)


def release_moved(most: int | None = None) -> None:
    """Nothing tells when a moved storage dies, so the pool asks now and then."""
    if _moved:
        for _ in range(len(_moved) if most is None else min(most, len(_moved))):
            _release(*_moved.popleft())


def _release(mapping: Mapping, view: View) -> None:
    if view.expired():
        _free(mapping, view.start, view.nbytes)
    else:
        _moved.append((mapping, view))


def _free(mapping: Mapping, start: int, nbytes: int) -> None:
    if (twin := _twins.get(mapping)) is not None:
        twin.dead.append((start, nbytes))
        twin.free_dead()
    advise(mapping.address + start, nbytes, mmap.MADV_DONTNEED)  # the pages that the user wrote to
