"""Puts a graph in ONNX's layout, with each bias and gain inside the operator that takes it."""

import numpy as np

from quaver.formats.onnx.export.windows import Standard, convolution, standard, windowed
from quaver.ir import Array, Graph, Node, dims
from quaver.ir.rewrite import Uses, rewrite
from quaver.ir.types import f32, f64, i32
from quaver.ops import Affine, Conv, Dequantize, Gather, LayerNorm, build
from quaver.passes import match
from quaver.passes.integer.sinking import through_pad, through_views
from quaver.passes.simplify.algebra import drop_neutral
from quaver.passes.simplify.folding import fold_constants
from quaver.passes.simplify.layout import drop_idle_movement, merge_movement, sink_transpose

_LARGEST_BIAS = 2**30  # in steps; leaves half of int32 for the products


def _fold(node: Node, uses: Uses) -> Node | None:
    return None if isinstance(node.op, Standard) else fold_constants(node, uses)


def _sink(node: Node, uses: Uses) -> Node | None:
    """Runtimes gather a pixel's channels with one copy, and along the last axis one by one."""
    return None if isinstance(node.op, Gather) else sink_transpose(node, uses)


def to_channels_first(graph: Graph, keep_pairs: bool) -> Graph:
    """With `keep_pairs`, nothing comes between a quantize and its dequantize; biases stay float."""

    def dequantize_last(node: Node, uses: Uses) -> Node | None:
        sunk = through_views(node, uses) or through_pad(node, uses)
        return None if sunk and keep_pairs and node.inputs[0].inputs[0].value is None else sunk

    def conv_with_bias(node: Node, uses: Uses) -> Node | None:
        conv, bias = match.with_constant(node, "add") or (node, np.zeros(()))
        if conv is node or not isinstance(conv.op, Conv) or conv.dtype.kind != "f":
            return None
        if uses[conv] > 1 or not match.along_last_axis(bias) or conv.op.window.is_spread:
            return None
        x, filters = conv.inputs
        bias = np.resize(bias, dims.estimate(node.shape[-1]))
        vector = build.constant(bias)
        if not keep_pairs and isinstance(filters.op, Dequantize) and isinstance(x.op, Dequantize):
            if not (found := _integer_bias(x.op.affine, filters, bias)):
                return None
            filters, vector = found
        return convolution(conv.with_inputs(x, filters), conv.op, vector).standing_for(conv)

    tidying = [_fold, drop_idle_movement, merge_movement, drop_neutral]
    graph = rewrite(graph, [conv_with_bias, _layer_norm_with_gain])
    graph = rewrite(graph, [windowed, *tidying, _sink])
    return rewrite(graph, [*tidying, dequantize_last])


def _integer_bias(data: Affine, filters: Node, bias: Array) -> tuple[Node, Node] | None:
    """The filters, and the bias as int32 steps of the product's scale, if those are fine enough."""
    assert isinstance(filters.op, Dequantize)
    affine, values = filters.op.affine, filters.inputs[0].value
    if values is None or data.axis is not None or affine.axis not in (None, 0) or affine.zero.ndim:
        return None
    if not np.isfinite(bias).all() or (affine.scale <= 0).any() or data.scale <= 0:
        return None
    old = np.resize(affine.scale, len(bias))
    # A filter that is all but dead takes a coarser scale, so that its bias fits; a dead one, any.
    least = np.abs(bias) / data.scale / _LARGEST_BIAS
    dead = (values == affine.zero).reshape(len(bias), -1).all(1)
    scale = np.maximum(np.where(dead, np.minimum(old, 2.0**-10), old), least).astype(f32)
    steps = bias.astype(f64) / (scale * data.scale)
    if (np.abs(steps - np.rint(steps)) * scale * data.scale > 0.05).any():
        return None
    if (scale != old).any():
        ratio = (old / scale).reshape(-1, *[1] * (values.ndim - 1))
        values = (np.rint((values - affine.zero) * ratio) + affine.zero).astype(values.dtype)
        filters = Dequantize(Affine.of(scale, affine.zero, 0))(build.constant(values))
    integers = build.constant(np.rint(steps), i32)
    return filters, Dequantize(Affine.of(scale * data.scale, 0, 0))(integers)


def _layer_norm_with_gain(node: Node, uses: Uses) -> Node | None:
    scaled, shift = match.with_constant(node, "add") or (node, None)
    normal, gain = match.with_constant(scaled, "mul") or (scaled, None)
    if shift is None or gain is None or not isinstance(normal.op, LayerNorm):
        return None
    width = node.shape[-1]
    if not isinstance(width, int) or not all(map(match.along_last_axis, (gain, shift))):
        return None
    vectors = (build.constant(np.resize(vector, width)) for vector in (gain, shift))
    settings = {"axis": -1, "epsilon": normal.op.epsilon}
    return standard("LayerNormalization", node, *normal.inputs, *vectors, **settings)
