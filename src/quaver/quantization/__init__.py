"""The quantizer. docs/quantization.md is its guide."""

from quaver.quantization.config import Config
from quaver.quantization.fields import Annotation, Field
from quaver.quantization.pipeline import quantize
from quaver.quantization.statistics import QuantizationWarning, Statistics, collect_statistics

__all__ = [
    "Annotation",
    "Config",
    "Field",
    "QuantizationWarning",
    "Statistics",
    "collect_statistics",
    "quantize",
]
