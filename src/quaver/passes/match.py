"""Small questions that rewrite rules ask about a node."""

import math

from quaver.ir import Array, Node
from quaver.ops import Elementwise


def call(node: Node, function: str) -> tuple[Node, ...] | None:
    """The operands, if the node is this elementwise function."""
    return (
        node.inputs if isinstance(node.op, Elementwise) and node.op.function == function else None
    )


def either_order(node: Node, function: str) -> list[tuple[Node, Node]]:
    """Both orders of a commutative function's operands, or nothing."""
    operands = call(node, function)
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []


def with_constant(node: Node, function: str) -> tuple[Node, Array] | None:
    """(x, c) if the node is `function(x, c)` and the constant does not enlarge x."""
    operands = call(node, function)
    if not operands or len(operands) != 2:
        return None
    if operands[1].value is not None and operands[0].shape == node.shape:
        return operands[0], operands[1].value
    return None


def scalar(node: Node) -> float | None:
    value = node.value
    return value.item() if value is not None and value.size == 1 else None


def is_near(node: Node, number: float) -> bool:
    """Exporters print constants such as sqrt(2) to five digits or so."""
    value = scalar(node)
    return value is not None and math.isclose(value, number, rel_tol=2e-5)


def along_last_axis(array: Array) -> bool:
    """Whether the array is a scalar, or varies only along its last axis."""
    return array.size == 1 or array.size == array.shape[-1]
