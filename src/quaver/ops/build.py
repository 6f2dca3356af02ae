"""Shorthand for making nodes. A number or array takes the type of the node that it meets."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from quaver.errors import ModelError
from quaver.ir import Array, Constant, Dim, DType, Input, Node, TensorType, dims
from quaver.ir.types import f32, i64
from quaver.ops.movement import Broadcast, Concat, DimTensor, Iota, Reshape, Slice, Transpose
from quaver.ops.pointwise import Cast, Elementwise, Where
from quaver.ops.reductions import Reduce

Operand: TypeAlias = Node | float | Array


def placeholder(name: str, shape: Sequence[Dim | str], dtype: DType = f32) -> Node:
    """A graph input; a string names a symbolic size."""
    return Input(name, TensorType(dtype, tuple(map(dims.as_dim, shape))))()


def constant(value: ArrayLike, dtype: DType | None = None) -> Node:
    return Constant(np.asarray(value, dtype))()


def dim_tensor(values: Sequence[Dim], shape: Sequence[int] | None = None) -> Node:
    shape = (len(values),) if shape is None else tuple(shape)
    if any(isinstance(value, dims.Expr) for value in values):
        return DimTensor(tuple(v if isinstance(v, dims.Expr) else int(v) for v in values), shape)()
    return constant(np.array(values, i64).reshape(shape))


def dim_scalar(value: Dim, dtype: DType = i64) -> Node:
    return cast(dim_tensor([value], ()), dtype)


def _alike(operands: Sequence[Operand]) -> list[Node]:
    dtype = next((x.dtype for x in operands if isinstance(x, Node)), f32)
    return [x if isinstance(x, Node) else constant(x, dtype) for x in operands]


def apply(function: str, *operands: Operand) -> Node:
    return Elementwise(function)(*_alike(operands))


def add(a: Operand, b: Operand) -> Node:
    return apply("add", a, b)


def sub(a: Operand, b: Operand) -> Node:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Node:
    return apply("mul", a, b)


def div(a: Operand, b: Operand) -> Node:
    return apply("div", a, b)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return Where()(condition, *_alike([a, b]))


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def with_rank(x: Node, rank: int) -> Node:
    """Adds leading axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Broadcast(tuple(shape))(x)


def transpose(x: Node, order: Sequence[int]) -> Node:
    return x if list(order) == list(range(x.rank)) else Transpose(tuple(order))(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.rank))
    order.insert(axis_index(destination, x.rank), order.pop(axis_index(source, x.rank)))
    return transpose(x, order)


def channels_last(x: Node) -> Node:
    return move_axis(x, 1, -1)


def channels_first(x: Node) -> Node:
    return move_axis(x, -1, 1)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return Concat(axis_index(axis, parts[0].rank))(*parts)


def part(x: Node, axis: int, start: Dim, count: Dim) -> Node:
    return Slice(axis_index(axis, x.rank), start, count)(x)


def pick(x: Node, axis: int, index: Dim) -> Node:
    """One entry of an axis, without that axis."""
    axis = axis_index(axis, x.rank)
    return reshape(part(x, axis, index, 1), x.shape[:axis] + x.shape[axis + 1 :])


def flip(x: Node, axis: int) -> Node:
    size = x.shape[axis]
    return x if size in (0, 1) else Slice(axis_index(axis, x.rank), size - 1, size, -1)(x)


def insert_axis(x: Node, axis: int) -> Node:
    axis = axis_index(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concat([insert_axis(x, axis) for x in parts], axis)


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return reshape(vector, (*vector.shape, *[1] * (rank - 1 - axis_index(axis, rank))))


def positions(count: Dim, axis: int = 0, rank: int = 1) -> Node:
    """0, 1, ..., count - 1 along one axis."""
    return along(Iota(count)(), axis, rank)


def zeros(shape: Sequence[Dim], dtype: DType) -> Node:
    return broadcast(constant(0, dtype), shape)


def clamp(x: Node, low: Operand, high: Operand) -> Node:
    return apply("min", apply("max", x, low), high)


def less(a: Operand, b: Operand) -> Node:
    return apply("less", a, b)


def reduce(kind: str, x: Node, axes: Sequence[int], keep: bool = True) -> Node:
    chosen = tuple(sorted({axis_index(axis, x.rank) for axis in axes}))
    result = Reduce(kind, chosen)(x) if chosen else x
    return (
        result if keep else reshape(result, [d for a, d in enumerate(x.shape) if a not in chosen])
    )


def axis_index(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank
