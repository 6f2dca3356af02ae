"""Dimensions, types, the graph, and the tools that print, check and rewrite it."""

from quaver.ir.dims import Dim, Shape, Sizes, symbol
from quaver.ir.graph import Arrays, Constant, Feed, Graph, Input, Node, Op, Record, Result, Types
from quaver.ir.types import Array, Checks, Condition, DType, TensorType
from quaver.ir.verifier import verify

__all__ = [
    "Array",
    "Arrays",
    "Checks",
    "Condition",
    "Constant",
    "DType",
    "Dim",
    "Feed",
    "Graph",
    "Input",
    "Node",
    "Op",
    "Record",
    "Result",
    "Shape",
    "Sizes",
    "TensorType",
    "Types",
    "symbol",
    "verify",
]
