"""Host operators for running totals, Fourier transforms, determinants and bit patterns."""

from dataclasses import dataclass

import numpy as np

from quaver.ir import Array, Arrays, Checks, DType, Op, Sizes, TensorType, Types
from quaver.ir.types import boolean, f64

_ACCUMULATORS = {"sum": np.add, "prod": np.multiply}


@dataclass(frozen=True, eq=False)
class Cumulate(Op):
    """The running "sum" or "prod" along an axis."""

    kind: str
    axis: int

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(self.kind in _ACCUMULATORS and x.dtype != boolean, "bad kind or type")
        checks.require(0 <= self.axis < x.rank, "the axis is out of range")
        return x

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        (x,) = inputs
        return np.asarray(_ACCUMULATORS[self.kind].accumulate(x, self.axis, x.dtype))


@dataclass(frozen=True, eq=False)
class Fourier(Op):
    """The discrete Fourier transform of [..., length, 2]: real and imaginary parts come last."""

    inverse: bool = False

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(x.dtype.kind == "f" and x.rank > 1, "takes signals of floats")
        checks.equal(x.shape[-1], 2)
        checks.at_most(1, x.shape[-2])
        return x

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        (x,) = inputs
        signal = x[..., 0] + 1j * x[..., 1]
        result = np.fft.ifft(signal) if self.inverse else np.fft.fft(signal)
        return np.stack([result.real, result.imag], -1).astype(x.dtype)


@dataclass(frozen=True, eq=False)
class Determinant(Op):
    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(x.dtype.kind == "f" and x.rank > 1, "takes matrices of floats")
        checks.equal(*x.shape[-2:])
        return TensorType(x.dtype, x.shape[:-2])

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        return np.asarray(np.linalg.det(inputs[0].astype(f64)), inputs[0].dtype)


@dataclass(frozen=True, eq=False)
class Reinterpret(Op):
    """The same bits as another type of the same width."""

    dtype: DType

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        (x,) = inputs
        checks.require(x.dtype.itemsize == self.dtype.itemsize, "the types' widths differ")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        # Kernels count on a boolean being 0 or 1.
        return inputs[0].astype(boolean) if self.dtype == boolean else inputs[0].view(self.dtype)
