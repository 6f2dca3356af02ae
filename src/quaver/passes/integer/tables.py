"""A function of one 8-bit tensor, however it is spelt, becomes a table of 256 entries."""

import numpy as np

from quaver.ir import Graph, Node
from quaver.ir.graph import in_order
from quaver.ir.rewrite import transform
from quaver.ir.types import i32
from quaver.ops import Elementwise, Gather, Pointwise, Quantize, build
from quaver.ops.pointwise import FUNCTIONS
from quaver.passes.integer.regions import applied, in_epilogue

_CHEAP_CURVES = ("abs", "sqrt")


def make_tables(graph: Graph) -> Graph:
    arguments = _arguments(graph)
    mapped: dict[Node, Node] = {}

    def tabulate(original: Node, node: Node) -> Node:
        if isinstance(node.op, Quantize) and (x := arguments.get(original)):
            steps = [step for step in in_order([original], known={x}) if step.inputs]
            if _wants_table(steps, x):
                # Entries 128 to 255 serve int8's negative values, which index from the end.
                every = np.arange(256, dtype=np.uint8).view(x.dtype)
                table = build.constant(applied(original, x, every).reshape(-1))
                curves = [step for step in steps if _is_curved(step)]
                node = Gather(0)(table, build.cast(mapped[x], i32)).standing_for(*curves, *steps)
        mapped[original] = node
        return node

    return transform(graph, tabulate) if arguments else graph


def _arguments(graph: Graph) -> dict[Node, Node]:
    """For each node that is an elementwise function of a single 8-bit tensor, that tensor."""
    arguments: dict[Node, Node] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Pointwise) or node.conditions:
            continue
        constants = [x.value for x in node.inputs if x.value is not None]
        if any(array.size > 1 for array in constants + node.op.parameters(node.rank)):
            continue
        origins = {arguments.get(x, x) for x in node.inputs if x.value is None}
        if len(origins) == 1:
            (x,) = origins
            if x.dtype.kind in "iu" and x.dtype.itemsize == 1 and x.shape == node.shape:
                arguments[node] = x
    return arguments


def _is_costly(step: Node) -> bool:
    assert isinstance(step.op, Pointwise)
    if not step.op.compiles([x.dtype for x in step.inputs]):
        return True
    return isinstance(step.op, Elementwise) and FUNCTIONS[step.op.function].library is not None


def _is_curved(step: Node) -> bool:
    if _is_costly(step):
        return True
    if not isinstance(step.op, Elementwise):
        return False
    variables = [x.value is None for x in step.inputs]
    if step.op.function in ("mul", "fma"):
        return variables[0] and variables[1]
    return variables[1] if step.op.function == "div" else step.op.function in _CHEAP_CURVES


def _wants_table(steps: list[Node], x: Node) -> bool:
    """A lookup is a scalar load. A few vector instructions in a product's epilogue beat it."""
    return any(map(_is_costly, steps)) or (any(map(_is_curved, steps)) and not in_epilogue(x))
