"""The table of converters, and what a converter may ask about its operands.

A converter is a function of a `Call`, then the ONNX node's inputs (None where one is omitted), then
its attributes as keywords. An attribute that it does not name is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from quaver.errors import ModelError
from quaver.ir import Array, Dim, Node
from quaver.passes.folding import symbolic_value

Converter: TypeAlias = Callable[..., Node | Sequence[Node]]
CONVERTERS: dict[tuple[str, str], Converter] = {}

F = TypeVar("F", bound=Converter)


@dataclass(frozen=True)
class Call:
    operator: str
    opset: int
    output_count: int


def converts(*operators: str, domain: str = "") -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update({(domain, operator): function for operator in operators})
        return function

    return register


def known_value(node: Node, what: str) -> Array:
    if node.value is None:
        raise ModelError(f"its {what} must be a constant")
    return node.value


def known_dims(given: Node | Sequence[int], what: str) -> list[Dim]:
    """An attribute or operand as sizes, which may be symbolic."""
    if not isinstance(given, Node):
        return list(given)
    if (values := symbolic_value(given)) is None:
        raise ModelError(f"its {what} must follow from constants and the inputs' shapes")
    return list(values.flat)


def known_ints(given: Node | Sequence[int], what: str) -> list[int]:
    values = known_dims(given, what)
    if not all(isinstance(value, int) for value in values):
        raise ModelError(f"its {what} must be constant; pin the inputs' sizes with `shapes`")
    return [value for value in values if isinstance(value, int)]
