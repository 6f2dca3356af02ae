"""Tidies data movement.

Importers wrap each convolution in transposes to and from channels-last. These rules push
transposes towards the outputs, where neighbours meet and cancel.
"""

from dataclasses import replace

import numpy as np

from quaver.ir import Node, dims
from quaver.ir.rewrite import Rule, Uses
from quaver.ops import (
    Affine,
    Broadcast,
    Concat,
    Conv,
    Dequantize,
    Gather,
    Iota,
    Pad,
    Pointwise,
    Quantize,
    Rearrangement,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    build,
)
from quaver.passes import match


def drop_idle_movement(node: Node, uses: Uses) -> Node | None:
    match node.op:
        case Transpose(order):
            return node.inputs[0] if list(order) == sorted(order) else None
        case Reshape() | Broadcast() | Pad() | Slice(step=1) | Reduce("sum" | "mean" | "prod"):
            return node.inputs[0] if node.shape == node.inputs[0].shape else None
        case Concat(axis):
            parts = [x for x in node.inputs if x.shape[axis] != 0] or [node.inputs[0]]
            return parts[0] if len(parts) == 1 else node.with_inputs(*parts)
    return None


def merge_movement(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Rearrangement):
        return None
    (inner,) = node.inputs
    match node.op, inner.op:
        case Transpose(order), Transpose(first):
            return build.transpose(inner.inputs[0], [first[axis] for axis in order])
        case Reshape(shape), Reshape() if not inner.conditions:
            return build.reshape(inner.inputs[0], shape)
        case Reshape(shape), Transpose(order):
            moved = [axis for axis in order if inner.inputs[0].shape[axis] != 1]
            return build.reshape(inner.inputs[0], shape) if moved == sorted(moved) else None
        case Broadcast(shape), Broadcast():
            return build.broadcast(inner.inputs[0], shape)
    return None


def reshape_under_transpose(node: Node, uses: Uses) -> Node | None:
    """Merges axes before a transpose that keeps them together, as when an image becomes tokens."""
    if not isinstance(node.op, Reshape) or not isinstance(inner := node.inputs[0].op, Transpose):
        return None
    (x,) = node.inputs[0].inputs
    remaining = list(inner.order)
    groups: list[list[int]] = []
    for size in node.shape:
        groups.append([])
        while remaining and (not groups[-1] or _extent(x, groups[-1]) != size):
            groups[-1].append(remaining.pop(0))
        group = groups[-1]
        if not group or _extent(x, group) != size or group != list(range(group[0], group[-1] + 1)):
            return None
    if remaining or len(groups) == x.rank:
        return None
    before = sorted(groups)
    merged = build.reshape(x, [_extent(x, group) for group in before])
    return build.transpose(merged, [before.index(group) for group in groups])


def _extent(x: Node, axes: list[int]) -> dims.Dim:
    return dims.product(x.shape[axis] for axis in axes)


def gather_as_slice(node: Node, uses: Uses) -> Node | None:
    """One known index, or the indices 0, 1, 2 and so on, need no lookup."""
    if not isinstance(node.op, Gather):
        return None
    axis, (x, indices) = node.op.axis, node.inputs
    if (index := match.scalar(indices)) is not None:
        start = int(index) + (x.shape[axis] if index < 0 else 0)
        return build.reshape(Slice(axis, start, 1)(x), node.shape)
    while isinstance(indices.op, Reshape):
        (indices,) = indices.inputs
    if isinstance(indices.op, Iota):
        return build.reshape(Slice(axis, 0, indices.op.count)(x), node.shape)
    return None


def sink_transpose(node: Node, uses: Uses) -> Node | None:
    """op(transpose(x)) becomes transpose(op(x))."""
    if not isinstance(node.op, Pointwise | Concat | Pad | Slice | Reduce | Gather):
        return None
    operands = node.inputs[:1] if isinstance(node.op, Gather) else node.inputs
    orders = [x.op.order for x in operands if isinstance(x.op, Transpose) and x.rank == node.rank]
    if not orders:
        return None
    order = orders[0]
    inverse = [int(axis) for axis in np.argsort(order)]
    op = node.op
    match op:
        case Gather() if node.inputs[1].rank != 1:
            return None
        case Concat() | Slice() | Gather():
            op = replace(op, axis=order[op.axis])
        case Pad():
            op = replace(op, widths=tuple(op.widths[axis] for axis in inverse))
        case Reduce():
            op = replace(op, axes=tuple(sorted(order[axis] for axis in op.axes)))
        case Quantize(Affine(axis=int(axis))) | Dequantize(Affine(axis=int(axis))):
            op = replace(op, affine=replace(op.affine, axis=order[axis]))
        case Pointwise() if any(p.size > 1 for p in op.parameters(node.rank)):
            return None
    if not _worth_sinking(node, operands, order):
        return None
    moved = [
        x if x.rank == 0 else build.transpose(build.with_rank(x, node.rank), inverse)
        for x in operands
    ]
    return build.transpose(op(*moved, *node.inputs[len(operands) :]), order)


def _worth_sinking(node: Node, operands: tuple[Node, ...], order: tuple[int, ...]) -> bool:
    """Not when it would turn a full-size operand, such as a residual stream, the other way."""
    turned = sum(isinstance(x.op, Transpose) and x.op.order == order for x in operands)
    whole = [
        x
        for x in operands
        if x.value is None and not isinstance(x.op, Transpose | Dequantize | Broadcast)
        if isinstance(node.op, Concat) or x.shape == node.shape
    ]
    channels_first = order == (0, node.rank - 1, *range(1, node.rank - 1)) and node.rank > 3
    return turned > len(whole) or channels_first


def sink_broadcast(node: Node, uses: Uses) -> Node | None:
    """Computes on the small tensor and stretches the result."""
    if not isinstance(node.op, Pointwise) or any(p.size > 1 for p in node.op.parameters(node.rank)):
        return None
    small = [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in node.inputs]
    if tuple(small) == node.inputs:
        return None
    return build.broadcast(node.op(*small), node.shape)


def pad_into_conv(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Conv) or not isinstance(pad := node.inputs[0].op, Pad):
        return None
    window = node.op.window
    if pad.fill != node.op.left_zero or {*pad.widths[0], *pad.widths[-1]} != {0}:
        return None
    if set(window.spread) != {1} or not all(
        dims.at_most(0, w) for w in window.before + window.after
    ):
        return None
    before = tuple(width + more for width, (more, _) in zip(window.before, pad.widths[1:]))
    after = tuple(width + more for width, (_, more) in zip(window.after, pad.widths[1:]))
    padded = replace(node.op, window=replace(window, before=before, after=after))
    return padded(node.inputs[0].inputs[0], node.inputs[1]).standing_for(node, node.inputs[0])


LAYOUT: list[Rule] = [
    drop_idle_movement,
    merge_movement,
    reshape_under_transpose,
    gather_as_slice,
    sink_transpose,
    sink_broadcast,
    pad_into_conv,
]
