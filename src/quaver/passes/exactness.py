"""Shields the arithmetic whose result is about to be rounded, or compared with a threshold.

Algebra may move a float's last bit, and a rounding turns that into a whole step: 41 * (1 / 41) is
just under 1. A rule cannot see a node's readers, so such nodes are marked before the rules run.
"""

from collections.abc import Callable
from dataclasses import dataclass

from quaver.ir import Graph, Node
from quaver.ir.rewrite import transform
from quaver.ops import Cast, Elementwise, Pointwise, Rearrangement
from quaver.ops.pointwise import FUNCTIONS

_ROUNDINGS = ("floor", "ceil", "round", "float_remainder", "float_modulo")
_REACH = 8  # operators before a rounding; any further, and a whole network could go unsimplified


@dataclass(frozen=True, eq=False)
class Exact(Elementwise):
    """The same function, which no rule may trade for one that rounds differently."""


def shielded(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """`change(graph)`, with those nodes marked as Exact while it runs."""
    marked = _marked(graph)
    changed = change(marked)
    return graph if changed.outputs == marked.outputs else transform(changed, _unmarked)


def _marked(graph: Graph) -> Graph:
    reach: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        if _is_stepped(node):
            left = _REACH
        elif isinstance(node.op, Pointwise | Rearrangement) and not _is_approximate(node):
            left = reach.get(node, 0) - 1
        else:
            continue
        if left > 0:
            for operand in node.inputs:
                if operand.dtype.kind == "f":
                    reach[operand] = max(left, reach.get(operand, 0))

    def mark(original: Node, node: Node) -> Node | None:
        if original not in reach or not isinstance(node.op, Elementwise):
            return None
        return Exact(node.op.function)(*node.inputs, sources=node.sources)

    return transform(graph, mark)


def _unmarked(original: Node, node: Node) -> Node | None:
    if not isinstance(node.op, Exact):
        return None
    return Elementwise(node.op.function)(*node.inputs, sources=node.sources)


def _is_stepped(node: Node) -> bool:
    if isinstance(node.op, Cast):
        return node.dtype.kind in "iu"
    if not isinstance(node.op, Elementwise):
        return False
    if FUNCTIONS[node.op.function].predicate:  # a test against 0 survives any positive factor
        return any(x.value is not None and x.value.any() for x in node.inputs)
    return node.op.function in _ROUNDINGS


def _is_approximate(node: Node) -> bool:
    """Runtimes differ in the last bit of exp and its like, so no model can count on that bit."""
    return isinstance(node.op, Elementwise) and FUNCTIONS[node.op.function].library is not None
