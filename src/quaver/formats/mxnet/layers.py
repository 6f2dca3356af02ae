"""Converters for convolution, pooling, dense layers, normalisation and activations."""

from dataclasses import replace

from quaver.errors import ModelError
from quaver.formats import composites
from quaver.formats.mxnet.registry import converts
from quaver.formats.mxnet.symbol import Layer
from quaver.ir import Node, dims
from quaver.ops import Clip, Conv, MatMul, Pool, Softmax, Window, build


def is_channels_last(layer: Layer) -> bool:
    return layer.choice("layout", "NCHW", "NCW", "NCDHW", "NHWC", "NWC", "NDHWC").endswith("C")


def _window(layer: Layer) -> Window:
    size, stride, dilation, pad = map(layer.integers, ("kernel", "stride", "dilate", "pad"))
    if not size or any(len(field) not in (0, len(size)) for field in (stride, dilation, pad)):
        raise ModelError("its kernel, stride, dilation and padding differ in length")
    if min(size + stride + dilation) < 1 or min(pad, default=0) < 0:
        raise ModelError("its kernel, stride, dilation or padding is out of range")
    return Window.of(size, stride, dilation, pad, pad)


def _biased(layer: Layer, x: Node, bias: Node | None) -> Node:
    if layer.flag("no_bias"):
        return x
    if bias is None or bias.shape != x.shape[-1:]:
        raise ModelError(f"it needs a bias of {x.shape[-1]} values")
    return build.add(x, bias)


@converts("Convolution", "Convolution_v1")
def convolution(layer: Layer, x: Node, filters: Node, bias: Node | None = None) -> Node:
    if filters.shape[:1] != (layer.integer("num_filter"),):
        raise ModelError(f"num_filter does not fit its weights, {filters.type}")
    conv = Conv(_window(layer), layer.integer("num_group", 1))
    if is_channels_last(layer):
        return _biased(layer, conv(x, filters), bias)
    result = conv(build.channels_last(x), build.channels_last(filters))
    return build.channels_first(_biased(layer, result, bias))


@converts("FullyConnected")
def dense(layer: Layer, x: Node, weights: Node, bias: Node | None = None) -> Node:
    if weights.rank != 2 or weights.shape[0] != layer.integer("num_hidden"):
        raise ModelError(f"num_hidden does not fit its weights, {weights.type}")
    rows = flatten(layer, x) if layer.flag("flatten", True) else x
    return _biased(layer, MatMul()(rows, build.transpose(weights, (1, 0))), bias)


@converts("Flatten", "flatten")
def flatten(layer: Layer, x: Node) -> Node:
    return build.reshape(x, (*x.shape[:1], dims.product(x.shape[1:])))


@converts("Pooling", "Pooling_v1")
def pooling(layer: Layer, x: Node) -> Node:
    if is_channels_last(layer):
        return _pooled(layer, x)
    return build.channels_first(_pooled(layer, build.channels_last(x)))


def _pooled(layer: Layer, x: Node) -> Node:
    kind, image = layer.choice("pool_type", "max", "avg", "sum"), x.shape[1:-1]
    if layer.flag("global_pool"):
        return build.reduce("mean" if kind == "avg" else kind, x, range(1, x.rank - 1))
    given = window = _window(layer)
    if len(image) != len(given.size):
        raise ModelError(f"its kernel {given.size} does not fit an image of {len(image)} axes")
    # "full" pads on to a last, partial window. Unlike ONNX, it keeps one that holds only padding.
    beyond = tuple(
        (size - length - 2 * pad) % stride if isinstance(length, int) else stride - 1
        for length, size, pad, stride in zip(image, given.size, given.after, given.stride)
    )
    if layer.choice("pooling_convention", "valid", "full") == "full":
        window = replace(given, after=tuple(pad + more for pad, more in zip(given.after, beyond)))
    if kind != "avg":
        return Pool(kind, window)(x)
    counts = composites.tap_counts(x, given, window, layer.flag("count_include_pad", True))
    return build.div(Pool("sum", window)(x), counts)


def _along(vector: Node, x: Node, axis: int) -> Node:
    """Shapes one value for each entry of `axis`, so that it broadcasts against `x`."""
    return build.along(build.reshape(vector, [vector.type.size]), axis, x.rank)


@converts("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(layer: Layer, x: Node, gain: Node, shift: Node, mean: Node, variance: Node) -> Node:
    axis, epsilon = layer.integer("axis", 1), layer.number("eps", 1e-3)
    shift, mean, variance = (_along(vector, x, axis) for vector in (shift, mean, variance))
    factor = 1.0 if layer.flag("fix_gamma", True) else _along(gain, x, axis)
    return composites.batch_norm(x, factor, shift, mean, variance, epsilon)


@converts("L2Normalization")
def l2_norm(layer: Layer, x: Node) -> Node:
    modes = {"instance": range(1, x.rank), "channel": range(1, 2), "spatial": range(2, x.rank)}
    squares = build.reduce("sum", build.mul(x, x), modes[layer.choice("mode", *modes)])
    return build.div(x, composites.deviation(squares, layer.number("eps", 1e-10)))


@converts("Activation")
def activation(layer: Layer, x: Node) -> Node:
    match layer.choice("act_type", "relu", "sigmoid", "tanh", "softrelu", "softsign"):
        case "relu":
            return relu(layer, x)
        case "softrelu":
            return composites.softplus(x)
        case "softsign":
            return composites.softsign(x)
        case function:
            return build.apply(function, x)


@converts("relu", "_npx_relu")
def relu(layer: Layer, x: Node) -> Node:
    return Clip(0.0, None)(x)


@converts("LeakyReLU")
def leaky_relu(layer: Layer, x: Node, slopes: Node | None = None) -> Node:
    slope = layer.number("slope", 0.25)
    match layer.choice("act_type", "leaky", "prelu", "elu", "gelu"):
        case "gelu":
            return build.apply("gelu", x)
        case "leaky":
            return composites.leaky_relu(x, slope)
        case "elu":
            return composites.elu(x, slope)
        case _:
            if slopes is None:
                raise ModelError("its slopes are missing")
            return composites.leaky_relu(x, _along(slopes, x, 1) if slopes.rank == 1 else slopes)


@converts("softmax")
def softmax(layer: Layer, x: Node) -> Node:
    scaled = build.div(x, layer.number("temperature")) if layer.has("temperature") else x
    return composites.softmax(scaled, layer.integer("axis", -1))


@converts("SoftmaxOutput", "Softmax", "SoftmaxActivation")
def softmax_output(layer: Layer, x: Node) -> Node:
    if layer.flag("multi_output") or layer.choice("mode", "instance", "channel") == "channel":
        return composites.softmax(x, 1)
    # MXNet documents SoftmaxActivation as covering a whole sample, but computes the last axis.
    by_row = layer.flag("preserve_shape") or layer.op == "SoftmaxActivation"
    return build.reshape(Softmax()(x if by_row else flatten(layer, x)), x.shape)
