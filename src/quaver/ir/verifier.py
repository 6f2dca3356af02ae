"""Checks that a graph is well formed."""

from quaver.errors import ModelError
from quaver.ir.graph import Graph, Input


def verify(graph: Graph) -> None:
    """Raises ModelError unless every input is declared and every type follows from its rule."""
    for name, node in graph.inputs.items():
        if not isinstance(node.op, Input) or node.op.label != name:
            raise ModelError(f"the graph's input {name!r} is not an input node of that name")
    for node in graph.nodes:
        if isinstance(node.op, Input) and graph.inputs.get(node.op.label) is not node:
            raise ModelError(f"the input {node.op.label!r} is used but not declared")
        expected = node.op(*node.inputs).types
        if expected != node.types:
            raise ModelError(f"{node.label} has type {node.type}, but should have {expected[0]}")
        for attribute in node.op.attributes().values():
            if isinstance(attribute, Graph):
                verify(attribute)
