"""quantize(move(x)) becomes move(quantize(x)).

Pointwise work then stays next to the product that it fuses with, and what moves is a quarter of the
size. The pointwise operators between the movement and the quantize go along.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quaver.ir import Array, Node, dims
from quaver.ir.rewrite import Uses
from quaver.ops import (
    Clip,
    Concat,
    Conv,
    Dequantize,
    Gather,
    MatMul,
    Pad,
    Pointwise,
    Pool,
    Quantize,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    build,
)
from quaver.passes import match
from quaver.passes.integer import axes
from quaver.passes.integer.regions import applied

# Takes a constant that broadcasts against a movement's result back to its operand, if it can.
Carry = Callable[[Array], Array | None]


def _chain(node: Node, uses: Uses) -> tuple[Node, list[Node]]:
    """The pointwise steps that end in `node` and have one variable each, and what they start on."""
    steps: list[Node] = []
    while isinstance(node.op, Pointwise) and (not steps or uses[node] == 1):
        variables = {x for x in node.inputs if x.value is None}
        if len(variables) != 1 or next(iter(variables)).shape != node.shape:
            break
        if node.conditions or (steps and isinstance(node.op, Quantize)):
            break
        steps.insert(0, node)
        (node,) = variables
    return node, steps


def _replayed(steps: list[Node], x: Node, carry: Carry) -> Node | None:
    """The same steps, applied to `x`."""
    for step in steps:
        op = step.op
        assert isinstance(op, Pointwise)
        if isinstance(op, Quantize | Dequantize):
            scale, zero = (p if p.size == 1 else carry(p) for p in op.affine.aligned(step.rank))
            affine = None if scale is None or zero is None else axes.as_affine(scale, zero, x.rank)
            if affine is None:
                return None
            op = replace(op, affine=affine)
        elif any(p.size > 1 for p in op.parameters(step.rank)):
            return None
        operands = []
        for operand in step.inputs:
            if (value := operand.value) is None:
                operands.append(x)
            elif (moved := value.reshape(()) if value.size == 1 else carry(value)) is not None:
                operands.append(build.constant(np.array(moved, order="C")))
            else:
                return None
        x = op(*operands, sources=step.sources)
    return x


def _never(array: Array) -> None:
    return None


def _even_along(moved: Sequence[int], rank: int) -> Carry:
    def carry(array: Array) -> Array | None:
        shape = axes.with_rank(array, rank).shape
        return array if all(shape[axis] == 1 for axis in moved) else None

    return carry


def _is_rising(step: Node) -> bool:
    if isinstance(step.op, Quantize):
        return bool((step.op.affine.scale > 0).all())
    if found := match.with_constant(step, "mul"):
        return bool((found[1] >= 0).all())
    return isinstance(step.op, Clip) or match.with_constant(step, "add") is not None


def _has_kernel_to_join(x: Node) -> bool:
    joins = Pointwise | MatMul | Conv | Concat | Pad | Pool
    return isinstance(match.under_views(x).op, joins)


def _over_views(view: Node, steps: list[Node], uses: Uses) -> Node | None:
    if not isinstance(view.op, Transpose | Reshape | Slice):
        return None
    (x,) = view.inputs
    if not _has_kernel_to_join(x):
        return None
    carry: Carry
    if isinstance(view.op, Transpose):
        back = np.argsort(view.op.order)
        carry = lambda array: axes.with_rank(array, view.rank).transpose(back)  # noqa: E731
    elif isinstance(view.op, Reshape):
        carry = lambda array: axes.reshaped(array, view.shape, x.shape)  # noqa: E731
    elif uses[x] == 1 and dims.estimate(x.type.size) <= 4 * dims.estimate(view.type.size):
        carry = _even_along([view.op.axis], view.rank)
    else:
        return None
    replayed = _replayed(steps, x, carry)
    return replayed and view.with_inputs(replayed)


def _over_extremes(pool: Node, steps: list[Node], uses: Uses) -> Node | None:
    """A function that never falls keeps the largest element the largest."""
    if not isinstance(pool.op, Pool | Reduce) or pool.op.kind not in ("max", "min"):
        return None
    (x,) = pool.inputs
    if not all(map(_is_rising, steps)) or not _has_kernel_to_join(x):
        return None
    replayed = _replayed(steps, x, _even_along(match.reduced_axes(pool), pool.rank))
    return replayed and pool.with_inputs(replayed)


def _over_gather(gather: Node, steps: list[Node], uses: Uses) -> Node | None:
    """For fixed indices, such as those of a nearest-neighbour resize."""
    if not isinstance(gather.op, Gather) or gather.dtype.kind != "f":
        return None
    x, indices = gather.inputs
    if x.value is not None or dims.estimate(x.type.size) > dims.estimate(gather.type.size):
        return None
    carry = _even_along([gather.op.axis], x.rank) if indices.rank == 1 else _never
    replayed = _replayed(steps, x, carry)
    return replayed and gather.with_inputs(replayed, indices)


def _over_pad(pad: Node, steps: list[Node], uses: Uses) -> Node | None:
    if not isinstance(pad.op, Pad) or pad.dtype.kind != "f":
        return None
    widened = [axis for axis, pair in enumerate(pad.op.widths) if pair != (0, 0)]
    if not (replayed := _replayed(steps, pad.inputs[0], _even_along(widened, pad.rank))):
        return None
    fill = np.full((1,) * pad.rank, pad.op.fill, pad.dtype)
    fills = applied(steps[-1], pad, fill)
    if (fills != fills.flat[0]).any():
        return None
    return replace(pad.op, fill=int(fills.flat[0]))(replayed, sources=pad.sources)


def _over_concat(concat: Node, steps: list[Node], uses: Uses) -> Node | None:
    if not isinstance(concat.op, Concat) or concat.dtype.kind != "f":
        return None
    axis, start, parts = concat.op.axis, 0, []
    for x in concat.inputs:
        carry = _even_along([axis], x.rank)
        if isinstance(concat.shape[axis], int):
            count = dims.estimate(x.shape[axis])
            carry = _share(Slice(axis, start, count), x.rank)
            start += count
        if x.type.size == 0 or not (part := _replayed(steps, x, carry)):
            return None
        parts.append(part)
    return concat.with_inputs(*parts)


def _share(part: Slice, rank: int) -> Carry:
    def carry(array: Array) -> Array:
        array = axes.with_rank(array, rank)
        return array if array.shape[part.axis] == 1 else part.evaluate({}, [array])

    return carry


def hoist_quantize(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Quantize):
        return None
    movement, steps = _chain(node, uses)
    if not steps or uses[movement] > 1:
        return None
    for over in (_over_views, _over_extremes, _over_gather, _over_pad, _over_concat):
        if hoisted := over(movement, steps, uses):
            return hoisted
    return None
