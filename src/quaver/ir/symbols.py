"""Finds and replaces the symbolic sizes in types, attributes, nodes and graphs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quaver.ir import dims
from quaver.ir.dims import Dim
from quaver.ir.graph import Graph, Node, Record
from quaver.ir.types import TensorType


def mentioned_symbols(value: Any) -> list[dims.Symbol]:
    """The symbols in a node's types and attributes, outside its subgraphs."""
    match value:
        case dims.Expr():
            return dims.symbols_in([value])
        case Node():
            return mentioned_symbols((value.types, value.op))
        case TensorType():
            return dims.symbols_in(value.shape)
        case Record():
            return mentioned_symbols(tuple(value.attributes().values()))
        case tuple():
            return [symbol for item in value for symbol in mentioned_symbols(item)]
    return []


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
