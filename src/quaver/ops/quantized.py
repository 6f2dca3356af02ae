"""Conversions between real numbers and integers: `real = (integer - zero) * scale`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike

from quaver.errors import ModelError
from quaver.ir import Array, Arrays, Checks, Dim, DType, Op, Record, Sizes, TensorType, Types
from quaver.ir.types import f32, f64, i32, i64, u8
from quaver.ops.arithmetic import NUMPY, Arithmetic, Value
from quaver.ops.pointwise import Pointwise


class Rounding(StrEnum):
    """Where a value halfway between two integers goes."""

    EVEN = "even"
    UPWARD = "upward"  # -1.5 gives -1
    AWAY = "away"  # -1.5 gives -2


@dataclass(frozen=True, eq=False)
class Affine(Record):
    """A scale and a zero point. Each is a scalar, or a vector along `axis`."""

    scale: Array
    zero: Array
    axis: int | None = None

    def __post_init__(self) -> None:
        per_axis = self.scale.ndim or self.zero.ndim
        if (self.scale.dtype, self.zero.dtype) != (f32, i32):
            raise ModelError("a scale must be float32 and a zero point int32")
        if self.scale.ndim > 1 or self.zero.ndim > 1 or bool(per_axis) != (self.axis is not None):
            raise ModelError("a scale and zero point must be scalars, or vectors with an axis")

    @staticmethod
    def of(scale: ArrayLike, zero: ArrayLike = 0, axis: int | None = None) -> "Affine":
        """Converts the types, and turns a vector of equal values into a scalar."""
        scale, zero = (
            np.asarray(x.flat[0]) if x.size and (x == x.flat[0]).all() else x
            for x in (np.asarray(scale, f32), np.asarray(zero, i32))
        )
        return Affine(scale, zero, axis if scale.ndim or zero.ndim else None)

    def aligned(self, rank: int) -> list[Array]:
        """The scale and zero point, shaped to broadcast against a tensor of this rank."""
        if self.axis is None:
            return [self.scale, self.zero]
        if not 0 <= self.axis < rank:
            raise ModelError(f"the quantization axis {self.axis} is out of range")
        shape = (-1,) + (1,) * (rank - 1 - self.axis)
        return [x.reshape(shape) if x.ndim else x for x in (self.scale, self.zero)]


def round_to_int(m: Arithmetic, x: Value, rounding: str) -> Value:
    if rounding == Rounding.EVEN:
        return m.round_to_int(x)
    below = m.floor(x)
    fraction = x - below
    up = fraction >= 0.5
    if rounding == Rounding.AWAY:
        up = (fraction > 0.5) | (up & (x > 0.0))
    return m.round_to_int(below) + m.cast(up, i32)


def type_bounds(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def saturate(m: Arithmetic, x: Value, dtype: DType, bounds: tuple[int, int] | None = None) -> Value:
    low, high = bounds or type_bounds(dtype)
    return m.cast(m.minimum(m.maximum(x, low), high), dtype)


def _fits_int32(dtype: DType) -> bool:
    return dtype.kind in "iu" and np.can_cast(dtype, i32)


def _dequantized(m: Arithmetic, x: Value, scale: Value, zero: Value) -> Value:
    return m.cast(m.cast(x, i32) - zero, f32) * scale


@dataclass(frozen=True, eq=False)
class Quantize(Pointwise):
    """`clip(round(x / scale) + zero)`. NaN gives the zero point."""

    affine: Affine
    dtype: DType
    limits: tuple[int, int] | None = None  # narrower than the type's, for fewer bits or a clip
    rounding: str = Rounding.EVEN

    @property
    def bounds(self) -> tuple[int, int]:
        return self.limits or type_bounds(self.dtype)

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(list(dtypes) == [f32], "takes one float32 operand")
        checks.require(_fits_int32(self.dtype), "bad result type")
        checks.require(self.rounding in list(Rounding), f"unknown rounding {self.rounding!r}")
        return self.dtype

    def parameters(self, rank: int) -> list[Array]:
        scale, zero = self.affine.aligned(rank)
        largest = 2**31 - 128  # the last float32 that fits int32
        steps = (np.clip(b - zero.astype(np.int64), -largest, largest) for b in self.bounds)
        return [scale, zero, *(np.asarray(step, f32) for step in steps)]

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        x, scale, zero, low, high = operands
        if (self.affine.scale != 1).any():
            x = x / scale
        if (self.affine.zero != self.bounds[0]).any():  # otherwise `maximum` sees to NaN
            x = m.select(x == x, x, 0.0)
        steps = round_to_int(m, m.minimum(m.maximum(x, low), high), self.rounding)
        # The value is already in range; saying so lets code generators use packing instructions.
        return saturate(m, steps + zero, self.dtype)


@dataclass(frozen=True, eq=False)
class Dequantize(Pointwise):
    affine: Affine

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(_fits_int32(dtypes[0]), "bad operand type")
        return f32

    def parameters(self, rank: int) -> list[Array]:
        return self.affine.aligned(rank)

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        return _dequantized(m, *operands)


def row_affine(m: Arithmetic, low: Value, high: Value) -> tuple[Value, Value, Value]:
    """The scale, its inverse and the zero point that map [low, high], which holds 0, to uint8."""
    scale = m.minimum(m.maximum((high - low) * (1 / 255), 2.0**-100), 2.0**120)
    inverse = 1.0 / scale
    return scale, inverse, m.round_to_int(m.minimum(-low * inverse, 255.0))


def quantize_in_row(m: Arithmetic, x: Value, inverse: Value, zero: Value) -> Value:
    steps = m.minimum(m.maximum(m.select(x == x, x * inverse, 0.0), -256.0), 256.0)
    return saturate(m, m.round_to_int(steps) + zero, u8)


@dataclass(frozen=True, eq=False)
class QuantizeRows(Op):
    """Quantizes each row by its own range. Results: uint8 values, row scales, row zero points."""

    def infer(self, checks: Checks, inputs: Types) -> tuple[TensorType, ...]:
        (x,) = inputs
        checks.require(x.dtype == f32 and x.rank > 0, "takes float32 rows")
        per_row = (*x.shape[:-1], 1)
        return TensorType(u8, x.shape), TensorType(f32, per_row), TensorType(i32, per_row)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> tuple[Array, ...]:
        (x,) = inputs
        low = np.fmin.reduce(x, axis=-1, keepdims=True, initial=0)
        high = np.fmax.reduce(x, axis=-1, keepdims=True, initial=0)
        scale, inverse, zero = row_affine(NUMPY, low, high)
        return quantize_in_row(NUMPY, x, inverse, zero), scale, zero


@dataclass(frozen=True, eq=False)
class DequantizeRows(Pointwise):
    """Dequantize with the scale and zero point as operands: (integers, scale, zero)."""

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        x, scale, zero = dtypes
        checks.require(_fits_int32(x), "bad operand type")
        checks.require((scale, zero) == (f32, i32), "needs a float32 scale and an int32 zero")
        return f32

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        return _dequantized(m, *operands)


@dataclass(frozen=True, eq=False)
class QuantizeBy(Pointwise):
    """Quantize with the scale and zero point as operands: (reals, scale, zero)."""

    dtype: DType
    limits: tuple[int, int] | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        return self.limits or type_bounds(self.dtype)

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(list(dtypes) == [f32, f32, i32], "takes float32, float32 and int32")
        checks.require(self.dtype.kind in "iu" and self.dtype.itemsize <= 2, "bad result type")
        return self.dtype

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        x, scale, zero = operands
        steps = x / scale
        steps = m.minimum(m.maximum(m.select(steps == steps, steps, 0.0), -(2.0**17)), 2.0**17)
        return saturate(m, m.round_to_int(steps) + zero, self.dtype, self.limits)


@dataclass(frozen=True, eq=False)
class Requantize(Pointwise):
    """Dequantize by `source`, then quantize by `target`, in int64 fixed point as Relay does."""

    source: Affine
    target: Quantize

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(_fits_int32(dtypes[0]), "bad operand type")
        checks.require(self.target.rounding != Rounding.EVEN, "rounds ties upward or away only")
        checks.require(self.target.affine.axis is None, "the result takes one scale")
        checks.require(self.fits(), "the scales' ratio or the zero point is out of range")
        return self.target.result_dtype(checks, [f32])

    def fits(self) -> bool:
        """Whether int64 holds every intermediate value."""
        ratio, zero = self._ratio(self.source.scale), self.source.zero.astype(i64)
        return bool(((ratio > 0) & (ratio < 2**29)).all() and (np.abs(zero) < 2**30).all())

    def _ratio(self, scale: Array) -> Array:
        return np.asarray(scale.astype(f64) / self.target.affine.scale)

    def parameters(self, rank: int) -> list[Array]:
        scale, zero = self.source.aligned(rank)
        fraction, exponent = np.frexp(self._ratio(scale))
        # Past 62 bits of shift every result is within half a step of zero.
        multiplier = np.where(exponent < -31, 0, np.floor(fraction * 2.0**31 + 0.5))
        shift = np.minimum(31 - exponent.astype(i64), 62)
        return [np.asarray(x, i64) for x in (zero, multiplier, shift, 1 << (shift - 1))]

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        x, zero, multiplier, shift, half = operands
        product = (m.cast(x, i64) - zero) * multiplier
        if self.target.rounding == Rounding.AWAY:
            product = product - m.cast(product < 0, i64)
        steps = ((product + half) >> shift) + int(self.target.affine.zero)
        return saturate(m, steps, self.target.dtype, self.target.limits)


@dataclass(frozen=True, eq=False)
class SumGuard(Pointwise):
    """Passes int32 sums on, and refuses sizes at which they have too many terms to fit."""

    terms: Dim
    most: int

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.at_most(self.terms, self.most)
        return dtypes[0]

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        return operands[0]
