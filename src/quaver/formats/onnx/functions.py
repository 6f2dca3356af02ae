"""The standard's schemas: checking a node against one, and finding its function body."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, helper

from quaver.errors import ModelError
from quaver.formats.onnx.registry import Value
from quaver.ir import Node

_SINGLE = defs.OpSchema.FormalParameterOption.Single
Attributes = Mapping[str, onnx.AttributeProto]


def check_node(schema: Any, node: onnx.NodeProto, attributes: Attributes) -> None:
    """Refuses missing inputs and attributes of the wrong kind."""
    for index, formal in enumerate(schema.inputs):
        omitted = index >= len(node.input) or not node.input[index]
        # Resize in opsets 11 and 12 requires operands that exporters leave out all the same.
        if omitted and formal.option == _SINGLE and not (schema.name == "Resize" and index):
            raise ModelError(f"its input {formal.name} is missing")
    expected = schema.attributes if attributes else {}
    for name, attribute in attributes.items():
        if name in expected and attribute.type != int(expected[name].type):
            raise ModelError(f"its attribute {name} should be {expected[name].type.name.lower()}")


def standard_body(
    schema: Any, opset: int, node: onnx.NodeProto, attributes: Attributes, inputs: Sequence[Value]
) -> onnx.FunctionProto:
    """The function that the standard gives for this use of an operator."""
    if unknown := attributes.keys() - schema.attributes.keys():
        raise ModelError(f"its attribute {min(unknown)!r} is unknown")
    for name, formal in schema.attributes.items():
        if formal.required and name not in attributes:
            raise ModelError(f"its attribute {name} is missing")
    if schema.has_function:
        body = schema.get_function_with_opset_version(
            _fitting(schema.function_opset_versions, opset)
        )
    else:
        call = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
        for name, attribute in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        body = schema.get_context_dependent_function_with_opset_version(
            _fitting(schema.context_dependent_function_opset_versions, opset),
            call.SerializeToString(),
            [_type_of(value).SerializeToString() for value in inputs],
        )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise ModelError("the standard does not define it for these inputs and attributes")
    for formal in schema.attributes.values():
        if formal.default_value.type:
            function.attribute_proto.append(formal.default_value)
    return function


def _fitting(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: Value) -> onnx.TypeProto:
    if not isinstance(value, Node):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
