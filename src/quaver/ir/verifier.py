"""Checks that a graph is well formed."""

from collections.abc import Iterable

from quaver.errors import ModelError
from quaver.ir import dims, limits
from quaver.ir.graph import Graph, Input, Node
from quaver.ir.symbols import mentioned_symbols


def verify(graph: Graph) -> None:
    """Raises ModelError unless inputs are declared, types follow and every size has a source."""
    _verify(graph, set(), 0)


def _verify(graph: Graph, outer_sizes: set[str], depth: int) -> None:
    if depth > limits.DEEPEST_NESTING:
        raise ModelError(f"subgraphs nest deeper than the limit of {limits.DEEPEST_NESTING}")
    for name, node in graph.inputs.items():
        if not isinstance(node.op, Input) or node.op.label != name:
            raise ModelError(f"the graph's input {name!r} is not an input node of that name")
    known = outer_sizes | _sizes_shown_by(graph.inputs.values())
    for node in graph.nodes:
        if isinstance(node.op, Input) and graph.inputs.get(node.op.label) is not node:
            raise ModelError(f"the input {node.op.label!r} is used but not declared")
        expected = node.op(*node.inputs).types
        if expected != node.types:
            raise ModelError(f"{node.label} has type {node.type}, but should have {expected[0]}")
        for subgraph in node.op.graphs.values():
            _verify(subgraph, known, depth + 1)
        if node.op.defines_sizes:
            known |= _sizes_shown_by([node])
        for symbol in mentioned_symbols(node.op):
            if symbol.name not in known:
                raise ModelError(f"{node.label} uses the size {symbol}, which nothing defines")


def _sizes_shown_by(nodes: Iterable[Node]) -> set[str]:
    sizes = (size for node in nodes for declared in node.types for size in declared.shape)
    return {symbol.name for symbol in map(dims.as_symbol, sizes) if symbol}
