"""Which sample or field is at fault, added to an error that keeps its type and its traceback."""

from __future__ import annotations

import numbers
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data._utils.collate import collate

from devloader.engine.batches.fields import MOST_DEPTH, children, is_array

_MOST_INDICES_SHOWN = 8


def add_note(error: BaseException, note: str) -> None:
    """For the user's own errors, whose arguments a caller may rely on."""
    vars(error).setdefault("__notes__", []).append(note)
    # Before 3.11 notes are not printed. What has no message to extend shows the note as its first cause.
    if sys.version_info < (3, 11) and not _append(error, note):
        *_, first = _chain(error)
        object.__setattr__(first, "__cause__", Exception(note))


def postpone(error: Exception) -> Exception:
    """For raising later. Its tracebacks become text, since their frames would keep the iterator alive."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    for link in _chain(error, hidden=True):
        link.with_traceback(None)
    vars(error).setdefault("__notes__", []).append(f"Raised ahead of this batch's turn, at:\n{frames}")
    return error


def _chain(error: BaseException, hidden: bool = False) -> list[BaseException]:
    chain = [error]
    for link in chain:
        context = link.__context__ if hidden or not link.__suppress_context__ else None
        chain += [earlier for earlier in (link.__cause__, context) if earlier is not None and earlier not in chain]
    return chain


def extend_message(error: BaseException, text: str) -> None:
    """For errors that torch or pickle raised on the loader's behalf."""
    if not _append(error, text):
        add_note(error, text)


def _append(error: BaseException, text: str) -> bool:
    has_message = len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError)
    if has_message:
        object.__setattr__(error, "args", (f"{error.args[0]}\n{text}",))  # it may be a frozen dataclass
    return has_message


def stopped_early(source: str = "The dataset, collate_fn or worker_init_fn") -> RuntimeError:
    return RuntimeError(
        f"{source} raised StopIteration, which would end the epoch early without a word. "
        "Look for a next() on an exhausted iterator, and raise another exception there."
    )


def name_indices(indices: Any) -> str:
    if not isinstance(indices, (list, tuple)):
        return f"indices {indices!r:.200}"
    shown = ", ".join(f"{index!r:.80}" for index in indices[:_MOST_INDICES_SHOWN])
    more = len(indices) - _MOST_INDICES_SHOWN
    return f"indices [{shown}]" + (f" and {more} more" if more > 0 else "")


def a_type(value: Any) -> str:
    """Such as "an int" or "a torch.Tensor"."""
    kind = type(value)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def find_unpicklable(value: Any, path: str, dump: Callable[[Any], object]) -> tuple[str, Any] | None:
    """The path of the innermost part of `value` on which `dump` fails, and that part."""

    def fails(candidate: Any) -> bool:
        try:
            dump(candidate)
        except Exception:
            return True
        return False

    if not fails(value):
        return None
    parents = {id(value)}
    for _ in range(MOST_DEPTH):
        culprits = ((step, child) for step, child in children(value) if id(child) not in parents and fails(child))
        step, child = next(culprits, ("", None))
        if not step:
            break
        path, value = path + step, child
        parents.add(id(value))
    return path, value


def explain_collation(error: Exception, name: Callable[[int, int], str]) -> str | None:
    """Which field of which samples torch's `collate` failed on, if the error came from there.

    `name` says which sample is at a position, given that and the number of samples.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    arguments = next((frame.f_locals for frame in frames if frame.f_code is collate.__code__), None)
    if arguments is None:
        return None
    samples, path, count = arguments["batch"], "sample", len(arguments["batch"])

    def fails(column: list[Any]) -> bool:
        try:
            collate(column, collate_fn_map=arguments["collate_fn_map"])
        except Exception:
            return True
        return False

    for _ in range(MOST_DEPTH):
        first = samples[0]
        for position, sample in enumerate(samples):
            if (difference := _difference(first, sample)) is not None and fails([first, sample]):
                return f"{path} {difference[0]} at {name(0, count)}, but {difference[1]} at {name(position, count)}."
        if isinstance(first, Mapping):
            columns = [(f"[{key!r}]", [sample[key] for sample in samples]) for key in first]
        elif isinstance(first, (list, tuple)):
            columns = [(step, list(column)) for (step, _), column in zip(children(first), zip(*samples))]
        elif fails([first]):
            return f"{path} is {_describe(first)} at {name(0, count)}, which the default collate_fn cannot stack."
        else:
            return f"{path} cannot be stacked."
        step, samples = next((step, column) for step, column in columns if fails(column))
        path += step
    return None


def _difference(first: Any, other: Any) -> tuple[str, str] | None:
    kind = _kind(first)
    if kind != _kind(other):
        return f"is {_describe(first)}", f"is {_describe(other)}"
    if kind == "array" and tuple(first.shape) != tuple(other.shape):
        return f"has shape {list(first.shape)}", f"shape {list(other.shape)}"
    if kind == "array" and first.dtype != other.dtype:
        return f"has dtype {first.dtype}", f"dtype {other.dtype}"
    if kind == "sequence" and len(first) != len(other):
        return f"has {len(first)} items", f"{len(other)} items"
    if kind == "mapping":
        return next(((f"has the key {key!r}", "lacks it") for key in first if key not in other), None)
    return None


def _kind(value: Any) -> object:
    if isinstance(value, (str, bytes)):
        return "text"
    if is_array(value) or (isinstance(value, torch.Tensor) and not value.is_nested):
        return "array"
    if isinstance(value, numbers.Number) or type(value).__module__ == "numpy":
        return "number"
    if isinstance(value, Mapping):
        return "mapping"
    return "sequence" if isinstance(value, (list, tuple)) else type(value)


def _describe(value: Any) -> str:
    if value is None:
        return "None"
    details = f" of shape {list(value.shape)} and dtype {value.dtype}" if _kind(value) == "array" else ""
    return a_type(value) + details
