"""Operators that compute each element from the same element of their (broadcast) operands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quaver.ir import Array, Arrays, Checks, DType, Op, Sizes, TensorType, Types
from quaver.ir.types import boolean, f16, f32, f64, holds_number
from quaver.ops import transcendental
from quaver.ops.arithmetic import NUMPY, Arithmetic, Value


class Pointwise(Op):
    """The meaning is `compute`, which NumPy evaluates and the code generators fuse."""

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        return dtypes[0]

    def parameters(self, rank: int) -> list[Array]:
        """Attributes that broadcast against the operands, and follow them into `compute`."""
        return []

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        raise NotImplementedError

    def compiles(self, dtypes: Sequence[DType]) -> bool:
        """Whether `compute` is defined for these operand types; otherwise it runs on the host."""
        return True

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        shape = checks.broadcast(*(x.shape for x in inputs))
        for parameter in self.parameters(len(shape)):
            checks.require(checks.broadcast(shape, parameter.shape) == shape, "bad parameter size")
        return TensorType(self.result_dtype(checks, [x.dtype for x in inputs]), shape)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        rank = max(x.ndim for x in inputs)
        return np.asarray(self.compute(NUMPY, [*inputs, *self.parameters(rank)]))


@dataclass(frozen=True)
class Function:
    arity: int
    kinds: str  # the NumPy kinds of operand that it accepts
    formula: Callable[..., Value] | None  # None: no kernel, the host runs `library`
    library: Callable[..., Array] | None = None  # for float64, where `formula` is too coarse
    predicate: bool = False


def _divide(m: Arithmetic, a: Value, b: Value) -> Value:
    return a / b if a.dtype.kind == "f" else m.quotient(a, b)


def _keeping_nan(m: Arithmetic, a: Value, result: Value) -> Value:
    return m.select(a != a, a, result) if a.dtype.kind == "f" else result


def _sign(m: Arithmetic, x: Value) -> Value:
    return _keeping_nan(m, x, m.cast(x > 0, x.dtype) - m.cast(x < 0, x.dtype))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


def _remainder(m: Arithmetic, a: Value, b: Value) -> Value:
    return a - m.quotient(a, b) * b


def _modulo(m: Arithmetic, a: Value, b: Value) -> Value:
    rest = _remainder(m, a, b)
    return m.select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _log1p(m: Arithmetic, x: Value) -> Value:
    rounded = x + 1.0  # the second factor makes up for this rounding
    corrected = transcendental.log(m, rounded) * (x / (rounded - 1.0))
    return m.select((rounded == 1.0) | (x == math.inf), x, corrected)


def _expm1(m: Arithmetic, x: Value) -> Value:
    series = x * transcendental.polynomial(m, x, [1 / math.factorial(n) for n in range(1, 8)])
    return m.select(m.abs(x) < 0.25, series, transcendental.exp(m, x) - 1.0)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind != "i":
        return np.asarray(np.power(a, b))
    # NumPy refuses negative integer powers, which truncate to 0 unless the base is 1 or -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


_erf = np.vectorize(math.erf, otypes=[f64])

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, "fiu", lambda m, a, b: a + b),
    "sub": Function(2, "fiu", lambda m, a, b: a - b),
    "mul": Function(2, "fiu", lambda m, a, b: a * b),
    "div": Function(2, "fiu", _divide),
    "fma": Function(3, "f", lambda m, a, b, c: m.fma(a, b, c)),
    "max": Function(2, "fiu", lambda m, a, b: _keeping_nan(m, a, m.maximum(a, b))),
    "min": Function(2, "fiu", lambda m, a, b: _keeping_nan(m, a, m.minimum(a, b))),
    "neg": Function(1, "fi", lambda m, x: -x),
    "abs": Function(1, "fiu", lambda m, x: m.abs(x)),
    "sign": Function(1, "fiu", _sign),
    "sqrt": Function(1, "f", lambda m, x: m.sqrt(x)),
    "floor": Function(1, "f", lambda m, x: m.floor(x)),
    "ceil": Function(1, "f", lambda m, x: -m.floor(-x)),
    "round": Function(1, "f", lambda m, x: m.round_even(x)),
    "exp": Function(1, "f", transcendental.exp, np.exp),
    "log": Function(1, "f", transcendental.log, np.log),
    "erf": Function(1, "f", transcendental.erf, _erf),
    "tanh": Function(1, "f", transcendental.tanh, np.tanh),
    "sigmoid": Function(1, "f", transcendental.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "gelu": Function(1, "f", transcendental.gelu, lambda x: x / 2 * (1 + _erf(x / math.sqrt(2)))),
    "gelu_tanh": Function(1, "f", transcendental.gelu_tanh, _gelu_tanh),
    "pow": Function(2, "fiu", None, _power),
    "log1p": Function(1, "f", _log1p, np.log1p),
    "expm1": Function(1, "f", _expm1, np.expm1),
    "remainder": Function(2, "iu", _remainder),  # has the dividend's sign
    "modulo": Function(2, "iu", _modulo),  # has the divisor's sign
    "float_remainder": Function(2, "f", None, np.fmod),
    "float_modulo": Function(2, "f", None, np.mod),
    "shift_left": Function(2, "iu", None, np.left_shift),
    "shift_right": Function(2, "iu", None, np.right_shift),
    **{
        name: Function(1, "f", None, getattr(np, name))
        for name in "sin cos tan sinh cosh asin acos atan asinh acosh atanh".split()
    },
    "and": Function(2, "biu", lambda m, a, b: a & b),
    "or": Function(2, "biu", lambda m, a, b: a | b),
    "xor": Function(2, "biu", lambda m, a, b: a ^ b),
    "not": Function(1, "biu", lambda m, x: ~x),
    "equal": Function(2, "bfiu", lambda m, a, b: a == b, predicate=True),
    "less": Function(2, "fiu", lambda m, a, b: a < b, predicate=True),
    "less_equal": Function(2, "fiu", lambda m, a, b: a <= b, predicate=True),
    "is_nan": Function(1, "f", lambda m, x: x != x, predicate=True),
}


@dataclass(frozen=True, eq=False)
class Elementwise(Pointwise):
    function: str  # a key of FUNCTIONS

    @property
    def name(self) -> str:
        return self.function

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(self.function in FUNCTIONS, "the function is unknown")
        function = FUNCTIONS[self.function]
        checks.require(len(dtypes) == function.arity, f"takes {function.arity} operands")
        checks.require(len(set(dtypes)) == 1, "the operands' types differ")
        checks.require(dtypes[0].kind in function.kinds, "is not defined for this type")
        return boolean if function.predicate else dtypes[0]

    def compiles(self, dtypes: Sequence[DType]) -> bool:
        function = FUNCTIONS[self.function]
        return function.formula is not None and (function.library is None or dtypes[0] == f32)

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        formula = FUNCTIONS[self.function].formula
        assert formula is not None
        return formula(m, *operands)

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        library, dtype = FUNCTIONS[self.function].library, inputs[0].dtype
        if library is None or self.compiles([dtype]):
            return super().evaluate(sizes, inputs)
        wide = [x.astype(f64) if dtype in (f16, f32) else x for x in inputs]
        return np.asarray(library(*wide)).astype(dtype)


@dataclass(frozen=True, eq=False)
class Where(Pointwise):
    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        condition, a, b = dtypes
        checks.require(condition == boolean, "the condition must be boolean")
        checks.require(a == b, "the branches' types differ")
        return a

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        return m.select(*operands)


@dataclass(frozen=True, eq=False)
class Cast(Pointwise):
    dtype: DType

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(len(dtypes) == 1, "takes one operand")
        return self.dtype

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        return m.cast(operands[0], self.dtype)


@dataclass(frozen=True, eq=False)
class Clip(Pointwise):
    """Limits to constant bounds, either of which may be absent. ReLU is `Clip(0, None)`."""

    low: float | None
    high: float | None

    def result_dtype(self, checks: Checks, dtypes: Sequence[DType]) -> DType:
        checks.require(len(dtypes) == 1 and dtypes[0] != boolean, "takes one tensor of numbers")
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        checks.require(all(holds_number(dtypes[0], x) for x in bounds), "a bound is out of range")
        return dtypes[0]

    def compute(self, m: Arithmetic, operands: Sequence[Value]) -> Value:
        (x,) = operands
        if self.low is not None:
            x = m.maximum(m.constant(self.low, x.dtype), x)
        if self.high is not None:
            x = m.minimum(m.constant(self.high, x.dtype), x)
        return x
