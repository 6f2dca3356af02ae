"""Checks a stored record's attributes against its class's annotations."""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quaver.ir.graph import Record

_annotations: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def check_attributes(kind: type[Record], attributes: dict[str, Any]) -> None:
    """Raises ValueError for an attribute that is unknown or of the wrong type."""
    annotations = _annotations(kind)
    for name, value in attributes.items():
        if name not in annotations or not _conforms(value, annotations[name]):
            raise ValueError(f"the attribute {name!r} of {kind.__name__} is not valid")


def _conforms(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple and isinstance(value, tuple):
        each = arguments[:1] * len(value) if arguments[1:] == (...,) else arguments
        return len(each) == len(value) and all(map(_conforms, value, each))
    if annotation is float:
        return isinstance(value, int | float)
    if annotation is int:
        return isinstance(value, int) and -(2**63) <= value < 2**64
    kind = origin or annotation
    if isinstance(kind, type) and issubclass(kind, str):  # enumerations are stored as their text
        return isinstance(value, str)
    if kind is NDArray:
        return isinstance(value, np.ndarray)
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)
