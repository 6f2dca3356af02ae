"""Undoes `to_integer` as far as other runtimes need: back to products of dequantized operands.

The scales stay folded. An activation is dequantized with scale 1, the weights carry the whole
multiplier, and the result is quantized with scale 1: the same arithmetic, in the usual QDQ shape.
"""

from dataclasses import replace

import numpy as np

from quaver.formats.onnx.export.channels_first import subsampled
from quaver.ir import Graph, Node, dims
from quaver.ir.rewrite import Uses, rewrite, transform
from quaver.ir.types import f32, i32, u8
from quaver.ops import (
    Affine,
    Cast,
    Conv,
    Dequantize,
    MatMul,
    Pool,
    Quantize,
    Reduce,
    Window,
    build,
)
from quaver.ops.products import is_narrow
from quaver.ops.quantized import SumGuard
from quaver.passes import match
from quaver.passes.algebra import constant_to_the_right, drop_neutral, merge_constants
from quaver.passes.folding import fold_constants
from quaver.passes.integer import axes
from quaver.passes.integer.scales import clip_into_quantize, scale_into_dequantize


def lift(graph: Graph) -> Graph:
    common = [fold_constants, constant_to_the_right, drop_neutral]
    graph = rewrite(
        graph, [*common, _drop_guard, _expand_fma, _as_dequantize, scale_into_dequantize]
    )
    return rewrite(graph, [*common, _lift_product, _lift_sum, merge_constants])


def _drop_guard(node: Node, uses: Uses) -> Node | None:
    return node.inputs[0] if isinstance(node.op, SumGuard) else None


def _expand_fma(node: Node, uses: Uses) -> Node | None:
    operands = match.call(node, "fma")
    return build.add(build.mul(*operands[:2]), operands[2]) if operands else None


def _uncentred(x: Node) -> Node | None:
    """Reads `int32(q) - zero` as q dequantized with scale 1."""
    x, zero = match.with_constant(x, "sub") or (x, np.zeros((), i32))
    if not isinstance(x.op, Cast) or x.dtype != i32 or not is_narrow(x.inputs[0].dtype):
        return None
    affine = axes.as_affine(np.ones((), f32), zero, x.rank)
    return Dequantize(affine)(*x.inputs) if affine else None


def _as_dequantize(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Cast) or node.dtype != f32 or node.inputs[0].dtype != i32:
        return None
    (x,) = node.inputs
    is_sum = isinstance(x.op, MatMul | Conv | Pool | Reduce)
    return Dequantize(Affine.of(1))(x) if is_sum else _uncentred(x)


def _lift_product(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Dequantize) or node.op.affine.zero.any():
        return None
    (sums,), affine = node.inputs, node.op.affine
    if not isinstance(sums.op, MatMul | Conv) or not is_narrow(sums.inputs[0].dtype):
        return None
    left, right = sums.inputs
    scale, after = np.ones((), f32), affine.aligned(node.rank)[0]
    if right.value is not None and affine.axis in (None, node.rank - 1):
        # Runtimes expect positive scales, so a sign stays outside.
        scale, after = np.where(affine.scale == 0, scale, np.abs(affine.scale)), np.sign(after)
    axis = 0 if isinstance(sums.op, Conv) else right.rank - 1
    x = Dequantize(Affine.of(1, sums.op.left_zero))(left)
    weights = Dequantize(Affine.of(scale, sums.op.right_zero, axis))(right)
    product = replace(sums.op, left_zero=0, right_zero=0)(x, weights, sources=sums.sources)
    return build.mul(product, after)


def _lift_sum(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Dequantize) or node.op.affine.zero.any():
        return None
    (sums,) = node.inputs
    if not isinstance(sums.op, Pool | Reduce) or sums.op.kind != "sum":
        return None
    if not (x := _uncentred(sums.inputs[0])):
        return None
    scale = node.op.affine.aligned(node.rank)[0]
    if isinstance(sums.op, Reduce):
        count = dims.product(x.shape[axis] for axis in sums.op.axes)
        if isinstance(count, int):
            return build.mul(replace(sums.op, kind="mean")(x, sources=sums.sources), scale * count)
    return build.mul(sums.with_inputs(x), scale)


