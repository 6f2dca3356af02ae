"""Keeps per-channel constants lined up with a tensor whose axes move."""

import itertools
import operator

import numpy as np

from quaver.ir import Array, Dim, Shape, dims
from quaver.ops import Affine

_LARGEST = 1 << 16  # elements; a constant is not tiled beyond this


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def compact(array: Array) -> Array:
    """Shrinks to size 1 each axis along which the array does not vary."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.shape[axis] > 1 and (array == first).all():
            array = first
    return array


def as_affine(scale: Array, zero: Array, rank: int) -> Affine | None:
    """The scale and zero point as an Affine, if together they vary along one axis at most."""
    scale, zero = (compact(with_rank(np.asarray(x), rank)) for x in (scale, zero))
    varying = [axis for axis in range(rank) if scale.shape[axis] > 1 or zero.shape[axis] > 1]
    if len(varying) > 1:
        return None
    return Affine.of(scale.reshape(-1), zero.reshape(-1), varying[0] if varying else None)


def reshaped(array: Array, source: Shape, target: Shape) -> Array | None:
    """What an array that broadcasts against `source` becomes when that is reshaped to `target`."""
    if array.size == 1:
        return array.reshape(())
    array = with_rank(array, len(source))
    varying = [axis for axis, size in enumerate(array.shape) if size > 1]
    # The two shapes can be cut at the same place wherever the sizes before it multiply alike.
    ours, theirs = _products_before(source), _products_before(target)
    starts = [axis for axis in range(varying[0] + 1) if ours[axis] in theirs]
    ends = [axis for axis in range(varying[-1] + 1, len(ours)) if ours[axis] in theirs]
    if not ends:
        return None
    start, end = starts[-1], ends[0]
    first, last = theirs.index(ours[start]), theirs.index(ours[end])
    span, new_span = source[start:end], target[first:last]
    if dims.symbols_in(span + new_span):
        return None
    if dims.estimate(dims.product(span)) > max(_LARGEST, array.size):
        return None
    tiled = np.broadcast_to(array.reshape(array.shape[start:end]), dims.evaluate_shape(span, {}))
    shape = dims.evaluate_shape(new_span, {}) + (1,) * (len(target) - last)
    return np.array(compact(tiled.reshape(shape)), order="C")


def _products_before(shape: Shape) -> list[Dim]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))
