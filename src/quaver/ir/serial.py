"""A graph as plain data: a JSON value plus a list of arrays."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from quaver.errors import ModelError
from quaver.ir import dims, limits
from quaver.ir.graph import Graph, Node, Op, Record
from quaver.ir.schema import check_attributes
from quaver.ir.types import DTYPES, Array, TensorType

T = TypeVar("T")
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    NotImplementedError,
    RecursionError,
)
_DTYPES = {dtype.name: dtype for dtype in DTYPES}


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
    """The inverse of `encode`. Types are inferred again, so the data cannot lie about them.

    Data that `encode` cannot have written raises ModelError, or one of MALFORMED.
    """
    if isinstance(data, list):
        return tuple(decode(item, arrays) for item in data)
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    match tag, body:
        case "float", str():
            return float.fromhex(body)
        case "array", int():
            return _at(arrays, body)
        case "dtype", str() if body in _DTYPES:
            return _DTYPES[body]
        case "dim", list():
            return dims.polynomial(map(_checked_term, decode(body, arrays)))
        case "symbol", [str(name), 0 | 1 as least]:
            return dims.Symbol(name, int(least))
        case "apply", [str(function), *sides] if function in dims.FUNCTIONS:
            return dims.Apply(function, *(_checked_dim(decode(x, arrays)) for x in sides))
        case "type", [{"dtype": _} as dtype, list(shape)]:
            return TensorType(
                decode(dtype, arrays), tuple(map(_checked_dim, decode(shape, arrays)))
            )
        case "record", [str(name), dict(stored)]:
            if name not in Record.kinds:
                raise ModelError(f"the operator {name!r} is unknown; upgrade Quaver")
            attributes = {key: decode(value, arrays) for key, value in stored.items()}
            check_attributes(Record.kinds[name], attributes)
            return Record.kinds[name](**attributes)
        case "graph", dict():
            return _decode_graph(body, arrays)
    raise ValueError(f"an entry tagged {tag[:20]!r} is not valid")


def _at(items: Sequence[T], index: Any) -> T:
    if not isinstance(index, int) or not 0 <= index < len(items):
        raise ValueError("it refers to a node or array that does not come before")
    return items[index]


def _checked_dim(dim: Any) -> dims.Dim:
    if not isinstance(dim, int | dims.Expr):
        raise ValueError("a size is not valid")
    return dim


def _checked_term(term: Any) -> tuple[dims.Monomial, int]:
    atoms, factor = term
    if not isinstance(factor, int) or not all(isinstance(x, dims.Atom) for x in atoms):
        raise ValueError("a size is not valid")
    return atoms, factor


def _decode_graph(data: dict[str, Any], arrays: Sequence[Array]) -> Graph:
    if len(data["nodes"]) > limits.MOST_NODES:
        raise ModelError(f"it has more nodes than the limit of {limits.MOST_NODES:,}")
    nodes: list[Node] = []
    for stored, operands, sources in data["nodes"]:
        op = decode(stored, arrays)
        if not isinstance(op, Op) or not all(isinstance(name, str) for name in sources):
            raise ValueError("a node is not valid")
        nodes.append(op(*(_at(nodes, index) for index in operands), sources=tuple(sources)))
    inputs = {name: _at(nodes, index) for name, index in data["inputs"]}
    outputs = {name: _at(nodes, index) for name, index in data["outputs"]}
    if not all(isinstance(x, str) for x in outputs) or not isinstance(data["metadata"], dict):
        raise ValueError("a name or the metadata is not valid")
    return Graph(inputs, outputs, data["metadata"])


def digest(value: Any) -> str:
    """A hash of everything in a graph or attribute, weights included."""
    arrays: list[Array] = []
    hasher = hashlib.sha256(json.dumps(encode(value, arrays)).encode())
    for array in arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
