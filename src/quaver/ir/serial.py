"""A graph as plain data: a JSON value plus a list of arrays."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from quaver.errors import ModelError
from quaver.ir import dims
from quaver.ir.graph import Graph, Node, Op, Record
from quaver.ir.types import Array, TensorType


def encode(value: Any, arrays: list[Array]) -> Any:
    """The JSON form of a graph or attribute. Arrays are appended to `arrays`."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return {"float": value.hex()}
        case np.generic():
            return encode(value.item(), arrays)
        case tuple() | list():
            return [encode(item, arrays) for item in value]
        case np.ndarray():
            arrays.append(value)
            return {"array": len(arrays) - 1}
        case np.dtype():
            return {"dtype": value.name}
        case dims.Expr():
            return {"dim": encode(value.terms, arrays)}
        case dims.Symbol():
            return {"symbol": [value.name, value.least]}
        case dims.Apply():
            return {"apply": encode((value.function, value.left, value.right), arrays)}
        case TensorType():
            return {"type": encode((value.dtype, value.shape), arrays)}
        case Record():
            attributes = {k: encode(v, arrays) for k, v in value.attributes().items()}
            return {"record": [type(value).__name__, attributes]}
        case Graph():
            return {"graph": _encode_graph(value, arrays)}
    raise TypeError(f"cannot store a {type(value).__name__} in a model")


def _encode_graph(graph: Graph, arrays: list[Array]) -> dict[str, Any]:
    number = {node: index for index, node in enumerate(graph.nodes)}
    return {
        "nodes": [
            [encode(node.op, arrays), [number[x] for x in node.inputs], list(node.sources)]
            for node in graph.nodes
        ],
        "inputs": [[name, number[node]] for name, node in graph.inputs.items()],
        "outputs": [[name, number[node]] for name, node in graph.outputs.items()],
        "metadata": dict(graph.metadata),
    }


def decode(data: Any, arrays: Sequence[Array]) -> Any:
    """The inverse of `encode`. Types are inferred again, so the data cannot lie about them."""
    if isinstance(data, list):
        return tuple(decode(item, arrays) for item in data)
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    match tag:
        case "float":
            return float.fromhex(body)
        case "array":
            return arrays[body]
        case "dtype":
            return np.dtype(body)
        case "dim":
            return dims.polynomial(decode(body, arrays))
        case "symbol":
            return dims.Symbol(*body)
        case "apply":
            return dims.Apply(*decode(body, arrays))
        case "type":
            return TensorType(*decode(body, arrays))
        case "record" if body[0] in Record.kinds:
            return Record.kinds[body[0]](**{k: decode(v, arrays) for k, v in body[1].items()})
        case "record":
            raise ModelError(f"the operator {body[0]!r} is unknown; upgrade Quaver")
        case "graph":
            return _decode_graph(body, arrays)
    raise ValueError(f"unknown tag {tag!r}")


def _decode_graph(data: dict[str, Any], arrays: Sequence[Array]) -> Graph:
    nodes: list[Node] = []
    for stored, operands, sources in data["nodes"]:
        op = decode(stored, arrays)
        if not isinstance(op, Op):
            raise ValueError("a node has no operator")
        nodes.append(op(*(nodes[index] for index in operands), sources=tuple(sources)))
    inputs = {name: nodes[index] for name, index in data["inputs"]}
    outputs = {name: nodes[index] for name, index in data["outputs"]}
    return Graph(inputs, outputs, data["metadata"])


def digest(value: Any) -> str:
    """A hash of everything in a graph or attribute, weights included."""
    arrays: list[Array] = []
    hasher = hashlib.sha256(json.dumps(encode(value, arrays)).encode())
    for array in arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
