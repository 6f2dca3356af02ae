"""Reaches the graphs that branches and loops hold."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from quaver.ir import Graph, Node
from quaver.ir.rewrite import transform


def with_subgraphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.op.graphs.values():
            yield from with_subgraphs(body)


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with `change` applied to each graph that its own nodes hold."""

    def changed(original: Node, node: Node) -> Node | None:
        held = node.op.graphs
        bodies = {name: change(body) for name, body in held.items()}
        if all(bodies[name].outputs == body.outputs for name, body in held.items()):
            return None
        op = replace(node.op, **bodies)  # type: ignore[type-var]
        return op(*node.inputs, sources=node.sources)

    return transform(graph, changed)
