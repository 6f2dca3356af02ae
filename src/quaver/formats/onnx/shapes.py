"""Converters for ONNX's operators on shapes, and those that only move data."""

from collections.abc import Sequence

import numpy as np

from quaver.errors import ModelError
from quaver.formats.onnx.registry import Call, converts, known_dims, known_ints, known_value
from quaver.ir import Array, Checks, Dim, Node, dims
from quaver.ir.types import f32, i64
from quaver.ops import Gather, Iota, Slice, build

Ints = Node | Sequence[int]  # an attribute in older opsets and an operand in newer ones


@converts("Constant")
def constant(call: Call, **attributes: Array) -> Node:
    ((name, value),) = attributes.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ModelError(f"the attribute {name} is not supported")
    return build.constant(value, None if name == "value" else f32 if "float" in name else i64)


@converts("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node, *, value: Array | None = None) -> Node:
    fill = build.constant(np.float32(0) if value is None else value.reshape(()))
    return build.broadcast(fill, known_dims(shape, "shape"))


@converts("Shape")
def shape(call: Call, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return build.dim_tensor(x.shape[start:end])


@converts("Range")
def range_(call: Call, start: Node, limit: Node, delta: Node) -> Node:
    (first,), (last,) = known_dims(start, "start"), known_dims(limit, "limit")
    (step,) = known_ints(delta, "delta")
    steps = build.cast(Iota(_count(first, last, step))(), start.dtype)
    return build.add(build.mul(steps, step), build.reshape(start, ()))


def _count(start: Dim, stop: Dim, step: int) -> Dim:
    if step == 0:
        raise ModelError("its step is 0")
    return dims.maximum(dims.ceildiv(stop - start if step > 0 else start - stop, abs(step)), 0)


@converts("Reshape")
def reshape(call: Call, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    sizes = known_dims(shape, "shape")
    sizes = [
        x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)
    ]
    if -1 in sizes:
        rest = dims.product(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = x.type.size // rest
    return build.reshape(x, sizes)


@converts("Flatten")
def flatten(call: Call, x: Node, *, axis: int = 1) -> Node:
    return build.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(call: Call, x: Node, axes: Ints | None = None) -> Node:
    if axes is None:
        return build.reshape(x, [size for size in x.shape if size != 1])
    dropped = [build.axis_index(axis, x.rank) for axis in known_ints(axes, "axes")]
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Node, axes: Ints) -> Node:
    added = known_ints(axes, "axes")
    sizes = list(x.shape)
    for axis in sorted(build.axis_index(axis, x.rank + len(added)) for axis in added):
        sizes.insert(axis, 1)
    return build.reshape(x, sizes)


@converts("Transpose")
def transpose(call: Call, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return build.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(call: Call, x: Node, shape: Node) -> Node:
    return build.broadcast(x, Checks().broadcast(x.shape, tuple(known_dims(shape, "shape"))))


@converts("Concat")
def concat(call: Call, *parts: Node, axis: int) -> Node:
    return build.concat(parts, axis)


@converts("Split")
def split(
    call: Call, x: Node, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Node]:
    axis = build.axis_index(axis, x.rank)
    if split is None:
        each = dims.ceildiv(x.shape[axis], call.output_count)
        counts = [each] * (call.output_count - 1) + [x.shape[axis] - each * (call.output_count - 1)]
    else:
        counts = known_dims(split, "sizes")
    return [Slice(axis, sum(counts[:part]), count)(x) for part, count in enumerate(counts)]


@converts("Slice")
def slice_(
    call: Call,
    x: Node,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Node | None = None,
) -> Node:
    firsts, lasts = known_dims(starts, "starts"), known_dims(ends, "ends")
    chosen = range(len(firsts)) if axes is None else known_ints(axes, "axes")
    strides = [1] * len(firsts) if steps is None else known_ints(steps, "steps")
    for axis, start, end, step in zip(chosen, firsts, lasts, strides):
        axis = build.axis_index(axis, x.rank)
        size = x.shape[axis]
        start = _position(start, size, 0, size if step > 0 else size - 1)
        end = _position(end, size, 0, size) if step > 0 else _position(end, size, -1, size - 1)
        x = Slice(axis, start, _count(start, end, step), step)(x)
    return x


def _position(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if dims.at_most(index, -1):
        index = index + size
    elif not dims.at_most(0, index):
        index = index + size * dims.minimum(dims.maximum(-index, 0), 1)
    return dims.minimum(dims.maximum(index, low), high)


@converts("Gather")
def gather(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return Gather(build.axis_index(axis, x.rank))(x, indices)


@converts("GatherElements")
def gather_elements(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = build.axis_index(axis, x.rank)
    if any(size != 1 for other, size in enumerate(x.shape) if other != axis):
        raise ModelError("only a single row of data is supported")
    return Gather(0)(build.reshape(x, [x.shape[axis]]), indices)


@converts("Resize")
def resize(
    call: Call,
    x: Node,
    roi: Node | None,
    scales: Node,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
) -> Node:
    factors = known_value(scales, "scales")
    how = (mode, coordinate_transformation_mode, nearest_mode)
    if how != ("nearest", "asymmetric", "floor") or (factors % 1).any():
        raise ModelError("only nearest-neighbour enlargement by whole factors is supported")
    for axis, factor in enumerate(map(int, factors)):
        if factor != 1:
            x = Gather(axis)(x, build.div(Iota(x.shape[axis] * factor)(), factor))
    return x
