"""The interface that elementwise math is written against, and its NumPy implementation.

Values support Python's operators, except `//` and `%`. A Python number takes the type of the value
it meets. Code generators implement the same interface, so one formula serves every device.
"""

from typing import Any, Protocol, TypeAlias

import numpy as np

from quaver.ir.types import DType, f32, f64, i32

Value: TypeAlias = Any  # has `.dtype`


class Arithmetic(Protocol):
    def constant(self, number: float, dtype: DType) -> Value: ...

    def cast(self, x: Value, dtype: DType) -> Value:
        """Converts by value. Floats truncate towards zero and integers wrap."""

    def reinterpret(self, x: Value, dtype: DType) -> Value: ...

    def select(self, condition: Value, a: Value, b: Value) -> Value: ...

    def maximum(self, a: Value, b: Value) -> Value:
        """`a if a > b else b`, so a NaN on either side gives `b`."""

    def minimum(self, a: Value, b: Value) -> Value:
        """`a if a < b else b`."""

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """`a * b + c` with one rounding."""

    def quotient(self, a: Value, b: Value) -> Value:
        """Integer division towards zero; 0 where `b` is 0."""

    def abs(self, x: Value) -> Value: ...

    def sqrt(self, x: Value) -> Value: ...

    def floor(self, x: Value) -> Value: ...

    def round_even(self, x: Value) -> Value: ...

    def round_to_int(self, x: Value) -> Value:
        """The nearest int32, ties to even. `x` must be in range."""


class NumPyArithmetic:
    def constant(self, number: float, dtype: DType) -> Value:
        return np.array(number, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x.astype(dtype)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return x.view(dtype)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return np.where(condition, a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return np.where(a > b, a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return np.where(a < b, a, b)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        if np.result_type(a, b, c) != f32:
            return a * b + c
        # The product of two float32 numbers is exact in float64.
        a, b, c = (np.asarray(x, f32).astype(f64) for x in (a, b, c))
        return (a * b + c).astype(f32)

    def quotient(self, a: Value, b: Value) -> Value:
        return (a - np.fmod(a, b)) // b

    def abs(self, x: Value) -> Value:
        return np.abs(x)

    def sqrt(self, x: Value) -> Value:
        return np.sqrt(x)

    def floor(self, x: Value) -> Value:
        return np.floor(x)

    def round_even(self, x: Value) -> Value:
        return np.rint(x)

    def round_to_int(self, x: Value) -> Value:
        return np.rint(x).astype(i32)


NUMPY: Arithmetic = NumPyArithmetic()
