"""Converters for ONNX's elementwise operators and reductions."""

import functools
from collections.abc import Sequence

import onnx

from quaver.formats.onnx.registry import Call, converts, known_ints
from quaver.ir import Node
from quaver.ops import Clip, build

_DIRECT = {
    **{name: name.lower() for name in "Add Sub Mul Div Neg Abs Sign Sqrt Floor Ceil Round".split()},
    **{name: name.lower() for name in "Exp Log Erf Tanh Sigmoid And Or Xor Not Equal Less".split()},
    "LessOrEqual": "less_equal",
    "IsNaN": "is_nan",
}


@converts(*_DIRECT)
def direct(call: Call, *operands: Node) -> Node:
    return build.apply(_DIRECT[call.operator], *operands)


@converts("Greater", "GreaterOrEqual")
def greater(call: Call, a: Node, b: Node) -> Node:
    return build.apply("less" if call.operator == "Greater" else "less_equal", b, a)


@converts("Sum", "Max", "Min")
def variadic(call: Call, *operands: Node) -> Node:
    function = {"Sum": "add", "Max": "max", "Min": "min"}[call.operator]
    return functools.reduce(lambda a, b: build.apply(function, a, b), operands)


@converts("Pow")
def power(call: Call, x: Node, exponent: Node) -> Node:
    return build.apply("pow", x, build.cast(exponent, x.dtype))


@converts("Identity")
def identity(call: Call, x: Node) -> Node:
    return x


@converts("Cast")
def cast(call: Call, x: Node, *, to: int, saturate: int = 1) -> Node:
    return build.cast(x, onnx.helper.tensor_dtype_to_np_dtype(to))


@converts("Where")
def where(call: Call, condition: Node, a: Node, b: Node) -> Node:
    return build.where(condition, a, b)


@converts("Relu")
def relu(call: Call, x: Node) -> Node:
    return Clip(0, None)(x)


@converts("Clip")
def clip(
    call: Call, x: Node, min: Node | float | None = None, max: Node | float | None = None
) -> Node:
    x = x if min is None else build.apply("max", x, min)
    return x if max is None else build.apply("min", x, max)


@converts("Gelu")
def gelu(call: Call, x: Node, *, approximate: str = "none") -> Node:
    return build.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@converts("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd")
def reduce(
    call: Call,
    x: Node,
    axes: Node | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = [] if axes is None else known_ints(axes, "axes")
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    return build.reduce(call.operator.removeprefix("Reduce").lower(), x, chosen, bool(keepdims))
