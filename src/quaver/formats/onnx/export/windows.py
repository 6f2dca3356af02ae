"""Convolutions and pools as ONNX's own operators, each between a pair of transposes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quaver.errors import ModelError
from quaver.ir import Checks, Dim, Node, Op, Shape, TensorType, Types, dims
from quaver.ir.rewrite import Uses
from quaver.ir.types import f32
from quaver.ops import Conv, Pad, Pool, Slice, Window, build
from quaver.ops.products import is_narrow
from quaver.ops.window import identity_of


@dataclass(frozen=True, eq=False)
class Standard(Op):
    """An ONNX operator, in a graph that is on its way out."""

    operator: str
    settings: tuple[tuple[str, Any], ...]
    result: TensorType

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        return self.result


def standard(operator: str, like: Node, *operands: Node, **settings: Any) -> Node:
    return Standard(operator, tuple(settings.items()), like.type)(*operands)


def _on_images(operator: str, like: Node, x: Node, *others: Node, **settings: Any) -> Node:
    first = build.channels_first
    return build.channels_last(standard(operator, first(like), first(x), *others, **settings))


def windowed(node: Node, uses: Uses) -> Node | None:
    if isinstance(node.op, Pool):
        return _pool(node, node.op)
    if not isinstance(node.op, Conv):
        return None
    op, spread = node.op, node.op.window.is_spread
    if node.dtype.kind != "f" and (spread or any(x.dtype.itemsize > 1 for x in node.inputs)):
        # ONNX convolves only 8-bit integers, and does not transpose those.
        zeros = (op.left_zero, op.right_zero)
        real = (build.sub(build.cast(x, f32), zero) for x, zero in zip(node.inputs, zeros))
        total = replace(op, left_zero=0, right_zero=0)(*real)
        return build.cast(build.apply("round", total), node.dtype)
    return _transposed(node, op) if spread else convolution(node, op)


def subsampled(x: Node, strides: tuple[int, ...], shape: Shape) -> Node:
    for axis, stride in enumerate(strides, 1):
        x = x if stride == 1 else Slice(axis, 0, shape[axis], stride)(x)
    return x


def _cropped(x: Node, before: list[Dim], after: list[Dim]) -> Node:
    for axis, (first, last) in enumerate(zip(before, after), 1):
        x = Slice(axis, first, x.shape[axis] - first - last)(x)
    return x


def _resized(x: Node, before: tuple[Dim, ...], after: tuple[Dim, ...], fill: float) -> Node:
    """Pads the image's sides, or crops those with a negative width."""
    widths = [(dims.maximum(a, 0), dims.maximum(b, 0)) for a, b in zip(before, after)]
    padded = Pad(((0, 0), *widths, (0, 0)), fill)(x)
    return _cropped(padded, *([dims.maximum(-n, 0) for n in side] for side in (before, after)))


def _geometry(x: Node, window: Window, fill: float, is_pool: bool) -> tuple[Node, dict[str, Any]]:
    """The attributes; padding that they cannot hold is applied to `x`."""
    pads = (*window.before, *window.after)
    most = [size - 1 if is_pool else dims.LARGEST_SIZE for size in window.size * 2]
    if not all(isinstance(n, int) and 0 <= n <= limit for n, limit in zip(pads, most)):
        x, pads = _resized(x, window.before, window.after, fill), (0,) * len(pads)
    return x, {"kernel_shape": window.size, "strides": window.stride, "pads": pads}


def convolution(node: Node, op: Conv, *bias: Node) -> Node:
    x, settings = _geometry(node.inputs[0], op.window, op.left_zero, is_pool=False)
    settings |= {"dilations": op.window.dilation, "group": op.groups}
    filters = build.channels_first(node.inputs[1])
    if not is_narrow(x.dtype):
        return _on_images("Conv", node, x, filters, *bias, **settings)
    zeros = build.constant(op.left_zero, x.dtype), build.constant(op.right_zero, filters.dtype)
    return _on_images("ConvInteger", node, x, filters, *zeros, **settings)


def _transposed(node: Node, op: Conv) -> Node:
    (x, filters), window, groups = node.inputs, op.window, op.groups
    outputs, *size, channels = filters.shape
    for axis, taps in enumerate(size, 1):
        filters = Slice(axis, taps - 1, taps, -1)(filters)
    filters = build.reshape(filters, (groups, outputs // groups, *size, channels))
    filters = build.move_axis(filters, -1, 1)
    filters = build.reshape(filters, (groups * channels, outputs // groups, *size))
    # With this padding every tap meets every pixel, which is ONNX's transposed form unpadded.
    whole = tuple(reach - 1 for reach in window.reach)
    crops = [n - w for side in (window.before, window.after) for n, w in zip(whole * 2, side)]
    pads = tuple(n if isinstance(n, int) and n > 0 else 0 for n in crops)
    before, after = (tuple(w - n for w, n in zip(whole, pads[at:])) for at in (0, len(size)))
    kept = replace(window, before=before, after=after, stride=(1,) * len(size))
    like = replace(op, window=kept)(*node.inputs)
    settings = {"strides": window.spread, "dilations": window.dilation, "pads": pads}
    result = _on_images("ConvTranspose", like, x, filters, group=groups, **settings)
    rest = tuple(pad - crop for pad, crop in zip(pads, crops))
    result = _resized(result, rest[: len(size)], rest[len(size) :], 0)
    return subsampled(result, window.stride, node.shape)


def _pool(node: Node, op: Pool) -> Node:
    (x,), window = node.inputs, op.window
    if node.dtype.kind != "f" and (op.kind == "sum" or node.dtype.itemsize > 1):
        return build.cast(build.apply("round", op(build.cast(x, f32))), node.dtype)
    if op.kind == "sum" and {*window.dilation, *window.spread} != {1}:
        if not isinstance(channels := x.shape[-1], int):
            raise ModelError(
                f"{node.label}: to export a dilated pool, pin the size {channels} with `shapes`"
            )
        ones = build.constant(np.ones((channels, *window.size, 1), x.dtype))
        return Conv(window, channels)(x, ones)
    x, settings = _geometry(x, window, identity_of(op.kind, x.dtype), is_pool=True)
    if op.kind == "max":
        return _on_images("MaxPool", node, x, dilations=window.dilation, **settings)
    means = _on_images("AveragePool", node, x, count_include_pad=1, **settings)
    return build.mul(means, len(window.taps))
