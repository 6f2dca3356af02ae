"""Turns a fake-quantized graph into one that computes on integers.

A product of dequantized operands becomes an integer product followed by its scales. The scales then
fold into their neighbours, so that what remains between two integer tensors is one fused epilogue.
"""

from dataclasses import replace

import numpy as np

from quaver.ir import Array, Graph, Node, verify
from quaver.ir.rewrite import Rule, Uses, rewrite
from quaver.ir.types import f32, i32
from quaver.ops import (
    Affine,
    Cast,
    Clip,
    Conv,
    Dequantize,
    DequantizeRows,
    MatMul,
    Pool,
    Quantize,
    Rearrangement,
    build,
)
from quaver.ops.products import is_narrow
from quaver.passes import match
from quaver.passes.folding import fold_constants
from quaver.passes.layout import merge_movement


def to_integer(graph: Graph, hard_fail: bool = False, use_qat: bool = True) -> Graph:
    """Realizes the graph's quantized operators as integer ones. A float graph keeps its meaning."""
    for rules in (REALIZE, FOLD_SCALES, [contract]):
        graph = rewrite(graph, [fold_constants, *rules])
    verify(graph)
    return graph


def integer_product(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, MatMul | Conv) or not isinstance(node.inputs[1].op, Dequantize):
        return None
    left, right = node.inputs
    weights, affine = right.inputs[0], node.inputs[1].op.affine
    outputs_axis = 0 if isinstance(node.op, Conv) else weights.rank - 1
    if affine.axis not in (None, outputs_axis) or affine.zero.ndim or not is_narrow(weights.dtype):
        return None
    op = replace(node.op, right_zero=int(affine.zero))
    if isinstance(left.op, Dequantize) and left.op.affine.axis is None:
        sums = replace(op, left_zero=int(left.op.affine.zero))(left.inputs[0], weights)
        return Dequantize(Affine.of(affine.scale * left.op.affine.scale, 0, node.rank - 1))(sums)
    if isinstance(left.op, DequantizeRows) and weights.value is not None and weights.rank == 2:
        x, scale, zero = left.inputs
        column_sums = (weights.value.astype(i32) - affine.zero).sum(0, dtype=i32)
        sums = build.sub(op(x, weights), build.mul(zero, column_sums))
        return build.mul(build.mul(build.cast(sums, f32), scale), affine.scale)
    return None


def sink_dequantize(node: Node, uses: Uses) -> Node | None:
    """Moves and max-pools the integers instead of the floats."""
    if not node.inputs or not isinstance(inner := node.inputs[0].op, Dequantize):
        return None
    x, affine = node.inputs[0].inputs[0], inner.affine
    is_max = isinstance(node.op, Pool) and node.op.kind == "max" and (affine.scale > 0).all()
    if is_max and affine.axis in (None, node.rank - 1):
        return inner(node.op(x))
    if isinstance(node.op, Rearrangement) and affine.axis is None:
        return inner(node.op(x))
    return None


def cancel_round_trip(node: Node, uses: Uses) -> Node | None:
    if isinstance(node.op, Quantize) and isinstance(inner := node.inputs[0].op, Dequantize):
        (x,) = node.inputs[0].inputs
        same = inner.affine.key == node.op.affine.key and x.dtype == node.dtype
        return x if same and node.op.limits is None and is_narrow(x.dtype) else None
    return None


def _scaled(node: Node, factor: Array, uses: Uses) -> Node | None:
    """`node * factor`, if constants inside the node can take the factor at no cost."""
    if isinstance(node.op, Dequantize):
        affine = node.op.affine
        if factor.size == 1 or affine.axis in (None, node.rank - 1):
            axis = affine.axis if factor.size == 1 else node.rank - 1
            scale = affine.scale * (factor.reshape(-1) if factor.size > 1 else factor.reshape(()))
            return Dequantize(Affine.of(scale, affine.zero, axis))(*node.inputs)
    if node.value is not None:
        return build.constant(node.value * factor)
    if uses[node] > 1:
        return None
    if found := match.with_constant(node, "mul"):
        return build.mul(found[0], found[1] * factor).standing_for(node)
    if isinstance(node.op, Clip) and (factor > 0).all():
        bounds = (node.op.low, node.op.high)
        if factor.size == 1 or set(bounds) <= {0, None}:
            inner = _scaled(node.inputs[0], factor, uses)
            low, high = (b and float(np.float32(b) * factor.flat[0]) for b in bounds)
            return inner and Clip(low, high)(inner).standing_for(node)
        inner = _scaled(node.inputs[0], factor, uses)
        for function, bound in zip(("max", "min"), bounds):
            if inner and bound is not None:
                inner = (
                    Clip(*((0, None) if function == "max" else (None, 0)))(inner)
                    if bound == 0
                    else build.apply(function, factor * np.float32(bound), inner)
                )
        return inner and inner.standing_for(node)
    if operands := match.call(node, "add"):
        a, b = (_scaled(x, factor, uses) for x in operands)
        return a and b and build.add(a, b).standing_for(node)
    return None


def fold_factor(node: Node, uses: Uses) -> Node | None:
    found = match.with_constant(node, "mul") if node.dtype == f32 else None
    if found and match.along_last_axis(found[1]) and np.isfinite(found[1]).all():
        scaled = _scaled(*found, uses)
        return scaled if scaled and scaled.shape == node.shape else None
    return None


def fold_quantize_scale(node: Node, uses: Uses) -> Node | None:
    """Replaces the division by a multiplication that earlier constants absorb."""
    if not isinstance(node.op, Quantize) or (node.op.affine.scale == 1).all():
        return None
    affine = node.op.affine
    inverse = np.asarray(1 / affine.aligned(node.rank)[0], f32)
    scaled = _scaled(node.inputs[0], inverse, uses) if match.along_last_axis(inverse) else None
    return scaled and replace(node.op, affine=Affine.of(1, affine.zero, affine.axis))(scaled)


def clip_into_quantize(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Quantize) or not isinstance(clip := node.inputs[0].op, Clip):
        return None
    affine = node.op.affine
    if affine.zero.ndim or (affine.scale <= 0).any():
        return None
    if affine.scale.ndim and not {clip.low, clip.high} <= {0, None}:
        return None
    scalar = replace(node.op, affine=Affine.of(affine.scale.flat[0], affine.zero))
    low, high = (
        limit if bound is None else int(scalar.evaluate({}, [np.array(bound, f32)]))
        for bound, limit in zip((clip.low, clip.high), node.op.bounds)
    )
    limits = node.op.limits if (low, high) == node.op.bounds else (low, high)
    narrowed = replace(node.op, limits=limits)(*node.inputs[0].inputs)
    return narrowed.standing_for(node, node.inputs[0]) if low <= high else None


def contract(node: Node, uses: Uses) -> Node | None:
    """Spells out fused multiply-adds, so that the reference and every target round alike."""
    if node.dtype != f32:
        return None
    for a, b in match.either_order(node, "add"):
        if (factors := match.call(a, "mul")) and uses[a] == 1:
            return build.apply("fma", *factors, b).standing_for(node, a)
        if isinstance(a.op, Dequantize) and a.inputs[0].value is None:
            scale, zero = a.op.affine.aligned(a.rank)
            steps = build.cast(a.inputs[0], i32)
            steps = build.sub(steps, zero) if zero.any() else steps
            return build.apply("fma", Cast(f32)(steps), scale, b)
    return None


REALIZE: list[Rule] = [integer_product, sink_dequantize, cancel_round_trip, merge_movement]
FOLD_SCALES: list[Rule] = [clip_into_quantize, fold_factor, fold_quantize_scale]
