"""Chooses the fastest dot instruction that it can prove exact for a product's operands."""

import math
from dataclasses import dataclass

import numpy as np

from quaver.codegen.builder.builder import Builder
from quaver.codegen.builder.values import Value
from quaver.codegen.cpu.products.remainder import MOST_DEPTH
from quaver.codegen.cpu.targets import Target, dots
from quaver.codegen.product import Product
from quaver.ir import Array, DType, dims
from quaver.ir.types import f32, i16, i32, u8
from quaver.ops import Conv
from quaver.ops.accumulation import largest_safe_group, within_bound
from quaver.ops.products import is_narrow


@dataclass(frozen=True)
class DotChoice:
    """How a product is computed: `dot` on `left - left_shift` and `right - right_zero`.

    Whatever remains of the left zero point is multiplied by the weights' column sums beforehand.
    """

    dot: dots.Dot
    left_shift: int = 0
    split: bool = False  # `dot` takes what obeys its bound, and `remainder` the rest


@dataclass(frozen=True)
class Problem:
    """What a schedule has to suit."""

    product: Product
    dot: dots.Dot
    target: Target


def _span(dtype: DType, zero: int) -> tuple[int, int]:
    return int(np.iinfo(dtype).min) - zero, int(np.iinfo(dtype).max) - zero


def _fits(span: tuple[int, int], dtype: DType) -> bool:
    return bool(np.iinfo(dtype).min <= span[0] and span[1] <= np.iinfo(dtype).max)


def holds_padding(product: Product) -> bool:
    """False for a Conv whose input's type cannot hold the zero point that it is padded with."""
    zero = product.op.left_zero
    return not isinstance(product.op, Conv) or _fits((zero, zero), product.node.inputs[0].dtype)


def _can_shift(product: Product) -> bool:
    """Whether the left operand may be shifted by something other than its zero point."""
    return product.weights is not None and holds_padding(product)


def choose_dot(product: Product, target: Target) -> DotChoice:
    """The fastest way that is exact for every possible input."""
    whole = _unsplit(product, target)
    return _split(product, target, whole.dot) or whole


def _multiplies(dot: dots.Dot) -> float:
    """Multiplying instructions for each product, in a lane. Widening takes one for each group."""
    widening: float = 2 / dot.group if dot.group else 0
    return float((1 + widening) / dot.depth)


def _split(product: Product, target: Target, rival: dots.Dot) -> DotChoice | None:
    """A bounded instruction plus a sparse remainder, where that beats the rival."""
    left, weights, words = product.node.inputs[0], product.weights, target.word_dot
    bounded = [
        dot for dot in target.integer_dots if dot.group > max(rival.group, 2) and dot.left == u8
    ]
    if not bounded or weights is None or words is None or words.lanes != target.lanes:
        return None
    batches, depth, columns = weights.shape
    if left.dtype.itemsize != 1 or weights.itemsize != 1 or abs(product.op.right_zero) > 255:
        return None
    if not _can_shift(product):
        return None
    # A plain matrix has one row for each sample, and a batch is most often 1.
    few_rows = product.node.rank == 2 or dims.estimate(product.rows) < 16
    if batches != 1 or depth > MOST_DEPTH or (few_rows and dims.estimate(product.rows, 1) < 16):
        return None
    sample = weights[0, :, :: math.ceil(columns / 64)].T.astype(i16) - product.op.right_zero

    def cost(dot: dots.Dot) -> float:
        density = float((within_bound(sample, dot.group) != sample).mean())
        transposing: float = 4 / depth + 2 / columns
        return _multiplies(dot) + 1.5 * density * _multiplies(words) + transposing

    costs = [cost(dot) for dot in bounded]
    if min(costs) >= _multiplies(rival):
        return None
    return DotChoice(bounded[np.argmin(costs)], int(np.iinfo(left.dtype).min), split=True)


def _unsplit(product: Product, target: Target) -> DotChoice:
    op, (left, right) = product.op, product.node.inputs
    if left.dtype == f32:
        return DotChoice(target.float_dot)
    plain = dots.plain(product.node.dtype, target.vector_bytes, [(4, 2), (8, 1)])
    if not is_narrow(left.dtype):
        return DotChoice(plain)
    weights = product.weights
    span = _span(right.dtype, op.right_zero)
    if weights is not None:
        span = int(weights.min()) - op.right_zero, int(weights.max()) - op.right_zero
    proved = None
    for dot in target.integer_dots:
        shift = op.left_zero
        if not _fits(_span(left.dtype, shift), dot.left) and _can_shift(product):
            shift = int(np.iinfo(left.dtype).min) - int(np.iinfo(dot.left).min)
        if not (_fits(_span(left.dtype, shift), dot.left) and _fits(span, dot.right)):
            continue
        if dot.group and proved is None and weights is not None:
            assert dot.left.itemsize == 1
            rows = centred(product, dot.right).swapaxes(1, 2).reshape(-1, weights.shape[1])
            proved = largest_safe_group(rows, dot.group)
        if dot.group <= (proved or 0):
            return DotChoice(dot, shift)
    return DotChoice(plain, op.left_zero)


def shifted(k: Builder, x: Value, shift: int, dtype: DType) -> Value:
    """`x - shift` in a type that is known to hold it; wrapping on the way does no harm."""
    x = k.cast(x, dtype)
    return x - int(np.array(shift).astype(dtype)) if shift else x


def centred(product: Product, dtype: DType) -> Array:
    """The constant weights less their zero point."""
    weights, zero = product.weights, product.op.right_zero
    assert weights is not None
    wide = i16 if weights.itemsize == 1 and abs(zero) < 256 else i32
    return (weights.astype(wide) - zero if zero else weights).astype(dtype, copy=False)
