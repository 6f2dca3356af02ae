"""Converters for ONNX's quantized operators."""

from quaver.formats.onnx.registry import Call, converts, known_value
from quaver.ir import Node
from quaver.ir.types import u8
from quaver.ops import Affine, Dequantize, Quantize, build


def _affine(x: Node, scale: Node, zero: Node | None, axis: int) -> Affine:
    scales = known_value(scale, "scale")
    zeros = 0 if zero is None else known_value(zero, "zero point")
    return Affine.of(scales, zeros, build.axis_index(axis, x.rank) if scales.size > 1 else None)


@converts("QuantizeLinear")
def quantize(call: Call, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1) -> Node:
    return Quantize(_affine(x, scale, zero, axis), u8 if zero is None else zero.dtype)(x)


@converts("DequantizeLinear")
def dequantize(
    call: Call, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1
) -> Node:
    return Dequantize(_affine(x, scale, zero, axis))(x)
