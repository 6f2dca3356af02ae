"""Integer products with zero points that are vectors, or known only at run time.

The kernels subtract one constant from each operand. Any other zero point comes off afterwards:

    sum (a - za)(b - zb)  =  sum ab  -  zb sum a  -  za sum (b - zb)

Each term may wrap. The total is right modulo 2^32, so it is exact whenever it fits int32.
"""

from dataclasses import replace

import numpy as np

from quaver.ir import Node, dims
from quaver.ir.types import i8, i16, i32
from quaver.ops import Conv, MatMul, Pool, build
from quaver.passes import match


def integer_sums(
    op: MatMul | Conv, left: Node, left_zero: Node, right: Node, right_zero: Node
) -> Node:
    """The int32 product. Each zero point is int32, of its operand's rank, and even along K."""
    if match.scalar(right_zero) is None and (narrow := _centred_weights(right, right_zero)):
        right, right_zero = narrow, _none(right)
    if isinstance(op, Conv):
        return _convolution(op, left, left_zero, right, right_zero)
    sums = _with_scalar_zeros(op, left, left_zero, right, right_zero)
    if match.scalar(right_zero) is None:
        rows = _total(left, _scalar_part(left_zero), [left.rank - 1])
        sums = build.sub(sums, build.mul(rows, right_zero))
    if match.scalar(left_zero) is None:
        sums = build.sub(sums, build.mul(left_zero, _total(right, right_zero, [right.rank - 2])))
    return sums


def _convolution(op: Conv, x: Node, x_zero: Node, filters: Node, filter_zero: Node) -> Node:
    window, outputs = op.window, filters.shape[0]
    padded = window.is_spread or window.is_padded
    # Where a correction would cost as much as the convolution, centre the operand in 16 bits.
    if match.scalar(x_zero) is None and (padded or x_zero.shape[-1] != 1):
        x, x_zero = centred(x, x_zero, wide=False), _none(x)
    if match.scalar(filter_zero) is None and (op.groups > 1 or window.is_spread):
        filters, filter_zero = centred(filters, filter_zero, wide=False), _none(filters)
    sums = _with_scalar_zeros(op, x, x_zero, filters, filter_zero)
    if match.scalar(filter_zero) is None:
        pixels = _total(x, _scalar_part(x_zero), [x.rank - 1])
        windows = pixels if window.is_identity else Pool("sum", window)(pixels)
        sums = build.sub(
            sums, build.mul(windows, build.reshape(filter_zero, filter_zero.shape[:1]))
        )
    if match.scalar(x_zero) is None:
        totals = _total(filters, filter_zero, list(range(1, filters.rank)))
        sums = build.sub(sums, build.mul(x_zero, build.reshape(totals, [outputs])))
    return sums


def centred(x: Node, zero: Node, wide: bool = True) -> Node:
    """`x - zero` in int32, or for 8-bit operands in int16."""
    dtype = i32 if wide else i16
    x = build.cast(x, dtype)
    return x if match.scalar(zero) == 0 else build.sub(x, build.cast(zero, dtype))


def _centred_weights(weights: Node, zero: Node) -> Node | None:
    if weights.value is None or zero.value is None or not weights.value.size:
        return None
    values = weights.value - zero.value
    return build.constant(values, i8) if values.min() >= -128 and values.max() <= 127 else None


def _none(x: Node) -> Node:
    return build.constant(np.zeros((1,) * x.rank, i32))


def _scalar_part(zero: Node) -> Node:
    return build.constant(match.scalar(zero) or 0, i32)


def _with_scalar_zeros(
    op: MatMul | Conv, left: Node, left_zero: Node, right: Node, right_zero: Node
) -> Node:
    first, second = (int(match.scalar(zero) or 0) for zero in (left_zero, right_zero))
    return replace(op, left_zero=first, right_zero=second)(left, right)


def _total(x: Node, zero: Node, axes: list[int]) -> Node:
    """The sum of `x - zero` over axes along which the zero point is even."""
    if x.value is None:
        total = build.reduce("sum", build.cast(x, i32), axes)
    else:
        total = build.constant(x.value.sum(tuple(axes), i32, keepdims=True))
    if match.scalar(zero) == 0:
        return total
    count = build.dim_scalar(dims.product(x.shape[axis] for axis in axes), i32)
    return build.sub(total, build.mul(zero, count))
