"""Strategies for recipes: small values that say how to make sample i, in whichever process loads it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

from tests.engine.containers import COLLATABLE, CONTAINERS, Image, subclassed

DTYPES = [torch.float32, torch.uint8, torch.int64, torch.bool, torch.float16, torch.bfloat16, torch.float64]
DTYPES += [torch.int8, torch.int16, torch.int32, torch.complex64]
ARRAY_DTYPES = ["f4", "u1", "i8", "?", "f2", "f8", "i4", "c8", "q", "u2", ">f4", "g", "M8[s]", "U2", "O"]
NUMBERS = [int, float, bool, np.int64, np.int32, np.float32, np.float64, np.uint8, np.bool_, np.float16]
LAYOUTS = ["contiguous", "channels last", "reversed dims", "every other", "offset", "expanded", "window"]

# With the dtypes and batch sizes, these fall on both sides of each size at which the engine changes course.
shapes = st.one_of(
    st.lists(st.sampled_from([2, 1, 3, 5, 0]), max_size=4).map(tuple),
    st.sampled_from([(2047,), (8192,), (16385,), (65536,), (70, 999), (3, 80, 80), (1, 130, 130), (9000, 1, 1)]),
    st.sampled_from([(3, 2, 50, 60), (4, 1, 1, 5000), (2, 9000, 1), (1, 1, 17000)]),
)


def _lay_out(shape, layout, make):
    """An array or tensor of `shape`, cut from the flat one that `make(count)` gives."""
    count = math.prod(shape)
    if layout == "contiguous" or not shape:
        return make(count).reshape(shape)
    if layout == "every other":
        return make(2 * count).reshape(*shape[:-1], 2 * shape[-1])[..., ::2]
    if layout == "offset":
        return make(count + 3)[3:].reshape(shape)
    if layout == "window":
        width = 40_000 // max(count, 1) + 2
        return make(count * width).reshape(*shape, width)[..., 1]
    if layout == "expanded":
        row = make(math.prod(shape[1:])).reshape(shape[1:])
        return row.expand(shape) if isinstance(row, torch.Tensor) else np.broadcast_to(row, shape)
    if layout == "flipped":
        return make(count).reshape(shape)[::-1]
    dims = list(range(len(shape)))
    order = [*dims[1:], 0] if layout == "channels last" else dims[::-1]
    base, back = make(count).reshape([shape[dim] for dim in order]), [order.index(dim) for dim in dims]
    return base.permute(back) if isinstance(base, torch.Tensor) else base.transpose(back)


class Tensor(NamedTuple):
    shape: tuple
    dtype: torch.dtype
    layout: str
    trait: Any = None

    def make(self, i):
        tensor = _lay_out(self.shape, self.layout, lambda n: (torch.arange(i, i + n) % 113).to(self.dtype))
        if self.trait == "subclass":
            return subclassed(Image, tensor)
        if self.trait is None or not tensor.is_floating_point():
            return tensor
        return torch.nn.Parameter(tensor, False) if self.trait == "parameter" else tensor.detach().requires_grad_()


class Array(NamedTuple):
    shape: tuple
    dtype: str
    layout: str

    def make(self, i):
        shape = tuple(min(size, 5) for size in self.shape) if self.dtype in ("O", "U2") else self.shape
        return _lay_out(shape, self.layout, lambda n: (np.arange(i, i + n) % 113).astype(self.dtype))


class Number(NamedTuple):
    kind: Any
    start: int = 0

    def make(self, i):
        return self.kind(self.start + i)


class Views(NamedTuple):
    """Tensors on one storage: each is `[start:start + length:step]` of it, in some dtype."""

    cuts: list
    scale: int

    def make(self, i):
        base = (torch.arange(i, i + 64 * self.scale) % 113).to(torch.int32)
        views = [
            base[start * self.scale : (start + length) * self.scale].view(dtype)[::step]
            for start, length, step, dtype in self.cuts
        ]
        return [*views, views[0]]


class Nest(NamedTuple):
    container: str
    first: Any
    second: Any

    def make(self, i):
        return CONTAINERS[self.container](self.first.make(i), self.second.make(i + 1))


class Mixed(NamedTuple):
    """Sample `position` is the odd one out."""

    usual: Any
    odd: Any
    position: int

    def make(self, i):
        return (self.odd if i == self.position else self.usual).make(i)


def tensors(shapes=shapes, traits=(None,)):
    return st.builds(Tensor, shapes, st.sampled_from(DTYPES), st.sampled_from(LAYOUTS), st.sampled_from(traits))


def arrays(shapes=shapes):
    return st.builds(Array, shapes, st.sampled_from(ARRAY_DTYPES), st.sampled_from([*LAYOUTS, "flipped"]))


numbers = st.one_of(
    st.sampled_from([*NUMBERS, str, complex]).map(Number),
    st.builds(Number, st.just(int), st.sampled_from([-(2**63), 2**53, 2**63 - 20])),
)
_cuts = st.tuples(
    st.integers(0, 40), st.integers(1, 24), st.sampled_from([1, 3]), st.sampled_from([torch.int32, torch.uint8])
)
views = st.builds(Views, st.lists(_cuts, min_size=1, max_size=4), st.sampled_from([1, 7, 5000]))


@st.composite
def _mixed(draw):
    """Samples of one shape that differ in dtype, layout or class, where torch promotes or refuses."""
    shape = st.just(draw(shapes))
    alike = draw(st.sampled_from([tensors(shape, (None, "subclass")) | arrays(shape), arrays(shape), numbers]))
    return Mixed(draw(alike), draw(alike | arrays()), draw(st.integers(0, 1)))


def _nested(leaves, containers):
    return st.recursive(
        leaves, lambda part: st.builds(Nest, st.sampled_from(list(containers)), part, part), max_leaves=3
    )


_traits = (None, None, None, "requires_grad", "parameter", "subclass")
samples = _nested(st.one_of(tensors(traits=_traits), arrays(), numbers, _mixed()), COLLATABLE)
batches = _nested(st.one_of(tensors(traits=_traits), arrays(), numbers, views), CONTAINERS)
