"""op(dequantize(x)) becomes dequantize(op(x)), so that the operator works on the integers."""

from dataclasses import replace

import numpy as np

from quaver.ir import Array, Graph, Node, Result, dims
from quaver.ir.rewrite import Rule, Uses, transform
from quaver.ir.types import f32
from quaver.ops import (
    Affine,
    Broadcast,
    Clip,
    Concat,
    Dequantize,
    DequantizeRows,
    Gather,
    Pad,
    Pool,
    Quantize,
    Reduce,
    Reshape,
    Slice,
    TopK,
    Transpose,
    build,
)
from quaver.ops.products import is_narrow
from quaver.ops.quantized import SumGuard, type_bounds
from quaver.passes import match
from quaver.passes.integer import axes
from quaver.passes.integer.operands import quantized
from quaver.passes.integer.products import INT32_MAX
from quaver.passes.integer.zero_points import centred


def _dequantized(node: Node) -> tuple[Node, Affine] | None:
    # int32 sums are left alone: dequantizing them is part of their product's epilogue.
    if isinstance(node.op, Dequantize) and is_narrow(node.inputs[0].dtype):
        return node.inputs[0], node.op.affine
    return None


def _first_operand(node: Node) -> tuple[Node, Affine] | None:
    return _dequantized(node.inputs[0]) if node.inputs else None


def through_views(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Transpose | Reshape | Broadcast | Slice):
        return None
    if not (found := _first_operand(node)):
        return None
    x, affine = found
    moved = affine if affine.axis is None else _moved_affine(node, affine, affine.axis)
    return Dequantize(moved)(node.op(x)) if moved else None


def _moved_affine(node: Node, affine: Affine, axis: int) -> Affine | None:
    (x,) = node.inputs
    match node.op:
        case Transpose(order):
            return replace(affine, axis=order.index(axis))
        case Broadcast():
            return replace(affine, axis=axis + node.rank - x.rank)
        case Slice() if node.op.axis != axis:
            return affine
        case Slice(_, int(), int(count)) if count:
            along = replace(node.op, axis=0)
            scale, zero = (along.evaluate({}, [p]) if p.ndim else p for p in _both(affine))
            return Affine.of(scale.copy(), zero.copy(), axis)
        case Reshape():
            scales, zeros = (axes.reshaped(p, x.shape, node.shape) for p in affine.aligned(x.rank))
            if scales is not None and zeros is not None:
                return axes.as_affine(scales, zeros, node.rank)
    return None


def _both(affine: Affine) -> tuple[Array, Array]:
    return affine.scale, affine.zero


def through_gather(node: Node, uses: Uses) -> Node | None:
    """Looks rows up in the 8-bit table; with a scale for each row, looks those up too."""
    if not isinstance(node.op, Gather) or not (found := _first_operand(node)):
        return None
    (x, affine), indices, along = found, node.inputs[1], node.op.axis
    taken = node.op(x, indices)
    if affine.axis is None or affine.axis < along:
        return Dequantize(affine)(taken)
    if affine.axis > along:
        return Dequantize(replace(affine, axis=affine.axis + indices.rank - 1))(taken)
    scale, zero = (
        Gather(0)(build.constant(p), indices) if p.ndim else build.constant(p)
        for p in affine.aligned(x.rank)
    )
    return DequantizeRows()(taken, scale, zero)


def _on_grid(number: float, affine: Affine) -> int | None:
    """The one integer that dequantizes to exactly this number in every channel."""
    steps = np.rint(np.float32(number) / affine.scale)
    values = steps + affine.zero
    exact = (steps * affine.scale == np.float32(number)).all() and np.isfinite(values).all()
    return int(values.flat[0]) if exact and (values == values.flat[0]).all() else None


def through_pad(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Pad) or not (found := _first_operand(node)):
        return None
    x, affine = found
    fill, (low, high) = _on_grid(node.op.fill, affine), type_bounds(x.dtype)
    if fill is None or not low <= fill <= high:
        return None
    if affine.axis is not None and node.op.widths[affine.axis] != (0, 0):
        return None
    return Dequantize(affine)(replace(node.op, fill=fill)(x))


def through_clip(node: Node, uses: Uses) -> Node | None:
    """Only for bounds that are whole steps: any other would have to be rounded."""
    if not isinstance(node.op, Clip) or not (found := _first_operand(node)):
        return None
    x, affine = found
    least, most = type_bounds(x.dtype)
    low, high = (
        limit if bound is None else _on_grid(bound, affine)
        for bound, limit in ((node.op.low, least), (node.op.high, most))
    )
    if low is None or high is None or (affine.scale <= 0).any():
        return None
    low, high = max(low, least), min(high, most)
    return Dequantize(affine)(_limited(x, low, high)) if low <= high else None


