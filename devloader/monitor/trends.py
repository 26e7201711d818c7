"""Tells steady growth from noise, warm-up, pauses and a single change of level."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def stretches(items: Sequence[_Item], number: int) -> list[Sequence[_Item]]:
    """Equal parts, in order, of all but the first tenth, which is warm-up."""
    items = items[len(items) // 10 :]
    return [items[len(items) * part // number : len(items) * (part + 1) // number] for part in range(number)]


def climbs(levels: Sequence[float]) -> bool:
    """Whether every level is above the one before, and the rise goes on: in a line, or ever faster."""
    rises = [after - before for before, after in zip(levels, levels[1:])]
    return rises[0] > 0 and min(rises[1:]) >= sum(rises) / len(rises) / 3


def mostly_climbs(levels: Sequence[float]) -> bool:
    """Like `climbs`, but a busy host may have flattened any one rise, as long as the end is not a plateau."""
    rises = [after - before for before, after in zip(levels, levels[1:])]
    mean = sum(rises) / len(rises)
    least, next_least, *_ = sorted(rises)
    return least > -mean / 3 and next_least >= mean / 3 and sum(rises[-2:]) >= mean


def beyond_chance(values: Sequence[float]) -> bool:
    """Whether the values rise with their position: Spearman's correlation, at five standard errors."""
    number = len(values)
    order = sorted(range(number), key=values.__getitem__)
    rho = 1 - 6 * sum((rank - position) ** 2 for rank, position in enumerate(order)) / (number**3 - number)
    return rho * math.sqrt(number - 2) >= 5 * math.sqrt(1 - rho**2)
