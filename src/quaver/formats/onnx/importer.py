"""Walks an ONNX model, converting each node and folding shape arithmetic as it goes."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from quaver.errors import ModelError
from quaver.formats.onnx.registry import CONVERTERS, Call
from quaver.ir import Dim, Graph, Node, symbol
from quaver.ir.rewrite import Rewriter
from quaver.ops import build
from quaver.passes.folding import FOLDING
from quaver.passes.simplify import simplify

Shapes = Mapping[str, Sequence[int | str | None]]


def read_onnx(path: Path, shapes: Shapes | None = None) -> Graph:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, OSError) as error:
        raise ModelError(f"{path} is not a readable ONNX model: {error}") from error
    if not model.graph.output:
        raise ModelError(f"{path} is not an ONNX model: it has no outputs")
    graph = _convert(model, shapes or {})
    del model  # the graph has its own copy of the weights
    return simplify(graph)


def import_model(model: onnx.ModelProto, shapes: Shapes | None = None) -> Graph:
    return simplify(_convert(model, shapes or {}))


def _convert(model: onnx.ModelProto, shapes: Shapes) -> Graph:
    _refuse_unsupported(model.graph)
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    values = {t.name: build.constant(numpy_helper.to_array(t)) for t in model.graph.initializer}
    inputs = {
        info.name: _input(info, shapes.get(info.name))
        for info in model.graph.input
        if info.name not in values
    }
    if unknown := [name for name in shapes if name not in inputs]:
        raise ModelError(f"{unknown[0]!r} is not an input; the model takes {', '.join(inputs)}")
    values.update(inputs)
    folder = Rewriter(FOLDING)
    for proto in model.graph.node:
        name = proto.name or proto.output[0]
        try:
            results = _convert_node(proto, values, opsets)
            values.update(zip(proto.output, folder.visit(results, (name,))))
        except ModelError as error:
            raise ModelError(f"{proto.op_type} node {name!r}: {error}") from None
    return Graph(inputs, {info.name: _lookup(values, info.name) for info in model.graph.output})


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _refuse_unsupported(graph: onnx.GraphProto) -> None:
    missing = Counter(
        f"{node.domain}.{node.op_type}".lstrip(".")
        for node in graph.node
        if (_domain(node.domain), node.op_type) not in CONVERTERS
    )
    if missing:
        listed = ", ".join(f"{name} (x{count})" for name, count in sorted(missing.items()))
        raise ModelError(f"unsupported operators: {listed}; export the model without them")


def _input(info: onnx.ValueInfoProto, pinned: Sequence[int | str | None] | None) -> Node:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise ModelError(f"input {info.name!r} is not a tensor")
    if not tensor.HasField("shape") and pinned is None:
        raise ModelError(f"input {info.name!r} has no shape; give it one with `shapes`")
    shape: list[Dim] = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbol(dim.dim_param if dim.dim_param.isidentifier() else f"{info.name}_{axis}")
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    if pinned is not None:
        if not tensor.HasField("shape"):
            shape = [symbol(f"{info.name}_{axis}") for axis in range(len(pinned))]
        if len(pinned) != len(shape):
            raise ModelError(f"input {info.name!r} has {len(shape)} axes, not {len(pinned)}")
        shape = [
            dim if size is None else symbol(size) if isinstance(size, str) else size
            for dim, size in zip(shape, pinned)
        ]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return build.placeholder(info.name, shape, dtype)


def _lookup(values: Mapping[str, Node], name: str) -> Node:
    if name not in values:
        raise ModelError(f"nothing defines the tensor {name!r}")
    return values[name]


def _convert_node(
    proto: onnx.NodeProto, values: Mapping[str, Node], opsets: Mapping[str, int]
) -> list[Node]:
    domain = _domain(proto.domain)
    converter = CONVERTERS[domain, proto.op_type]
    call = Call(proto.op_type, opsets.get(domain, 1), len(proto.output))
    inputs = [_lookup(values, name) if name else None for name in proto.input]
    attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
    try:
        inspect.signature(converter).bind(call, *inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"its inputs or attributes are not supported: {error}") from None
    result = converter(call, *inputs, **attributes)
    results = [result] if isinstance(result, Node) else list(result)
    if any(proto.output[len(results) :]):
        raise ModelError(f"only its first {len(results)} outputs are supported")
    return results


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
