"""Operators that move elements without computing on them, and tensors made from sizes."""

from dataclasses import dataclass

import numpy as np

from quaver.errors import InputError
from quaver.ir import Array, Arrays, Checks, Dim, Op, Shape, Sizes, TensorType, Types, dims
from quaver.ir.types import holds_number, i32, i64


class Rearrangement(Op):
    """An operator whose result is a strided view of its one operand."""


def _require_sizes(checks: Checks, shape: Shape, known: Shape) -> None:
    """A formula such as n - 3 is a size only while it is not negative."""
    for size in shape:
        if isinstance(size, dims.Expr) and size not in known:
            checks.at_most(0, size)


@dataclass(frozen=True, eq=False)
class Reshape(Rearrangement):
    shape: Shape

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.equal(x.size, dims.product(self.shape))
        _require_sizes(checks, self.shape, x.shape)
        return TensorType(x.dtype, self.shape)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return inputs[0].reshape(dims.evaluate_shape(self.shape, sizes))


@dataclass(frozen=True, eq=False)
class Transpose(Rearrangement):
    order: tuple[int, ...]

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(sorted(self.order) == list(range(x.rank)), f"bad order {self.order}")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return inputs[0].transpose(self.order)


@dataclass(frozen=True, eq=False)
class Broadcast(Rearrangement):
    shape: Shape

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(x.rank <= len(self.shape), "cannot drop axes")
        for size, wanted in zip(reversed(x.shape), reversed(self.shape)):
            if size != 1:
                checks.equal(size, wanted)
        _require_sizes(checks, self.shape, x.shape)
        return TensorType(x.dtype, self.shape)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return np.broadcast_to(inputs[0], dims.evaluate_shape(self.shape, sizes))


@dataclass(frozen=True, eq=False)
class Slice(Rearrangement):
    """`count` elements along `axis`, from `start`, `step` apart. All must exist."""

    axis: int
    start: Dim
    count: Dim
    step: int = 1

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(0 <= self.axis < x.rank and self.step != 0, "bad axis or step")
        if self.count != 0:
            last = self.start + (self.count - 1) * self.step
            lowest, highest = (self.start, last) if self.step > 0 else (last, self.start)
            checks.at_most(0, lowest)
            checks.at_most(highest + 1, x.shape[self.axis])
            checks.at_most(0, self.count)
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.count))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        start, count = dims.evaluate_shape((self.start, self.count), sizes)
        before = (slice(None),) * self.axis
        return inputs[0][(*before, slice(start, None, self.step))][(*before, slice(count))]


@dataclass(frozen=True, eq=False)
class Concat(Op):
    axis: int

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        first, *rest = inputs
        checks.require(0 <= self.axis < first.rank, "the axis is out of range")
        shape = first.shape
        for x in rest:
            checks.require((x.dtype, x.rank) == (first.dtype, first.rank), "types or ranks differ")
            shape = tuple(
                a + b if axis == self.axis else checks.equal(a, b)
                for axis, (a, b) in enumerate(zip(shape, x.shape))
            )
        return TensorType(first.dtype, shape)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """Surrounds the tensor with a constant; `widths` is (before, after) for each axis."""

    widths: tuple[tuple[Dim, Dim], ...]
    fill: float = 0

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(len(self.widths) == x.rank, "needs a pair of widths for each axis")
        checks.require(holds_number(x.dtype, self.fill), f"cannot fill with {self.fill}")
        for width in (width for pair in self.widths for width in pair):
            checks.at_most(0, width)
        return TensorType(x.dtype, tuple(d + a + b for d, (a, b) in zip(x.shape, self.widths)))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        widths = [dims.evaluate_shape(pair, sizes) for pair in self.widths]
        (x,) = inputs
        padded = np.full([n + a + b for n, (a, b) in zip(x.shape, widths)], self.fill, x.dtype)
        padded[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, widths))] = x
        return padded


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """`numpy.take`. Negative indices count from the end."""

    axis: int

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        x, indices = inputs
        checks.require(0 <= self.axis < x.rank, "the axis is out of range")
        checks.require(indices.dtype in (i32, i64), "indices must be int32 or int64")
        return TensorType(x.dtype, x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        x, indices = inputs
        check_indices(indices, x.shape[self.axis])
        return np.asarray(np.take(x, indices, self.axis), x.dtype)


def check_indices(indices: Array, size: int) -> None:
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise index_error(int(outside.flat[0]), size)


def index_error(index: int, size: int) -> InputError:
    return InputError(f"index {index} is out of range for an axis of {size} entries")


@dataclass(frozen=True, eq=False)
class Iota(Op):
    """0, 1, ..., count - 1."""

    count: Dim

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        checks.require(not inputs, "takes no operands")
        checks.at_most(0, self.count)
        return TensorType(i64, (self.count,))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return np.arange(dims.evaluate(self.count, sizes), dtype=i64)


@dataclass(frozen=True, eq=False)
class DimTensor(Op):
    """A small int64 tensor of symbolic sizes: what ONNX's Shape and arithmetic on it fold to."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        checks.require(not inputs, "takes no operands")
        checks.equal(len(self.values), dims.product(self.shape))
        return TensorType(i64, self.shape)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return np.array(dims.evaluate_shape(self.values, sizes), i64).reshape(self.shape)


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
