"""Collects ONNX nodes and constants under unique names, and computes symbolic sizes."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from quaver.errors import ModelError
from quaver.ir import Array, Constant, Dim, DType, Graph, Input, Node, Op, Result, TensorType, dims
from quaver.ir.types import i64

# Takes the writer, the node, its operator and its operands' names; gives its results' names.
Emitter: TypeAlias = Callable[..., str | Sequence[str]]
EMITTERS: dict[type[Op], Emitter] = {}

BASE_OPSET = 18


def emits(*kinds: type[Op]) -> Callable[[Emitter], Emitter]:
    def register(function: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass
class Shared:
    """What a model's graphs have in common. All constants are the main graph's."""

    reserved: set[str]
    profile: str
    opset: int = BASE_OPSET
    arrays: dict[str, Array] = field(default_factory=dict)
    constants: dict[Hashable, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self.reserved:
            self.counts[wish] += 1
            name = f"{wish}_{self.counts[wish]}"
        self.reserved.add(name)
        return name


class Writer:
    def __init__(self, shared: Shared, parent: Writer | None = None) -> None:
        self.shared = shared
        self.nodes: list[onnx.NodeProto] = []
        self.label = "graph"
        # Where each symbol can be read, as a tensor and an axis; and sizes already computed.
        self.homes: ChainMap[str, tuple[str, int]] = (
            parent.homes.new_child() if parent else ChainMap()
        )
        self.sizes: ChainMap[Hashable, str] = parent.sizes.new_child() if parent else ChainMap()

    def several(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        name = self.shared.fresh(f"{self.label}/{operator}")
        outputs = [self.shared.fresh(f"{name}_output_{index}") for index in range(count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        return outputs

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.several(operator, 1, *inputs, **attributes)[0]

    def constant(self, value: ArrayLike, dtype: DType | None = None) -> str:
        array = np.asarray(value, dtype)
        key = Constant(array).key
        if key not in self.shared.constants:
            name = self.shared.constants[key] = self.shared.fresh(f"{self.label}/constant")
            self.shared.arrays[name] = array
        return self.shared.constants[key]

    def cast(self, x: str, dtype: DType) -> str:
        return self.op("Cast", x, to=element_type(dtype))

    def vector(self, values: Sequence[Dim]) -> str:
        """An int64 vector of sizes."""
        if not dims.symbols_in(values):
            return self.constant(dims.evaluate_shape(values, {}), i64)
        if len(values) == 1:
            return self._size(values[0])
        if (key := tuple(values)) not in self.sizes:
            self.sizes[key] = self.op("Concat", *map(self._size, values), axis=0)
        return self.sizes[key]

    def scalar(self, value: Dim) -> str:
        if isinstance(value, int):
            return self.constant(value, i64)
        return self.op("Squeeze", self._size(value))

    def _size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self.constant([dim], i64)
        if dim not in self.sizes:
            atom = dims.as_atom(dim)
            self.sizes[dim] = self._atom(atom) if atom else self._polynomial(dim)
        return self.sizes[dim]

    def _polynomial(self, dim: dims.Expr) -> str:
        terms = []
        for atoms, factor in dim.terms:
            factors = [self._size(dims.polynomial([((atom,), 1)])) for atom in atoms]
            factors += [self._size(factor)] if factor != 1 or not atoms else []
            terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), terms)

    def _atom(self, atom: dims.Atom) -> str:
        if isinstance(atom, dims.Symbol):
            if atom.name not in self.homes:
                raise ModelError(f"no tensor's shape shows the size {atom.name}")
            tensor, axis = self.homes[atom.name]
            return self.op("Gather", self.op("Shape", tensor), self._size(axis))
        left, right = self._size(atom.left), self._size(atom.right)
        if atom.function != "floordiv":
            return self.op(atom.function.capitalize(), left, right)
        if dims.at_most(0, atom.right) and not dims.at_most(1, atom.right):
            # A size divided by 0 is 0 here, and an error in ONNX.
            left = self.op("Mul", left, self.op("Min", right, self._size(1)))
            right = self.op("Max", right, self._size(1))
        if not dims.at_most(0, atom.left):  # ONNX divides towards zero
            left = self.op("Sub", left, self.op("Mod", left, right))
        return self.op("Div", left, right)

    def graph(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.GraphProto:
        """The graph with these names for its inputs and outputs."""
        results = self.convert(graph, inputs)
        taken = [describe(name, node.type) for name, node in zip(inputs, graph.inputs.values())]
        return self.finish(taken, results, outputs, [x.type for x in graph.outputs.values()])

    def convert(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        """Emits the graph's nodes over tensors that exist. Gives the names of its outputs."""
        names = {node: [name] for node, name in zip(graph.inputs.values(), inputs)}
        for node in graph.nodes:
            if isinstance(node.op, Result):
                names[node] = [names[node.inputs[0]][node.op.index]]
            elif not isinstance(node.op, Input | Constant):
                self.label = node.label
                operands = (self._operand(x, names) for x in node.inputs)
                names[node] = self._emit(node, *operands)
            for name, declared in zip(names.get(node, ()), node.types):
                for axis, size in enumerate(declared.shape):
                    if (symbol := dims.as_symbol(size)) and symbol.name not in self.homes:
                        self.homes[symbol.name] = name, axis
        return [self._operand(x, names) for x in graph.outputs.values()]

    def _operand(self, node: Node, names: dict[Node, list[str]]) -> str:
        return names[node][0] if node.value is None else self.constant(node.value)

    def _emit(self, node: Node, *operands: str) -> list[str]:
        if type(node.op) not in EMITTERS:
            raise ModelError(f"{node.label}: ONNX cannot express {node.op.name}; save it as .qvr")
        result = EMITTERS[type(node.op)](self, node, node.op, *operands)
        return [result] if isinstance(result, str) else list(result)

    def finish(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        results: Sequence[str],
        names: Sequence[str],
        types: Sequence[TensorType],
    ) -> onnx.GraphProto:
        for result, name in zip(results, names):
            if result != name:
                if any(name == given.name for given in inputs):
                    raise ModelError(f"ONNX cannot have an input and an output both named {name!r}")
                label = self.shared.fresh(f"{name}/Identity")
                self.nodes.append(helper.make_node("Identity", [result], [name], label))
        outputs = [describe(name, declared) for name, declared in zip(names, types)]
        return helper.make_graph(self.nodes, self.shared.fresh("graph"), inputs, outputs)


def describe(name: str, declared: TensorType) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in declared.shape]
    return helper.make_tensor_value_info(name, element_type(declared.dtype), shape)
