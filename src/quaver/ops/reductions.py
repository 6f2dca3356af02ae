"""Reductions, and the normalisations built on them."""

from dataclasses import dataclass

import numpy as np

from quaver.ir import Array, Arrays, Checks, Op, Sizes, TensorType, Types
from quaver.ir.types import f64
from quaver.ops.window import identity_of

_REDUCERS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "max": np.fmax, "min": np.fmin}


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """Reduces the axes to size 1 by "sum", "mean", "prod", or "max" or "min", which skip NaN."""

    kind: str
    axes: tuple[int, ...]  # ascending

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(self.kind in _REDUCERS and x.dtype.kind != "b", "bad kind or type")
        checks.require(self.kind != "mean" or x.dtype.kind == "f", "a mean needs floats")
        valid = [axis for axis in range(x.rank) if axis in self.axes]
        checks.require(list(self.axes) == valid and bool(valid), f"bad axes {self.axes}")
        return TensorType(x.dtype, tuple(1 if a in valid else d for a, d in enumerate(x.shape)))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        (x,) = inputs
        wide = f64 if x.dtype.kind == "f" else x.dtype
        start = identity_of(self.kind, x.dtype)
        result = _REDUCERS[self.kind].reduce(x, self.axes, wide, keepdims=True, initial=start)
        if self.kind == "mean":
            result = result / np.prod([x.shape[axis] for axis in self.axes])
        return np.asarray(result, x.dtype)


class RowOp(Op):
    """A float operator that works on each row of the last axis and keeps the type."""

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(x.dtype.kind == "f" and x.rank > 0, "takes rows of floats")
        return x


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


@dataclass(frozen=True, eq=False)
class Softmax(RowOp):
    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return softmax(inputs[0])


@dataclass(frozen=True, eq=False)
class LayerNorm(RowOp):
    """`(x - mean) / sqrt(variance + epsilon)`. The gain and the shift are separate nodes."""

    epsilon: float

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        x = inputs[0].astype(f64)
        centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
        variance = np.square(centred).sum(-1, keepdims=True) / x.shape[-1]
        return np.asarray(centred / np.sqrt(variance + self.epsilon), inputs[0].dtype)
