"""Arranges a lifted graph so that ONNX Runtime and OpenVINO fuse each product with its scales."""

from dataclasses import replace

from quaver.formats.onnx.export.windows import subsampled
from quaver.ir import Graph, Node
from quaver.ir.rewrite import Uses, rewrite, transform
from quaver.ir.types import u8
from quaver.ops import (
    Affine,
    Conv,
    Dequantize,
    MatMul,
    Quantize,
    Window,
    build,
)
from quaver.ops.products import is_narrow
from quaver.passes import match
from quaver.passes.integer import axes
from quaver.passes.integer.scales import clip_into_quantize
from quaver.passes.simplify.algebra import drop_neutral, merge_constants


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
    feeds a residual sum is not. It has no such condition for a matrix product. One whose pixels
    have scales of their own is still on integers here, and ConvInteger is slower than float.
    """

    def as_matmul(original: Node, node: Node) -> Node | None:
        if not isinstance(node.op, Conv) or node.op.groups > 1:
            return None
        window, (x, filters) = node.op.window, node.inputs
        if set(window.size) != {1} or window.is_spread or window.is_padded:
            return None
        is_integer = x.dtype.itemsize == filters.dtype.itemsize == 1
        if not is_integer and not all(isinstance(each.op, Dequantize) for each in node.inputs):
            return None
        # Even if it stays a convolution: OpenVINO moves such a stride upstream, and can lose it.
        x = subsampled(x, window.stride, node.shape)
        if not is_integer and is_closed(graph, original):
            return Conv(Window.of(window.size))(x, filters, sources=node.sources)
        matrix = build.reshape(filters, (filters.shape[0], filters.shape[-1]))
        product = MatMul(node.op.left_zero, node.op.right_zero)
        return product(x, build.transpose(matrix, (1, 0)), sources=node.sources)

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
    if not isinstance(node.op, Quantize):
        return None
    if not (found := match.with_constant(node.inputs[0], "mul")):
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
