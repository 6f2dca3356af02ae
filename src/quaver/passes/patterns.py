"""Recognises LayerNorm, GELU and attention by their structure.

The rules expect the forms that `algebra` leaves: constants on the right, division by a constant as
multiplication, and small powers as products.
"""

import math

from quaver.ir import Node
from quaver.ir.graph import in_order
from quaver.ir.rewrite import Rule, Uses
from quaver.ir.types import f32
from quaver.ops import (
    Attention,
    Broadcast,
    LayerNorm,
    MatMul,
    Reduce,
    Softmax,
    Transpose,
    Where,
    build,
)
from quaver.passes import match

_MASKING = -1e20  # adding this much to a score is the same as replacing it


def _replacing(new: Node, old: Node, *operands: Node) -> Node:
    """Gives `new` the names of all the nodes between the operands and `old`."""
    return new.standing_for(*in_order([old], known={*operands, *new.inputs}))


def _row_mean_of(node: Node) -> Node | None:
    is_mean = isinstance(node.op, Reduce) and node.op.kind == "mean"
    return node.inputs[0] if is_mean and node.op.attributes()["axes"] == (node.rank - 1,) else None


def _as_division(node: Node) -> tuple[Node, ...] | None:
    for a, b in match.either_order(node, "mul"):
        if (inverse := match.call(b, "div")) and match.scalar(inverse[0]) == 1:
            return a, inverse[1]
    return match.call(node, "div")


def layer_norm(node: Node, uses: Uses) -> Node | None:
    if not (division := _as_division(node)) or not (root := match.call(division[1], "sqrt")):
        return None
    centred = division[0]
    difference, shifted = match.call(centred, "sub"), match.with_constant(root[0], "add")
    if not difference or not shifted or shifted[1].size != 1:
        return None
    x, squares = difference[0], _row_mean_of(shifted[0])
    if _row_mean_of(difference[1]) is not x or not squares:
        return None
    if match.call(squares, "mul") != (centred, centred):
        return None
    return _replacing(LayerNorm(shifted[1].item())(x), node)


def _factors(node: Node, depth: int = 3) -> tuple[float, list[Node]]:
    """A product as its scalar coefficient and its other factors."""
    if (number := match.scalar(node)) is not None:
        return number, []
    if depth and (operands := match.call(node, "mul")):
        (a, left), (b, right) = (_factors(x, depth - 1) for x in operands)
        return a * b, left + right
    return 1.0, [node]


def _is_multiple(node: Node, coefficient: float, x: Node, power: int = 1) -> bool:
    found, factors = _factors(node, 6)
    inner, base = _factors(x, 1)
    if factors == [x] * power:
        return math.isclose(found, coefficient, rel_tol=1e-4)
    return factors == base * power and math.isclose(found, coefficient * inner**power, rel_tol=1e-4)


def _is_tanh_argument(node: Node, x: Node) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 * x^3), also with x factored out."""
    coefficient, factors = _factors(node)
    if not math.isclose(coefficient, math.sqrt(2 / math.pi), rel_tol=1e-4):
        return False
    rest = [factor for factor in factors if factor is not x]
    return len(rest) == 1 and any(
        (len(factors) == 1 and a is x and _is_multiple(b, 0.044715, x, 3))
        or (len(factors) == 2 and match.scalar(a) == 1 and _is_multiple(b, 0.044715, x, 2))
        for a, b in match.either_order(rest[0], "add")
    )


def gelu(node: Node, uses: Uses) -> Node | None:
    if node.dtype.kind != "f" or not match.call(node, "mul"):
        return None
    coefficient, factors = _factors(node, 2)
    if coefficient != 0.5 or len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        shifted = match.with_constant(gate, "add")
        if not shifted or not (shifted[1] == 1).all() or x.shape != node.shape:
            continue
        if (erf := match.call(shifted[0], "erf")) and _is_multiple(erf[0], math.sqrt(0.5), x):
            return _replacing(build.apply("gelu", x), node)
        if (tanh := match.call(shifted[0], "tanh")) and _is_tanh_argument(tanh[0], x):
            return _replacing(build.apply("gelu_tanh", x), node)
    return None


def _unscaled(node: Node) -> tuple[Node, float]:
    found = match.with_constant(node, "mul")
    return (found[0], found[1].item()) if found and found[1].size == 1 else (node, 1.0)


def _scores(node: Node, uses: Uses) -> tuple[Node, float, list[Node]] | None:
    """Reads a node as `product * scale + sum(biases)`."""
    if uses[node] > 1:
        return None
    inner, scale = _unscaled(node)
    if isinstance(inner.op, MatMul) and uses[inner] == 1:
        return inner, scale, []
    for a, bias in match.either_order(node, "add"):
        if a.shape == node.shape and (found := _scores(a, uses)):
            return found[0], found[1], [*found[2], bias]
    if isinstance(node.op, Where):
        condition, *branches = node.inputs
        for kept in (0, 1):
            other = branches[1 - kept]
            fill = match.scalar(other.inputs[0] if isinstance(other.op, Broadcast) else other)
            if fill is None or fill > _MASKING or branches[kept].shape != node.shape:
                continue
            if found := _scores(branches[kept], uses):
                biases = (fill, 0.0) if kept else (0.0, fill)
                return found[0], found[1], [*found[2], build.where(condition, *biases)]
    return None


def attention(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, MatMul) or node.dtype != f32 or uses[node.inputs[0]] > 1:
        return None
    weights, value = node.inputs
    guarded = isinstance(weights.op, Where) and match.scalar(weights.inputs[1]) == 0
    if guarded:
        if match.call(weights.inputs[0], "is_nan") != weights.inputs[2:]:
            return None
        weights = weights.inputs[2]
    if not isinstance(weights.op, Softmax) or uses[weights] > 1 + guarded:
        return None
    if not (found := _scores(weights.inputs[0], uses)):
        return None
    product, scale, biases = found
    (query, query_scale), (turned, key_scale) = map(_unscaled, product.inputs)
    key = build.move_axis(turned, -1, -2)
    if isinstance(turned.op, Transpose):  # a scale may sit under the transpose
        inner, more = _unscaled(turned.inputs[0])
        key, key_scale = build.move_axis(turned.op(inner), -1, -2), key_scale * more
    if any(x.value is not None for x in (query, turned, value)):
        return None  # a dense layer, which the quantizer should see
    while len(biases) > 1:
        biases = [build.add(*biases[:2]), *biases[2:]]
    small = [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in biases]
    fused = Attention(scale * query_scale * key_scale, guarded)(query, key, value, *small)
    if fused.shape != node.shape:
        return None
    return fused.standing_for(product, weights, node)


PATTERNS: list[Rule] = [layer_norm, gelu, attention]
