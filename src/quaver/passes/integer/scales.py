"""Folds scales into their neighbours, until an epilogue is one fma, a clamp and a conversion."""

from dataclasses import replace

import numpy as np

from quaver.ir import Array, Node
from quaver.ir.rewrite import Rule, Uses
from quaver.ir.types import f32, f64, i32
from quaver.ops import (
    Affine,
    Cast,
    Clip,
    Dequantize,
    DequantizeRows,
    Elementwise,
    Quantize,
    Rounding,
    build,
)
from quaver.ops.interpreter import evaluate
from quaver.ops.quantized import Requantize
from quaver.passes import match
from quaver.passes.exactness import Exact
from quaver.passes.integer import axes
from quaver.passes.integer.regions import in_epilogue

_SMALL = 1 << 16  # elements; an 8-bit constant larger than this stays 8-bit


def _times(value: Array, factor: Array) -> Array | None:
    """The product with one rounding, unless that leaves float32's normal range."""
    exact = np.asarray(value.astype(f64) * factor)
    sizes = np.abs(exact[np.isfinite(value) & (exact != 0)])
    return exact.astype(f32) if ((sizes > 2.0**-126) & (sizes < 2.0**127)).all() else None


def _scaled(node: Node, factor: Array, uses: Uses) -> Node | None:
    """`node * factor`, if constants inside the node can take the factor at no cost."""
    if node.value is not None:
        value = _times(node.value, factor)
        small = value is not None and value.size <= max(_SMALL, node.value.size)
        return build.constant(value) if value is not None and small else None
    if isinstance(node.op, Dequantize):
        return _scaled_dequantize(node, node.op.affine, factor)
    if uses[node] > 1:
        return None
    if found := match.with_constant(node, "mul"):
        constant = _scaled(node.inputs[1], factor, uses)
        return constant and build.mul(found[0], constant).standing_for(node)
    if isinstance(node.op, Clip) and (factor > 0).all():
        inner = _scaled(node.inputs[0], factor, uses)
        return inner and _scaled_clip(node.op, inner, factor).standing_for(node)
    functions = ("add", "sub", "min", "max") if (factor > 0).all() else ("add", "sub")
    if isinstance(node.op, Elementwise) and node.op.function in functions:
        operands = node.inputs
        a = _scaled(operands[0], factor, uses)
        b = a and _scaled(operands[1], factor, uses)
        return a and b and node.with_inputs(a, b)
    return None


def _scaled_dequantize(node: Node, affine: Affine, factor: Array) -> Node | None:
    factor = factor.reshape(()) if factor.size == 1 else factor
    if factor.ndim > node.rank:
        return None
    if any(n not in (1, size) for n, size in zip(factor.shape[::-1], node.shape[::-1])):
        return None
    scale, zero = affine.aligned(node.rank)
    product = _times(scale, factor)
    scaled = None if product is None else axes.as_affine(product, zero, node.rank)
    return Dequantize(scaled)(*node.inputs, sources=node.sources) if scaled else None


def _scaled_clip(clip: Clip, x: Node, factor: Array) -> Node:
    low, high = (
        None if bound is None else axes.compact(np.asarray(np.float32(bound) * factor, f32))
        for bound in (clip.low, clip.high)
    )
    below, above = (None if b is None or b.size > 1 else b.item() for b in (low, high))
    if low is not None and low.size > 1:
        x = build.apply("max", low, x)
    if below is not None or above is not None:
        x = Clip(below, above)(x)
    return build.apply("min", high, x) if high is not None and high.size > 1 else x


def fold_factor(node: Node, uses: Uses) -> Node | None:
    if node.dtype != f32 or isinstance(node.op, Exact):
        return None
    found = match.with_constant(node, "mul")
    if found and found[1].size == max(found[1].shape, default=1) and np.isfinite(found[1]).all():
        scaled = _scaled(*found, uses)
        return scaled if scaled and scaled.shape == node.shape else None
    return None


def scale_into_dequantize(node: Node, uses: Uses) -> Node | None:
    direct = node.inputs and isinstance(node.inputs[0].op, Dequantize)
    return fold_factor(node, uses) if direct else None


def fold_small_dequantize(node: Node, uses: Uses) -> Node | None:
    """A quantized bias or gain becomes floats. Only a product's weights have to stay integers."""
    if not any(match.call(node, function) for function in ("add", "sub", "mul", "max", "min")):
        return None

    def folded(x: Node) -> Node:
        dequantizes = isinstance(x.op, Dequantize | DequantizeRows)
        if not dequantizes or any(operand.value is None for operand in x.inputs):
            return x
        small = isinstance(x.type.size, int) and x.type.size <= _SMALL
        return build.constant(evaluate([x], {}, {})[0]) if small else x

    a, b = map(folded, node.inputs)
    if (a, b) == node.inputs:
        return None
    if a.value is not None and b.value is None and not match.call(node, "sub"):
        a, b = b, a  # the other rules look for a constant on the right
    return node.with_inputs(a, b)


def fold_quantize_scale(node: Node, uses: Uses) -> Node | None:
    """Replaces the division by a multiplication, which earlier constants absorb if they can."""
    if not isinstance(node.op, Quantize) or (node.op.affine.scale == 1).all():
        return None
    (x,), affine = node.inputs, node.op.affine
    inverse = np.asarray(1 / affine.aligned(node.rank)[0].astype(f64))
    if not np.isfinite(inverse).all() or (factor := _times(np.ones((), f32), inverse)) is None:
        return None
    scaled = _scaled(x, inverse, uses)
    if not scaled and in_epilogue(x):
        scaled = build.mul(x, factor)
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


def fixed_point(node: Node, uses: Uses) -> Node | None:
    """Relay's rounding modes come with Relay's arithmetic. A bias in whole steps joins the zero."""
    if not isinstance(node.op, Quantize) or node.op.rounding == Rounding.EVEN:
        return None
    x, bias = match.with_constant(node.inputs[0], "add") or (node.inputs[0], np.zeros((), f32))
    if not isinstance(x.op, Dequantize) or node.op.affine.axis is not None:
        return None
    scale, zero = x.op.affine.aligned(x.rank)
    steps = np.rint(bias.astype(f64) / scale)
    if not (np.abs(steps) < 2**29).all() or not np.allclose(steps * scale, bias, 2e-7, 0):
        return None
    source = axes.as_affine(scale, zero - steps.astype(i32), x.rank)
    op = source and Requantize(source, node.op)
    return op(*x.inputs).standing_for(node, node.inputs[0]) if op and op.fits() else None


def contract(node: Node, uses: Uses) -> Node | None:
    """Spells out fused multiply-adds, so that the reference and every target round alike."""
    if node.dtype != f32 or isinstance(node.op, Exact):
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


FOLD_SCALES: list[Rule] = [
    fold_small_dequantize,
    clip_into_quantize,
    fold_factor,
    fixed_point,
    fold_quantize_scale,
]
