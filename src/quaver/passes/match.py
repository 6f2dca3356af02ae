"""Small questions that rewrite rules ask about a node."""

from quaver.ir import Array, Node
from quaver.ops import Broadcast, Elementwise, Rearrangement, Reduce


def call(node: Node, function: str) -> tuple[Node, ...] | None:
    """The operands, if the node is this elementwise function."""
    matches = isinstance(node.op, Elementwise) and node.op.function == function
    return node.inputs if matches else None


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


def unstretched(node: Node) -> Node:
    """The operand, if the node is a broadcast; otherwise the node."""
    return node.inputs[0] if isinstance(node.op, Broadcast) else node


def under_views(node: Node) -> Node:
    """The tensor that the node is a rearrangement of, or the node itself."""
    while isinstance(node.op, Rearrangement):
        (node,) = node.inputs
    return node


def reduced_axes(node: Node) -> tuple[int, ...]:
    """The axes whose positions a Reduce or a Pool combines."""
    return node.op.axes if isinstance(node.op, Reduce) else tuple(range(1, node.rank - 1))


def along_last_axis(array: Array) -> bool:
    """Whether the array is a scalar, or varies only along its last axis."""
    return array.size == 1 or array.size == array.shape[-1]
