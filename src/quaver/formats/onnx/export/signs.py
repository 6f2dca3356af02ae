"""Chooses signed or unsigned bytes for x86 runtimes. Adding 128 to a value and its zero is exact.

They have integer kernels for uint8 activations only. Without VNNI, those kernels saturate on int8
weights that break the accumulator bound for pairs, and are exact on uint8 weights.
"""

from dataclasses import replace

import numpy as np

from quaver.ir import Graph, Node
from quaver.ir.rewrite import transform
from quaver.ir.types import i8, i32, u8
from quaver.ops import (
    Affine,
    Clip,
    Concat,
    Conv,
    Dequantize,
    Gather,
    MatMul,
    Pad,
    Pool,
    Quantize,
    Rearrangement,
    build,
)
from quaver.ops.accumulation import largest_safe_group


def to_unsigned(graph: Graph) -> Graph:
    twins: dict[Node, Node] = {}  # int8 tensors, plus 128

    def shifted(original: Node, node: Node) -> Node | None:
        if node.dtype == i8 and (twin := _twin(node, twins)):
            twins[node] = twin
        if isinstance(node.op, MatMul | Conv):
            return _product(node, node.op, twins)
        if isinstance(node.op, Dequantize) and (x := node.inputs[0]) in twins and x.value is None:
            return Dequantize(_raised(node.op.affine))(twins[x], sources=node.sources)
        return None

    return transform(graph, shifted)


def _raised(affine: Affine) -> Affine:
    return Affine.of(affine.scale, affine.zero + 128, affine.axis)


def _unsigned(x: Node) -> Node:
    if x.value is None:
        return build.cast(build.add(build.cast(x, i32), 128), u8)
    return build.constant(x.value.view(u8) ^ np.uint8(128))


def _twin(node: Node, twins: dict[Node, Node]) -> Node | None:
    op = node.op
    if isinstance(op, Quantize):
        limits = op.limits and (op.limits[0] + 128, op.limits[1] + 128)
        return Quantize(_raised(op.affine), u8, limits)(*node.inputs, sources=node.sources)
    if isinstance(op, Pad):
        op = replace(op, fill=op.fill + 128)
    elif isinstance(op, Clip):
        op = Clip(*(None if bound is None else bound + 128 for bound in (op.low, op.high)))
    elif not isinstance(op, Rearrangement | Concat | Gather | Pool):
        return None
    if isinstance(op, Pool) and op.kind != "max":
        return None
    if any(x.dtype == i8 and x.value is None and x not in twins for x in node.inputs):
        return None
    operands = (x if x.dtype != i8 else twins.get(x) or _unsigned(x) for x in node.inputs)
    return op(*operands, sources=node.sources)


def _saturates(op: MatMul | Conv, weights: Node) -> bool:
    if weights.dtype != i8 or weights.type.size == 0:
        return False
    if weights.value is None:
        return True
    if isinstance(op, MatMul):
        rows = weights.value.swapaxes(-1, -2).reshape(-1, weights.value.shape[-2])
    elif op.groups > 1 and weights.shape[-1] == 1:
        return False  # depthwise kernels widen first
    else:
        # With an odd number of channels, runtimes differ on whether a pair spans two taps.
        by_tap = weights.value.reshape(-1, weights.value.shape[-1])
        if by_tap.shape[1] % 2 and not largest_safe_group(by_tap, most=2):
            return True
        rows = weights.value.reshape(len(weights.value), -1)
    return not largest_safe_group(rows, most=2)


def _product(node: Node, op: MatMul | Conv, twins: dict[Node, Node]) -> Node | None:
    left, right = node.inputs
    if isinstance(right.op, Dequantize) and _saturates(op, right.inputs[0]):
        return node.with_inputs(
            left, Dequantize(_raised(right.op.affine))(_unsigned(*right.inputs))
        )
    if left.dtype == i8:
        op = replace(op, left_zero=op.left_zero + 128)
        left = twins.get(left) or _unsigned(left)
    if left.dtype == u8 and (right in twins or _saturates(op, right)):
        op = replace(op, right_zero=op.right_zero + 128)
        right = twins.get(right) or _unsigned(right)
    return None if op is node.op else op(left, right, sources=node.sources)
