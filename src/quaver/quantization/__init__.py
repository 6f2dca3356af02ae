"""The quantizer. docs/quantization.md is its guide."""

from quaver.quantization.budget import BudgetError
from quaver.quantization.collect import QuantizationWarning, collect_statistics
from quaver.quantization.config import Config
from quaver.quantization.fields import Annotation, Field
from quaver.quantization.pipeline import quantize
from quaver.quantization.statistics import Statistics

__all__ = [
    "Annotation",
    "BudgetError",
    "Config",
    "Field",
    "QuantizationWarning",
    "Statistics",
    "collect_statistics",
    "quantize",
]
