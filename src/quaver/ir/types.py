"""Tensor types, and the conditions on sizes that type rules leave for run time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quaver.errors import ModelError
from quaver.ir import dims, limits
from quaver.ir.dims import Dim, Shape, Sizes

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

boolean: DType = np.dtype(np.bool_)
u8: DType = np.dtype(np.uint8)
i8: DType = np.dtype(np.int8)
u16: DType = np.dtype(np.uint16)
i16: DType = np.dtype(np.int16)
u32: DType = np.dtype(np.uint32)
i32: DType = np.dtype(np.int32)
u64: DType = np.dtype(np.uint64)
i64: DType = np.dtype(np.int64)
f16: DType = np.dtype(np.float16)
f32: DType = np.dtype(np.float32)
f64: DType = np.dtype(np.float64)
DTYPES = (boolean, u8, i8, u16, i16, u32, i32, u64, i64, f16, f32, f64)


def holds_number(dtype: DType, number: float) -> bool:
    """Whether the number is within the type's range."""
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
    return True


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ModelError(f"tensors of type {self.dtype} are not supported")
        shape = tuple(d if isinstance(d, dims.Expr) else int(d) for d in self.shape)
        if any(isinstance(d, int) and d < 0 for d in shape):
            raise ModelError(f"the shape {list(shape)} has a negative size")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if len(shape) > limits.LARGEST_RANK:
            raise ModelError(f"a tensor has {len(shape)} axes; the limit is {limits.LARGEST_RANK}")
        # Empty and symbolic axes count as 1: strides must fit even where nothing is stored.
        fixed = [d for d in shape if isinstance(d, int) and d]
        if math.prod(fixed) * self.dtype.itemsize > limits.LARGEST_TENSOR:
            raise ModelError(
                f"a tensor of {self} exceeds the limit of {limits.LARGEST_TENSOR >> 30} GiB"
            )
        if max(fixed, default=0) > limits.LARGEST_SIZE:
            raise ModelError(f"an axis of {self} exceeds the limit of {limits.LARGEST_SIZE}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Condition:
    """`left == right`, or `left <= right`, to be checked once the sizes are known."""

    left: Dim
    relation: str
    right: Dim

    def holds(self, sizes: Sizes) -> bool:
        left, right = dims.evaluate_shape((self.left, self.right), sizes)
        return left == right if self.relation == "==" else left <= right

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


@dataclass
class Checks:
    """What a type rule requires: refused now if false, kept as a condition if undecided."""

    conditions: list[Condition] = field(default_factory=list)

    def require(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise ModelError(complaint)

    def at_most(self, a: Dim, b: Dim) -> None:
        if not dims.at_most(a, b):
            self.require(not dims.at_most(b + 1, a), f"size {a} exceeds {b}")
            self.conditions.append(Condition(a, "<=", b))

    def equal(self, a: Dim, b: Dim) -> Dim:
        """Requires two sizes to agree, and returns the simpler one."""
        if a == b:
            return a
        self.require(not isinstance(a - b, int), f"sizes {a} and {b} differ")
        a, b = sorted((a, b), key=lambda d: (isinstance(d, dims.Expr), len(str(d)), str(d)))
        match dims.as_atom(b):
            case dims.Apply("min", left, right) if a in (left, right):
                self.at_most(a, right if a == left else left)
            case _:
                self.conditions.append(Condition(a, "==", b))
        return a

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's rule, except that a symbolic size is never stretched, even when it is 1."""
        result: list[Dim] = [1] * max(map(len, shapes), default=0)
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if size != 1:
                    result[axis] = size if result[axis] == 1 else self.equal(result[axis], size)
        return tuple(result)
