"""Converters for arithmetic and for operators that rearrange a tensor."""

import functools

from quaver.errors import ModelError
from quaver.formats.mxnet.registry import converts
from quaver.formats.mxnet.symbol import Layer
from quaver.ir import Dim, Node, Shape, dims
from quaver.ops import Clip, Pad, Slice, build

_BINARY = {
    name: function
    for function, names in {
        "add": "elemwise_add broadcast_add broadcast_plus _Plus _plus _add _npi_add",
        "sub": "elemwise_sub broadcast_sub broadcast_minus _Minus _minus _sub",
        "mul": "elemwise_mul broadcast_mul _Mul _mul",
        "div": "elemwise_div broadcast_div _Div _div",
        "max": "broadcast_maximum _maximum _Maximum",
        "min": "broadcast_minimum _minimum _Minimum",
    }.items()
    for name in names.split()
}
_WITH_SCALAR = {
    name: function
    for word, function in {"plus": "add", "minus": "sub", "mul": "mul", "div": "div"}.items()
    for name in (f"_{word}_scalar", f"_{word.title()}Scalar")
}
_FROM_SCALAR = {"_rminus_scalar": "sub", "_rdiv_scalar": "div"}


@converts("Dropout", "_copy", "identity", "BlockGrad", "LinearRegressionOutput")
def identity(layer: Layer, x: Node) -> Node:
    layer.choice("mode", "training")  # the other mode drops values at inference too
    return x


@converts("Cast", "cast", "amp_cast")
def cast(layer: Layer, x: Node) -> Node:
    layer.choice("dtype", "float32", "float16", "float64")  # all floats are imported as float32
    return x


@converts("abs", "exp", "log", "sigmoid", "sqrt", "tanh")
def unary(layer: Layer, x: Node) -> Node:
    return build.apply(layer.op, x)


@converts(*_BINARY)
def binary(layer: Layer, a: Node, b: Node) -> Node:
    return build.apply(_BINARY[layer.op], a, b)


@converts(*_WITH_SCALAR)
def with_scalar(layer: Layer, x: Node) -> Node:
    return build.apply(_WITH_SCALAR[layer.op], x, layer.number("scalar"))


@converts(*_FROM_SCALAR)
def from_scalar(layer: Layer, x: Node) -> Node:
    return build.apply(_FROM_SCALAR[layer.op], layer.number("scalar"), x)


@converts("add_n", "ElementWiseSum")
def add_all(layer: Layer, first: Node, *rest: Node) -> Node:
    return functools.reduce(build.add, rest, first)


@converts("clip")
def clip(layer: Layer, x: Node) -> Node:
    return Clip(layer.number("a_min"), layer.number("a_max"))(x)


@converts("mean", "sum", "max", "min")
def reduce(layer: Layer, x: Node) -> Node:
    axes = [build.axis_index(axis, x.rank) for axis in layer.integers("axis")]
    if layer.flag("exclude") or not axes:
        axes = [axis for axis in range(x.rank) if axis not in axes]
    result = build.reduce(layer.op, x, axes, layer.flag("keepdims"))
    return build.with_rank(result, 1)  # MXNet has no scalars


@converts("Concat", "concat")
def concat(layer: Layer, first: Node, *rest: Node) -> Node:
    return build.concat([first, *rest], layer.integer("dim", 1))


@converts("transpose")
def transpose(layer: Layer, x: Node) -> Node:
    order = layer.integers("axes") or range(x.rank)[::-1]
    return build.transpose(x, [build.axis_index(axis, x.rank) for axis in order])


@converts("expand_dims")
def expand_dims(layer: Layer, x: Node) -> Node:
    return build.insert_axis(x, layer.integer("axis"))


@converts("slice_axis")
def slice_axis(layer: Layer, x: Node) -> Node:
    axis = build.axis_index(layer.integer("axis"), x.rank)

    def position(key: str) -> Dim:
        return layer.integer(key) + (x.shape[axis] if layer.integer(key) < 0 else 0)

    end = position("end") if layer.has("end") else x.shape[axis]
    return Slice(axis, position("begin"), end - position("begin"))(x)


@converts("Pad", "pad")
def pad(layer: Layer, x: Node) -> Node:
    layer.choice("mode", "constant")
    widths = layer.integers("pad_width")
    return Pad(tuple(zip(widths[::2], widths[1::2])), layer.number("constant_value", 0))(x)


@converts("Reshape", "reshape")
def reshape(layer: Layer, x: Node) -> Node:
    step = -1 if layer.flag("reverse") else 1
    shape = _decoded(layer.integers("shape")[::step], x.shape[::step])[::step]
    return build.reshape(x, _completed(shape, x.type.size))


def _decoded(codes: list[int], source: Shape) -> list[Dim]:
    """0 copies a size, -2 copies the rest, -3 merges two and -4 splits one; -1 is left in."""
    sizes = list(source)
    shape: list[Dim] = []
    while codes:
        code = codes.pop(0)
        count = {-2: len(sizes), -3: 2}.get(code, 1)
        used, sizes = sizes[:count], sizes[count:]
        if code < -4 or (code in (0, -3, -4) and len(used) < count):
            raise ModelError(f"the code {code} does not fit the shape {list(source)}")
        if code == -4:
            shape += _completed([*codes[:2]], used[0])
            del codes[:2]
        else:
            shape += {0: used, -2: used, -3: [dims.product(used)]}.get(code, [code])
    return shape


def _completed(shape: list[Dim], total: Dim) -> list[Dim]:
    """Works out the size given as -1."""
    known = dims.product(size for size in shape if size != -1)
    if shape.count(-1) > 1 or known == 0:
        raise ModelError(f"the shape {shape} is ambiguous")
    return [total // known if size == -1 else size for size in shape]
