"""Symbolic sizes agree with plain integers, and prove only what is true."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quaver import QuaverError
from quaver.ir import Checks, dims, symbol

n, m = symbol("n"), symbol("m", least=0)
POINTS = [{"n": a, "m": b} for a, b in itertools.product((1, 2, 3, 7, 100), (0, 1, 4, 33))]
SYMBOLIC = [operator.add, operator.sub, operator.mul, dims.floordiv, dims.minimum, dims.maximum]
PLAIN = [operator.add, operator.sub, operator.mul, operator.floordiv, min, max]

trees = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 7),
    lambda inner: st.tuples(st.integers(0, 5), inner, inner),
    max_leaves=7,
)


def fold(tree, functions, names):
    if isinstance(tree, tuple):
        return functions[tree[0]](*(fold(side, functions, names) for side in tree[1:]))
    return names.get(tree, tree)


@settings(max_examples=200)
@given(trees, trees)
def test_formulas_bounds_and_proofs_hold_at_every_point(first, second):
    a, b = (fold(tree, SYMBOLIC, {"n": n, "m": m}) for tree in (first, second))
    (low, high), proved = dims.bounds(a), dims.at_most(a, b)
    for point in POINTS:
        try:
            value, other = fold(first, PLAIN, point), fold(second, PLAIN, point)
        except ZeroDivisionError:
            continue
        assert dims.evaluate(a, point) == dims.substitute(a, point) == value
        assert low <= value <= high
        assert not proved or value <= other


def test_equal_formulas_are_equal_objects():
    assert (n + m) * (n - m) == n * n - m * m
    assert (n * m * 6 + n * 3) // (n * 3) == 2 * m + 1
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert dims.maximum(dims.maximum(n - 5, 0) - 1, 0) == dims.maximum(n - 6, 0)
    assert n - n == 0


def test_remainders_are_proved_to_be_in_range():
    assert dims.at_most(0, n % 7) and dims.at_most(n % 7, 6)
    assert not dims.at_most(n % 7, 5)


def test_a_formula_cannot_grow_without_bound():
    size = n
    with pytest.raises(QuaverError, match="pin the inputs' sizes"):
        for _ in range(50):
            size = dims.maximum(size - m, m - size)


def test_checks_refuse_what_is_false_and_keep_what_is_undecided():
    checks = Checks()
    assert checks.broadcast((n, 1, 3), (m, 1)) == (n, m, 3)
    assert not checks.conditions
    assert checks.broadcast((n,), (4,)) == (4,)
    assert list(map(str, checks.conditions)) == ["4 == n"]
    with pytest.raises(QuaverError, match="differ"):
        checks.equal(n, n + 1)
    with pytest.raises(QuaverError, match="exceeds"):
        checks.at_most(n, 0)


def test_a_formula_is_never_estimated_to_be_empty():
    assert dims.estimate((dims.symbol("samples") - 400) // 320 + 1) == 1
    assert dims.estimate(0) == 0
