"""ONNX in and out. Protobuf and opsets stop here."""

import importlib

from quaver.formats.onnx.importer import import_model, read_onnx

__all__ = ["import_model", "read_onnx"]

# The modules of converters register themselves on import.
for _module in """
    contrib control einsum elementwise indexing layers normalization numerical padding pooling
    quantized quantized_contrib recurrent reductions resize sampling selection sequences shapes
""".split():
    importlib.import_module(f"{__name__}.{_module}")