def _bound_after_quantize(node: Node, uses: Uses) -> Node | None:
    """A smoothed ReLU6 has a bound for each channel; it must not part a conv and its quantize."""
    if not isinstance(node.op, Quantize) or node.dtype != u8 or (node.op.affine.scale <= 0).any():
        return None
    for function in ("min", "max"):
        if found := match.with_constant(node.inputs[0], function):
            bound = node.op.evaluate({}, [axes.with_rank(found[1], node.rank)])
            return build.apply(function, node.with_inputs(found[0]), bound)
    return None


def close_products(graph: Graph) -> Graph:
    return rewrite(graph, [_scale_into_quantize, _bound_after_quantize, clip_into_quantize])


def products_as_matmul(graph: Graph) -> Graph:
    """Writes a quantized 1x1 convolution as a matrix product, if no quantize follows it.

    ONNX Runtime runs a convolution on integers only if its result is quantized at once. One that
    feeds a residual sum is not. It has no such condition for a matrix product.
    """

    def as_matmul(original: Node, node: Node) -> Node | None:
        if not isinstance(node.op, Conv) or node.op.groups > 1:
            return None
        window, (x, filters) = node.op.window, node.inputs
        if {*window.size, *window.spread} != {1} or {*window.before, *window.after} != {0}:
            return None
        if not all(isinstance(operand.op, Dequantize) for operand in node.inputs):
            return None
        # Even if it stays a convolution: OpenVINO moves such a stride upstream, and can lose it.
        x = subsampled(x, window.stride, node.shape)
        if is_closed(graph, original):
            return Conv(Window.of(window.size))(x, filters, sources=node.sources)
        matrix = build.reshape(filters, (filters.shape[0], filters.shape[-1]))
        return MatMul()(x, build.transpose(matrix, (1, 0)), sources=node.sources)

    return transform(graph, as_matmul)


def is_closed(graph: Graph, node: Node) -> bool:
    """Whether only a bias lies between the node and a quantize."""
    users = graph.users[node]
    if len(users) == 1 and match.with_constant(users[0], "add"):
        users = graph.users[users[0]]
    return len(users) == 1 and isinstance(users[0].op, Quantize)


def tidy_for_fusion(graph: Graph) -> Graph:
    graph = rewrite(graph, [merge_constants, drop_neutral, _scale_into_quantize])
    return rewrite(graph, [_separate_requantize, _separate_channel_scales])


def _scale_into_quantize(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Quantize) or not (
        found := match.with_constant(node.inputs[0], "mul")
    ):
        return None
    x, factor = found
    if factor.size > 1 or not 2.0**-60 < factor.item() < 2.0**60:
        return None
    affine = node.op.affine
    return replace(
        node.op, affine=Affine.of(affine.scale / factor.item(), affine.zero, affine.axis)
    )(x)


def _with_unit_scale(node: Node, affine: Affine) -> Node:
    steps = Dequantize(Affine.of(1, affine.zero, affine.axis))(*node.inputs, sources=node.sources)
    return build.mul(steps, affine.aligned(node.rank)[0])


def _separate_requantize(node: Node, uses: Uses) -> Node | None:
    """ONNX Runtime merges two QDQ pairs in a row, and takes each pair to have one scale."""
    if isinstance(node.op, Quantize) and isinstance(inner := node.inputs[0].op, Dequantize):
        return node.op(_with_unit_scale(node.inputs[0], inner.affine))
    return None


def _separate_channel_scales(node: Node, uses: Uses) -> Node | None:
    """Runtimes take a scale for each channel on weights only, or are slow with one elsewhere."""
    if not isinstance(node.op, Dequantize) or not node.op.affine.scale.ndim:
        return None
    (x,) = node.inputs
    is_activation = x.value is None and is_narrow(x.dtype)
    return _with_unit_scale(node, node.op.affine) if is_activation else None
