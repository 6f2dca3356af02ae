"""The `-symbol.json` file: nodes in order, with every attribute spelt as a string."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from quaver.errors import ModelError
from quaver.ir import dims

Entry: TypeAlias = tuple[int, int]  # a node's position, and which of its outputs


@dataclass(frozen=True)
class Layer:
    """One node. The getters of attributes refuse one that is absent and has no default."""

    op: str  # "null" for an input or a parameter
    name: str
    inputs: tuple[Entry, ...]
    attributes: Mapping[str, str]

    def has(self, key: str) -> bool:
        return self.attributes.get(key, "None") != "None"

    def text(self, key: str, default: object = None) -> str:
        if not self.has(key) and default is None:
            raise ModelError(f"its attribute {key!r} is missing")
        return self.attributes[key] if self.has(key) else str(default)

    def choice(self, key: str, *allowed: str) -> str:
        """One of `allowed`, of which the first is the default."""
        if (value := self.text(key, allowed[0])) not in allowed:
            raise self._bad(key)
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.text(key, default).lower()) not in ("true", "1", "false", "0"):
            raise self._bad(key)
        return value in ("true", "1")

    def number(self, key: str, default: float | None = None) -> float:
        try:
            return float(self.text(key, default))
        except ValueError:
            raise self._bad(key) from None

    def integers(self, key: str) -> list[int]:
        """A tuple such as "(3, 3)", "[3,3]" or Python 2's "(3L, 3L)"; empty if absent."""
        items = self.text(key, "").strip("()[] ").replace(",", " ").split()
        if not all(re.fullmatch(r"-?[0-9]{1,10}L?", item) for item in items):
            raise self._bad(key)
        values = [int(item.rstrip("L")) for item in items]
        if any(abs(value) > dims.LARGEST_SIZE for value in values):
            raise self._bad(key)
        return values

    def integer(self, key: str, default: int | None = None) -> int:
        values = self.integers(key) if self.has(key) else [int(self.text(key, default))]
        if len(values) != 1:
            raise self._bad(key)
        return values[0]

    def _bad(self, key: str) -> ModelError:
        return ModelError(f"{key}={self.attributes[key][:40]!r} is not supported")


@dataclass(frozen=True)
class Symbol:
    layers: list[Layer]
    heads: tuple[Entry, ...]


def read_symbol(path: Path) -> Symbol:
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or not {"nodes", "heads"} <= document.keys():
            raise ValueError('it has no "nodes" and "heads"')
        layers = [_layer(node, position) for position, node in enumerate(document["nodes"])]
        heads = _entries(document["heads"], len(layers))
        if not heads:
            raise ValueError("it has no outputs")
    except KeyError as error:
        raise ModelError(f"{path} is not a readable MXNet symbol: a node has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is not a readable MXNet symbol: {error}") from None
    return Symbol(layers, heads)


def _layer(node: Any, position: int) -> Layer:
    op, name, inputs = node["op"], node["name"], _entries(node["inputs"], position)
    if not isinstance(op, str) or not isinstance(name, str):
        raise ValueError(f"node {position} has no operator or no name")
    # Three generations of MXNet each had their own word for the attributes.
    attributes = {**node.get("attr", {}), **node.get("param", {}), **node.get("attrs", {})}
    return Layer(op, name, inputs, {key: str(value) for key, value in attributes.items()})


def _entries(listed: Any, defined: int) -> tuple[Entry, ...]:
    entries = tuple((node, output) for node, output, *_ in listed)
    for node, output in entries:
        if type(node) is not int or type(output) is not int or node < 0 or output < 0:
            raise ValueError(f"{[node, output]} does not name a node's output")
        if node >= defined:
            raise ValueError(f"node {node} is used before it is defined, as in a cycle")
    return entries