def _limited(x: Node, low: int, high: int) -> Node:
    least, most = type_bounds(x.dtype)
    if (low, high) == (least, most):
        return x
    return Clip(low if low > least else None, high if high < most else None)(x)


def through_concat(node: Node, uses: Uses) -> Node | None:
    """Joins tensors of one scale; or weights, which then keep their own scales by channel."""
    if not isinstance(node.op, Concat):
        return None
    parts = [found for found in map(_dequantized, node.inputs) if found]
    if len(parts) < len(node.inputs) or len({x.dtype for x, _ in parts}) > 1:
        return None
    axis, first = node.op.axis, parts[0][1]
    joined = node.op(*(x for x, _ in parts))
    if first.axis != axis and len({affine.key for _, affine in parts}) == 1:
        return Dequantize(first)(joined)
    if any(x.value is None or affine.axis not in (None, axis) for x, affine in parts):
        return None
    scale, zero = (
        np.concatenate([np.resize(_both(a)[which], dims.estimate(x.shape[axis])) for x, a in parts])
        for which in (0, 1)
    )
    return Dequantize(Affine.of(scale, zero, axis))(joined)


def through_extremes(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Pool | Reduce) or node.op.kind not in ("max", "min"):
        return None
    if not (found := _first_operand(node)):
        return None
    x, affine = found
    if affine.axis in match.reduced_axes(node) or (affine.scale <= 0).any():
        return None
    return Dequantize(affine)(node.op(x))


def _integer_top_k(node: Node) -> Node | None:
    if not isinstance(node.op, TopK) or not (found := _first_operand(node)):
        return None
    x, affine = found
    keeps_order = affine.axis != node.op.axis and (affine.scale > 0).all()
    return node.with_inputs(x) if keeps_order else None


def top_k_indices(node: Node, uses: Uses) -> Node | None:
    chosen = _integer_top_k(node.inputs[0]) if isinstance(node.op, Result) else None
    return chosen and node.with_inputs(chosen)


def sink_top_k_values(graph: Graph) -> Graph:
    """Follows `top_k_indices`: a node can be replaced only once its other result has no reader."""

    def sunk(original: Node, node: Node) -> Node | None:
        chosen = _integer_top_k(node)
        if not chosen or any(isinstance(user.op, Result) for user in graph.users[original]):
            return None
        return node.inputs[0].with_inputs(chosen)

    return transform(graph, sunk)


def through_sums(node: Node, uses: Uses) -> Node | None:
    """Average pools and means add the integers in int32, and divide along with the scale."""
    if not isinstance(node.op, Pool | Reduce) or node.op.kind not in ("sum", "mean"):
        return None
    found, operand = _first_operand(node), quantized(node.inputs[0])
    if not found or not operand or found[1].axis in match.reduced_axes(node):
        return None
    (x, affine), (low, high) = found, operand.extent()
    sizes = node.op.window.size if isinstance(node.op, Pool) else [x.shape[a] for a in node.op.axes]
    terms, most = dims.product(sizes), INT32_MAX // max(-low, high, 1)
    # A guard on a symbolic count of 16-bit terms would refuse likely sizes.
    fits = terms <= most if isinstance(terms, int) else x.dtype.itemsize == 1
    if not fits:
        return None
    sums = replace(node.op, kind="sum")(centred(x, operand.zero))
    sums = sums if isinstance(terms, int) else SumGuard(terms, most)(sums)
    total = Dequantize(Affine.of(affine.scale, 0, affine.axis))(sums)
    if node.op.kind == "sum":
        return total
    if isinstance(terms, int):
        return build.mul(total, 1 / terms) if terms else None
    return build.div(total, build.dim_scalar(terms, f32))


def cancel_round_trip(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Quantize) or not (found := _first_operand(node)):
        return None
    x, affine = found
    usable = np.isfinite(affine.scale).all() and affine.scale.all()
    same = usable and affine.key == node.op.affine.key and x.dtype == node.dtype
    return _limited(x, *node.op.bounds) if same else None


def clip_into_limits(node: Node, uses: Uses) -> Node | None:
    """An integer clip of what has just been quantized narrows that quantize instead."""
    if not isinstance(node.op, Clip) or not isinstance(inner := node.inputs[0].op, Quantize):
        return None
    low, high = (int(node.op.evaluate({}, [np.array(b, node.dtype)])) for b in inner.bounds)
    if (low, high) == inner.bounds:
        return node.inputs[0]
    if uses[node.inputs[0]] > 1 or high < inner.bounds[0] or low > inner.bounds[1]:
        return None
    narrowed = replace(inner, limits=(low, high))(*node.inputs[0].inputs)
    return narrowed.standing_for(node.inputs[0], node)


SINKING: list[Rule] = [
    through_views,
    through_gather,
    through_pad,
    through_clip,
    through_concat,
    through_extremes,
    top_k_indices,
    through_sums,
    cancel_round_trip,
    clip_into_limits,
]
