"""Sliding windows over channels-last images, and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quaver.ir import Array, Arrays, Checks, Dim, DType, Op, Record, Shape, Sizes, TensorType, Types
from quaver.ir.dims import evaluate_shape


@dataclass(frozen=True, eq=False)
class Window(Record):
    """A window's geometry; each field has one entry for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[Dim, ...]  # padding; a negative width crops
    after: tuple[Dim, ...]
    spread: tuple[int, ...]  # the distance between input pixels: a transposed convolution's stride

    @staticmethod
    def of(
        size: Sequence[int],
        stride: Sequence[int] | None = None,
        dilation: Sequence[int] | None = None,
        before: Sequence[Dim] | None = None,
        after: Sequence[Dim] | None = None,
        spread: Sequence[int] | None = None,
    ) -> "Window":
        ones, zeros = (1,) * len(size), (0,) * len(size)
        return Window(
            tuple(size),
            tuple(stride or ones),
            tuple(dilation or ones),
            tuple(before or zeros),
            tuple(after or zeros),
            tuple(spread or ones),
        )

    @property
    def taps(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.size)))

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation))

    @property
    def is_padded(self) -> bool:
        """Cropping counts too."""
        return {*self.before, *self.after} != {0}

    @property
    def is_spread(self) -> bool:
        return set(self.spread) != {1}

    @property
    def is_identity(self) -> bool:
        return {*self.size, *self.stride} == {1} and not self.is_spread and not self.is_padded

    def positions(self, checks: Checks, image: Shape) -> Shape:
        """The spatial shape of the result."""
        lengths = {len(field) for field in self.attributes().values()}
        checks.require(lengths == {len(image)} and bool(image), "the window's rank does not fit")
        steps = (*self.size, *self.stride, *self.dilation, *self.spread)
        checks.require(min(steps) > 0, "sizes, strides and dilations must be positive")
        result = []
        for axis, size in enumerate(image):
            padded = (size - 1) * self.spread[axis] + 1 + self.before[axis] + self.after[axis]
            checks.at_most(self.reach[axis], padded)
            result.append((padded - self.reach[axis]) // self.stride[axis] + 1)
        return tuple(result)

    def slide(self, x: Array, fill: float, sizes: Sizes) -> Iterator[Array]:
        """For each tap in order, what it sees of `x` at every position."""
        before, after = evaluate_shape(self.before, sizes), evaluate_shape(self.after, sizes)
        for axis, spread in enumerate(self.spread):
            extent = (x.shape[axis + 1] - 1) * spread + 1
            lead, trail = max(before[axis], 0), max(after[axis], 0)
            x = np.moveaxis(x, axis + 1, 0)
            padded = np.full((lead + extent + trail, *x.shape[1:]), fill, x.dtype)
            padded[lead : lead + extent : spread] = x
            kept = padded[lead - before[axis] : lead + extent + after[axis]]
            x = np.moveaxis(kept, 0, axis + 1)
        for tap in self.taps:
            spans = (
                slice(at * gap, size - reach + at * gap + 1, stride)
                for at, gap, size, reach, stride in zip(
                    tap, self.dilation, x.shape[1:], self.reach, self.stride
                )
            )
            yield x[(slice(None), *spans)]


def identity_of(kind: str, dtype: DType) -> float:
    """The value that leaves a reduction of this kind unchanged."""
    if kind in ("max", "min"):
        if dtype.kind == "f":
            return -np.inf if kind == "max" else np.inf
        return int(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)
    return 1 if kind == "prod" else 0


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """The "max" or "sum" of each window over [batch, *image, channels], ignoring the padding."""

    kind: str
    window: Window

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(self.kind in ("max", "sum") and x.dtype.kind != "b", "bad kind or type")
        image = self.window.positions(checks, x.shape[1:-1])
        return TensorType(x.dtype, (x.shape[0], *image, x.shape[-1]))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        (x,) = inputs
        fill = identity_of(self.kind, x.dtype)
        result = np.array(fill, x.dtype)
        for seen in self.window.slide(x, fill, sizes):
            result = np.fmax(result, seen) if self.kind == "max" else result + seen
        return result
