"""Converters for products, convolution, pooling and normalisation."""

from collections.abc import Sequence
from dataclasses import replace

from quaver.errors import ModelError
from quaver.formats.onnx.registry import Call, converts
from quaver.ir import Dim, Node, Shape, dims
from quaver.ops import Conv, LayerNorm, MatMul, Pad, Pool, Softmax, Window, build

Ints = Sequence[int] | None


@converts("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
    product = MatMul()(build.with_rank(a, 2), build.reshape(b, (*b.shape, 1)) if b.rank == 1 else b)
    *batch, rows, columns = product.shape
    return build.reshape(product, batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


@converts("Gemm")
def gemm(
    call: Call,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a = build.transpose(a, (1, 0)) if transA else a
    b = build.transpose(b, (1, 0)) if transB else b
    product = MatMul()(a, b) if alpha == 1 else build.mul(MatMul()(a, b), alpha)
    return product if c is None else build.add(product, c if beta == 1 else build.mul(c, beta))


def sliding_window(
    image: Shape, size: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> Window:
    window = Window.of(
        size, strides, dilations, pads and pads[: len(size)], pads and pads[len(size) :]
    )
    if auto_pad in ("NOTSET", "VALID"):
        return window
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"auto_pad {auto_pad!r} is unknown")
    totals = [
        dims.maximum((dims.ceildiv(length, stride) - 1) * stride + reach - length, 0)
        for length, stride, reach in zip(image, window.stride, window.reach)
    ]
    less, more = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
    before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return replace(window, before=before, after=after)


def static_sizes(shape: Sequence[Dim], what: str) -> list[int]:
    if dims.symbols_in(shape):
        raise ModelError(f"its {what} must have a fixed size; pin it with `shapes`")
    return [size for size in shape if isinstance(size, int)]


@converts("Conv")
def conv(
    call: Call,
    x: Node,
    filters: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    size = static_sizes(filters.shape[2:], "filters")
    window = sliding_window(x.shape[2:], size, strides, dilations, pads, auto_pad)
    result = Conv(window, group)(build.channels_last(x), build.channels_last(filters))
    return build.channels_first(result if bias is None else build.add(result, bias))


def _rounded_up(window: Window, image: Shape) -> Window:
    """Extends the trailing padding to a last, partial window, if that starts inside the image."""
    after = []
    for axis, length in enumerate(image):
        stride, reach, start = window.stride[axis], window.reach[axis], window.before[axis] + length
        last = dims.ceildiv(start + window.after[axis] - reach, stride)
        last = dims.minimum(last, (start - 1) // stride)
        after.append(last * stride + reach - start)
    return replace(window, after=tuple(after))


@converts("MaxPool", "AveragePool")
def pool(
    call: Call,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Node:
    image = x.shape[2:]
    given = sliding_window(image, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded_up(given, image) if ceil_mode else given
    x = build.channels_last(x)
    if call.operator == "MaxPool":
        return build.channels_first(Pool("max", window)(x))
    sums = Pool("sum", window)(x)
    if not ceil_mode and (count_include_pad or {*window.before, *window.after} == {0}):
        return build.channels_first(build.div(sums, len(window.taps)))
    counted = build.broadcast(build.constant(1, x.dtype), (1, *image, 1))
    if count_include_pad:
        counted = Pad(((0, 0), *zip(given.before, given.after), (0, 0)), 1)(counted)
        beyond = tuple(a - b for a, b in zip(window.after, given.after))
        window = replace(window, before=(0,) * len(image), after=beyond)
    return build.channels_first(build.div(sums, Pool("sum", window)(counted)))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Node) -> Node:
    return build.reduce("max" if "Max" in call.operator else "mean", x, range(2, x.rank))


@converts("BatchNormalization")
def batch_norm(
    call: Call,
    x: Node,
    gain: Node,
    shift: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Node:
    if training_mode or not spatial:
        raise ModelError("only the inference mode is supported; export the model in eval mode")
    factor = build.div(gain, build.apply("sqrt", build.add(variance, epsilon)))
    offset = build.sub(shift, build.mul(mean, factor))
    per_channel = (*gain.shape, *[1] * (x.rank - 2))
    return build.add(
        build.mul(x, build.reshape(factor, per_channel)), build.reshape(offset, per_channel)
    )


def _rows_from(x: Node, axis: int) -> Node:
    """Merges the axes from `axis` on into the last one."""
    return build.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))


@converts("LayerNormalization")
def layer_norm(
    call: Call,
    x: Node,
    gain: Node,
    shift: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    rows = _rows_from(x, build.axis_index(axis, x.rank))
    result = build.mul(build.reshape(LayerNorm(epsilon)(rows), x.shape), gain)
    return result if shift is None else build.add(result, shift)


@converts("Softmax")
def softmax(call: Call, x: Node, *, axis: int | None = None) -> Node:
    if call.opset < 13:
        rows = _rows_from(x, build.axis_index(1 if axis is None else axis, x.rank))
        return build.reshape(Softmax()(rows), x.shape)
    axis = -1 if axis is None else axis
    return build.move_axis(Softmax()(build.move_axis(x, axis, -1)), -1, axis)
