"""Layers that ONNX and MXNet both have, written once over the primitives."""

import math
from dataclasses import replace

from quaver.ir import Node, dims
from quaver.ops import Clip, Pad, Pool, Softmax, Window, build
from quaver.ops.build import Operand


def leaky_relu(x: Node, slope: Operand) -> Node:
    return below_zero(x, build.mul(x, slope))


def elu(x: Node, alpha: float) -> Node:
    return below_zero(x, build.mul(build.apply("expm1", x), alpha))


def below_zero(x: Node, replacement: Node) -> Node:
    return build.where(build.less(x, 0), replacement, x)


def softplus(x: Node) -> Node:
    small = build.apply("exp", build.apply("neg", build.apply("abs", x)))  # never overflows
    return build.add(Clip(0, None)(x), build.apply("log1p", small))


def softsign(x: Node) -> Node:
    return build.div(x, build.add(build.apply("abs", x), 1))


def softmax(x: Node, axis: int) -> Node:
    return build.move_axis(Softmax()(build.move_axis(x, axis, -1)), -1, axis)


def deviation(variance: Node, epsilon: float) -> Node:
    return build.apply("sqrt", build.add(variance, epsilon))


def batch_norm(
    x: Node, gain: Operand, shift: Node, mean: Node, variance: Node, epsilon: float
) -> Node:
    """The statistics broadcast against `x`. They fold to one factor and one offset."""
    factor = build.div(gain, deviation(variance, epsilon))
    return build.add(build.mul(x, factor), build.sub(shift, build.mul(mean, factor)))


def tap_counts(x: Node, given: Window, window: Window, with_padding: bool) -> Node | int:
    """What an average pool divides by. `window` is `given` with its last position rounded up."""
    overhangs = not all(map(dims.at_most, window.after, given.after))
    if not overhangs and (with_padding or not given.is_padded):
        return math.prod(window.size)
    counted = build.broadcast(build.constant(1, x.dtype), (1, *x.shape[1:-1], 1))
    if with_padding:
        counted = Pad(((0, 0), *zip(given.before, given.after), (0, 0)), 1)(counted)
        beyond = tuple(a - b for a, b in zip(window.after, given.after))
        window = replace(window, before=(0,) * len(beyond), after=beyond)
    return Pool("sum", window)(counted)
