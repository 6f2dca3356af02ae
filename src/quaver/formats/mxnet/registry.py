"""The table of converters. A converter is a function of a `Layer`, then of its operands."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from quaver.ir import Node

Converter: TypeAlias = Callable[..., Node]
CONVERTERS: dict[str, Converter] = {}

F = TypeVar("F", bound=Converter)


def converts(*operators: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(operators, function))
        return function

    return register
