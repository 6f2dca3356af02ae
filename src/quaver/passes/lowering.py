"""Exact rewrites that prepare a graph for the kernel generators."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quaver.ir import Array, Checks, DType, Graph, Node, dims
from quaver.ir.graph import in_order
from quaver.ir.rewrite import Uses, rewrite
from quaver.ir.symbols import mentioned_symbols
from quaver.ir.types import f32
from quaver.ops import Clip, Conv, MatMul, Pad, Pointwise, Quantize, Reduce, build
from quaver.ops.arithmetic import Arithmetic, Value
from quaver.ops.interpreter import evaluate
from quaver.ops.quantized import round_to_int, saturate
from quaver.passes import match
from quaver.passes.positions import slice_early


def lower(graph: Graph) -> Graph:
    rules = [pad_as_concat, reduce_adjacent_axes, expand_weights, clamp_once]
    return rewrite(slice_early(graph), rules)


def expand_weights(node: Node, uses: Uses) -> Node | None:
    """Weights that are only stored in fewer bits are expanded now, so that they can be packed."""
    if not isinstance(node.op, MatMul | Conv) or node.inputs[1].value is not None:
        return None
    x, weights = node.inputs
    source = weights
    while source.inputs:  # a quick refusal for the usual case, an activation
        source = source.inputs[0]
    if source.value is None:
        return None
    steps = in_order([weights])
    if any(mentioned_symbols(step) or (not step.inputs and step.value is None) for step in steps):
        return None
    return node.with_inputs(x, build.constant(evaluate([weights], {}, {})[0]))


@dataclass(frozen=True, eq=False)
class ClampAndRound(Pointwise):
    """A Quantize of scale 1 whose limits, before the zero point is added, may vary by channel."""

    quantize: Quantize
    low: Array
    high: Array

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        return self.quantize.dtype

    def parameters(self, rank: int) -> list[Array]:
        return [self.quantize.affine.aligned(rank)[1], self.low, self.high]

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        x, zero, low, high = operands
        if self.low.any():  # otherwise `maximum` sees to NaN
            x = m.select(x == x, x, 0.0)
        steps = round_to_int(m, m.minimum(m.maximum(x, low), high), self.quantize.rounding)
        return saturate(m, steps + zero, self.quantize.dtype)


def clamp_once(node: Node, uses: Uses) -> Node | None:
    """Folds clamps, such as a ReLU6 rescaled by channel, into the Quantize that follows them."""
    if not isinstance(node.op, Quantize) or (node.op.affine.scale != 1).any():
        return None
    (x,) = node.inputs
    _, _, low, high = node.op.parameters(node.rank)
    while True:
        bounds: tuple[Array | float | None, Array | float | None] = (None, None)
        if isinstance(x.op, Clip):
            inner, bounds = x.inputs[0], (x.op.low, x.op.high)
        for function in ("max", "min"):
            for other, limit in match.either_order(x, function):
                if limit.value is not None and other.shape == x.shape:
                    inner = other
                    bounds = (limit.value, None) if function == "max" else (None, limit.value)
        least, most = (
            np.asarray(b if b is not None else d, f32) for b, d in zip(bounds, (-np.inf, np.inf))
        )
        # NaN must still end at 0, so 0 has to be within every clamp.
        if all(b is None for b in bounds) or not all(
            (a <= 0).all() for a in (least, -most, low, -high)
        ):
            break
        x, low, high = inner, np.asarray(np.maximum(low, least)), np.asarray(np.minimum(high, most))
    return None if x is node.inputs[0] else ClampAndRound(node.op, low, high)(x)


def pad_as_concat(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Pad):
        return None
    (x,) = node.inputs
    fill = build.constant(node.op.fill, node.dtype)
    for axis, widths in enumerate(node.op.widths):
        before, after = (
            [build.broadcast(fill, (*x.shape[:axis], width, *x.shape[axis + 1 :]))] * (width != 0)
            for width in widths
        )
        x = build.concat([*before, x, *after], axis) if before or after else x
    return x


def reduce_adjacent_axes(node: Node, uses: Uses) -> Node | None:
    """The kernels reduce one run of neighbouring axes."""
    if not isinstance(node.op, Reduce):
        return None
    axes, (x,) = node.op.axes, node.inputs
    last_run = tuple(a for i, a in enumerate(axes) if axes[-1] - a == len(axes) - 1 - i)
    if last_run == axes:
        return None
    kind = "sum" if node.op.kind == "mean" else node.op.kind
    result = Reduce(kind, axes[: -len(last_run)])(Reduce(kind, last_run)(x))
    if node.op.kind != "mean":
        return result
    return build.div(result, build.dim_scalar(dims.product(x.shape[a] for a in axes), x.dtype))
