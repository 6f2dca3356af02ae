"""ONNX Runtime's Python interface on Quaver's engine: `import quaver.session as onnxruntime`."""

from quaver.session.inference import InferenceSession
from quaver.session.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from quaver.session.signature import ModelMetadata, NodeArg

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
