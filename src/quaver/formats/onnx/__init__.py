"""ONNX in and out. Protobuf and opsets stop here."""

from quaver.formats.onnx import elementwise, layers, quantized, shapes
from quaver.formats.onnx import quantized_contrib as quantized_contrib
from quaver.formats.onnx.importer import import_model, read_onnx

# The modules of converters register themselves on import.
__all__ = ["elementwise", "import_model", "layers", "quantized", "read_onnx", "shapes"]
