"""Fixes or renames the symbolic sizes of a graph's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from quaver.errors import ModelError
from quaver.ir import Dim, Graph, Node, Record, TensorType, dims
from quaver.passes.simplify import simplify


def pin_shapes(graph: Graph, shapes: Mapping[str, Sequence[int | str | None]]) -> Graph:
    values: dict[str, Dim] = {}
    for name, shape in shapes.items():
        if name not in graph.inputs:
            raise ModelError(f"{name!r} is not an input; the model takes {', '.join(graph.inputs)}")
        declared = graph.inputs[name].type
        fits = len(shape) == declared.rank
        for dim, size in zip(declared.shape, shape):
            if size is not None:
                wanted = dims.symbol(size) if isinstance(size, str) else size
                symbol = dims.as_symbol(dim)
                fits = (
                    fits and (values.setdefault(symbol.name, wanted) if symbol else dim) == wanted
                )
        if not fits:
            raise ModelError(f"the shape {list(shape)} does not fit input {name!r}, {declared}")
    return simplify(substituted(graph, values))


def substituted(value: Any, values: Mapping[str, Dim]) -> Any:
    """A graph or attribute with symbols replaced throughout."""
    match value:
        case dims.Expr():
            return dims.substitute(value, values)
        case tuple():
            return tuple(substituted(item, values) for item in value)
        case TensorType():
            return TensorType(value.dtype, substituted(value.shape, values))
        case Record():
            changes = {k: substituted(v, values) for k, v in value.attributes().items()}
            return replace(value, **changes)  # type: ignore[type-var]
        case Graph():
            mapped: dict[Node, Node] = {}
            for node in value.nodes:
                op = substituted(node.op, values)
                mapped[node] = op(*(mapped[x] for x in node.inputs), sources=node.sources)
            inputs, outputs = (
                {name: mapped[node] for name, node in ends.items()}
                for ends in (value.inputs, value.outputs)
            )
            return Graph(inputs, outputs, value.metadata)
    return value
