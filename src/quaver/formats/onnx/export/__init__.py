"""Writes a graph as standard ONNX.

The graph is first rewritten into the forms that other runtimes look for: QDQ around each product,
and channels first. Each node is then spelt out on its own.
"""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from quaver.errors import ModelError, QuaverError
from quaver.formats import tied
from quaver.formats.onnx.export import closing, host, operators, quantized
from quaver.formats.onnx.export.channels_first import to_channels_first
from quaver.formats.onnx.export.fusible import close_products, products_as_matmul, tidy_for_fusion
from quaver.formats.onnx.export.lifting import lift
from quaver.formats.onnx.export.rows import shorten_row_epilogues
from quaver.formats.onnx.export.signs import to_unsigned
from quaver.formats.onnx.export.speed import obstacles
from quaver.formats.onnx.export.symmetric import to_symmetric
from quaver.formats.onnx.export.writer import Shared, Writer, element_type
from quaver.ir import Array, Graph
from quaver.ops import Quantize, Rounding
from quaver.ops.quantized import Requantize
from quaver.passes.integer import to_integer
from quaver.passes.subgraphs import with_bodies, with_subgraphs
from quaver.system.files import replacing

# The modules of emitters register themselves on import.
__all__ = ["PROFILES", "export_model", "host", "operators", "quantized", "write_onnx"]

PROFILES = ("default", "onnxruntime", "tensorrt")
INLINE_LIMIT = 2**31 - (1 << 26)  # bytes of weights; protobuf cannot hold 2 GB
_SMALL = 1024  # bytes; smaller tensors, shapes among them, always stay in the model file
_ALIGNMENT = 1 << 16  # lets a runtime map external tensors


def write_onnx(graph: Graph, path: str | os.PathLike[str], profile: str = "default") -> None:
    """Writes `path`, and beside it PATH.data if the weights are too large for one file."""
    path = Path(path)
    model, arrays = _spelt(graph, profile)
    if profile != "tensorrt":
        _warn_if_slow(graph, profile)
    with replacing(path) as scratch:
        if sum(array.nbytes for array in arrays.values()) > INLINE_LIMIT:
            _store_beside(model, arrays, path.with_name(f"{path.name}.data"))
        else:
            _store_inside(model, arrays)
        scratch.write_bytes(model.SerializeToString())


def export_model(graph: Graph, profile: str = "default") -> onnx.ModelProto:
    model, arrays = _spelt(graph, profile)
    _store_inside(model, arrays)
    return model


def _spelt(graph: Graph, profile: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    if profile not in PROFILES:
        raise QuaverError(f"the profile {profile!r} is unknown; choose {' or '.join(PROFILES)}")
    _refuse_rounding(graph)
    properties = graph.metadata.get("properties", {})
    with np.errstate(all="ignore"):
        graph = tied.stored_once(_prepared(to_integer(graph), profile))
    writer = Writer(Shared(reserved={*graph.inputs, *graph.outputs}, profile=profile))
    proto = writer.graph(graph, list(graph.inputs), list(graph.outputs))
    opsets = [helper.make_opsetid("", writer.shared.opset)]
    version = helper.find_min_ir_version_for(opsets)
    model = helper.make_model(
        proto, opset_imports=opsets, ir_version=version, producer_name="quaver"
    )
    helper.set_model_props(model, properties)
    return model, writer.shared.arrays


def _prepared(graph: Graph, profile: str) -> Graph:
    graph = lift(with_bodies(graph, lambda body: _prepared(body, profile)))
    if profile == "tensorrt":
        return to_channels_first(to_symmetric(graph), keep_pairs=True)
    graph = _with_fusible_products(graph, profile)
    if profile == "onnxruntime":
        graph = closing.with_float_weights(graph)
    return tidy_for_fusion(to_channels_first(shorten_row_epilogues(graph), keep_pairs=False))


def _with_fusible_products(lifted: Graph, profile: str) -> Graph:
    graph = close_products(to_unsigned(lifted))
    if profile == "onnxruntime":
        graph = closing.close_convolutions(graph)
    return products_as_matmul(graph)


def _warn_if_slow(graph: Graph, profile: str) -> None:
    with np.errstate(all="ignore"):
        graph = to_integer(graph)
        fusible = _with_fusible_products(lift(graph), profile)
    if reasons := list(obstacles(graph, fusible, profile)):
        warnings.warn(
            f"ONNX Runtime will {'; and '.join(reasons)}. Do not expect this file to be faster "
            "there than the original model",
            stacklevel=1,
        )


def _refuse_rounding(graph: Graph) -> None:
    for node in (node for part in with_subgraphs(graph) for node in part.nodes):
        op = node.op.target if isinstance(node.op, Requantize) else node.op
        if isinstance(op, Quantize) and op.rounding != Rounding.EVEN:
            raise ModelError(
                f"{node.label} rounds ties {op.rounding}, and ONNX rounds only to even; "
                "save it as .qvr, or quantize with the default rounding"
            )


def _store_inside(model: onnx.ModelProto, arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))


def _store_beside(model: onnx.ModelProto, arrays: dict[str, Array], path: Path) -> None:
    _store_inside(model, {name: x for name, x in arrays.items() if x.nbytes < _SMALL})
    with replacing(path) as scratch, scratch.open("wb") as file:
        for name, array in arrays.items():
            if array.nbytes >= _SMALL:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor = model.graph.initializer.add(name=name, dims=array.shape)
                tensor.data_type = element_type(array.dtype)
                tensor.data_location = TensorProto.EXTERNAL
                place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.ascontiguousarray(array).data)
