"""Reads a float tensor as the integers, scale and zero point that it was dequantized from."""

from dataclasses import dataclass

import numpy as np

from quaver.ir import Dim, Node, Op, Shape, dims
from quaver.ops import (
    Cast,
    Concat,
    Dequantize,
    DequantizeRows,
    Gather,
    Pad,
    Pool,
    Quantize,
    Rearrangement,
    Reshape,
    Slice,
    Transpose,
    build,
)
from quaver.ops.products import is_narrow
from quaver.ops.quantized import QuantizeBy, Requantize, type_bounds
from quaver.passes.integer import axes


@dataclass(frozen=True)
class Quantized:
    """`(values - zero) * scale`, all of one rank.

    Along each axis the scale and the zero point have one entry, or one for each equal block.
    """

    values: Node
    scale: Node
    zero: Node

    def varies(self, axis: int) -> bool:
        return self.scale.shape[axis] != 1 or self.zero.shape[axis] != 1

    def block(self, axis: int) -> Dim:
        """How many neighbours along the axis share a scale and zero point."""
        count = dims.maximum(self.scale.shape[axis], self.zero.shape[axis])
        return self.values.shape[axis] // count

    def part(self, axis: int, start: int, count: int) -> "Quantized":
        """A slice that lies within one block."""
        index = start // self.block(axis)
        scale, zero = (
            x if x.shape[axis] == 1 else _sliced(x, axis, index, 1) for x in (self.scale, self.zero)
        )
        return Quantized(_sliced(self.values, axis, start, count), scale, zero)

    def extent(self) -> tuple[int, int]:
        """An interval that holds 0 and every `value - zero`."""
        low, high = value_bounds(self.values)
        zero = self.zero.value
        least, most = type_bounds(self.values.dtype) if zero is None else (zero.min(), zero.max())
        return min(low - int(most), 0), max(high - int(least), 0)


def _sliced(x: Node, axis: int, start: Dim, count: int) -> Node:
    op = Slice(axis, start, count)
    return op(x) if x.value is None else build.constant(op.evaluate({}, [x.value]).copy())


def value_bounds(x: Node) -> tuple[int, int]:
    """The least and greatest value of an integer tensor, as far as the graph shows them."""
    while isinstance(x.op, Rearrangement | Gather) or _picks_from_windows(x.op):
        x = x.inputs[0]
    match x.op:
        case Quantize() | QuantizeBy():
            return x.op.bounds
        case Requantize(target=target):
            return target.bounds
        case Concat():
            lows, highs = zip(*map(value_bounds, x.inputs))
            return min(lows), max(highs)
        case Pad(fill=fill):
            low, high = value_bounds(x.inputs[0])
            return min(low, int(fill)), max(high, int(fill))
    return type_bounds(x.dtype)


def _picks_from_windows(op: Op) -> bool:
    """A max pool, unless a window could hold only padding and so give the type's least value."""
    if not isinstance(op, Pool) or op.kind != "max":
        return False
    window = op.window
    pads = zip(window.before + window.after, window.size * 2)
    is_dense = set(window.dilation) == {1} and not window.is_spread
    return is_dense and all(dims.at_most(width + 1, size) for width, size in pads)


def quantized(node: Node) -> Quantized | None:
    """The node's integers, if it is dequantized from 8 or 16 bits."""
    match node.op:
        case Dequantize(affine) if is_narrow(node.inputs[0].dtype):
            scale, zero = (axes.with_rank(x, node.rank) for x in affine.aligned(node.rank))
            return Quantized(node.inputs[0], build.constant(scale), build.constant(zero))
        case DequantizeRows() if is_narrow(node.inputs[0].dtype):
            values, *parameters = node.inputs
            if values.shape == node.shape:
                return Quantized(values, *(ranked(x, node.rank) for x in parameters))
        case Cast() if node.dtype.kind == "f":  # the float16 spelling of a dequantize
            return quantized(node.inputs[0])
        case Transpose() if inner := quantized(node.inputs[0]):
            return Quantized(*(_moved(node.op, x) for x in (inner.values, inner.scale, inner.zero)))
        case Reshape() if inner := quantized(node.inputs[0]):
            before = node.inputs[0].shape
            scales, zeros = (_reshaped(x, before, node.shape) for x in (inner.scale, inner.zero))
            if scales and zeros:
                return Quantized(_moved(node.op, inner.values), scales, zeros)
    return None


def ranked(x: Node, rank: int) -> Node:
    """`x` with leading axes of size 1. A constant stays one, without the axes it is even along."""
    if x.value is None:
        return build.with_rank(x, rank)
    return build.constant(np.array(axes.compact(axes.with_rank(x.value, rank)), order="C"))


def _moved(op: Rearrangement, x: Node) -> Node:
    if x.value is None or dims.symbols_in(op(x).shape):
        return op(x)
    return build.constant(op.evaluate({}, [x.value]))  # a view: only asking must not copy weights


def _reshaped(x: Node, before: Shape, after: Shape) -> Node | None:
    """A scale or zero point, after its tensor has had its rows regrouped or its blocks joined."""
    if x.type.size == 1:
        return _moved(Reshape((1,) * len(after)), x)
    if x.shape == (*before[:-1], 1) and before[-1:] == after[-1:]:
        return _moved(Reshape((*after[:-1], 1)), x)
    for axis in range(len(before) - 1):
        joined = (*before[:axis], before[axis] * before[axis + 1], *before[axis + 2 :])
        if joined == after and x.shape[axis + 1] == 1:
            return _moved(Reshape(x.shape[: axis + 1] + x.shape[axis + 2 :]), x)
    return None
