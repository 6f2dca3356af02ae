"""Reaches the graphs that branches and loops hold."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from quaver.ir import Graph, Node
from quaver.ir.rewrite import transform


def _held(node: Node) -> dict[str, Graph]:
    return {name: x for name, x in node.op.attributes().items() if isinstance(x, Graph)}


def with_subgraphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in _held(node).values():
            yield from with_subgraphs(body)


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with `change` applied to each graph that its own nodes hold."""

    def changed(original: Node, node: Node) -> Node | None:
        held = _held(node)
        bodies = {name: change(body) for name, body in held.items()}
        if all(bodies[name].outputs == body.outputs for name, body in held.items()):
            return None
        op = replace(node.op, **bodies)  # type: ignore[type-var]
        return op(*node.inputs, sources=node.sources)

    return transform(graph, changed)
