"""The rewrite driver: applies small rules bottom-up, sharing equal nodes as it goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from quaver.errors import ModelError
from quaver.ir.graph import Constant, Graph, Input, Node, in_order

# How many nodes read each node. Rules consult it to avoid duplicating work, never for correctness.
Uses: TypeAlias = Counter[Node]
Rule: TypeAlias = Callable[[Node, Uses], Node | None]

_MOST_ROUNDS = 12
_DEEPEST = 100  # replacements of replacements; the next round takes up what is left


class Rewriter:
    """Maps nodes to their normal form under some rules. A rule sees normalised operands."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.uses: Uses = Counter()
        self.changed = False
        self._depth = 0
        self._normal: dict[Node, Node] = {}
        self._shared: dict[Hashable, Node] = {}

    def visit(self, roots: Sequence[Node], sources: tuple[str, ...] = ()) -> list[Node]:
        """Normalises the roots. New nodes that name no source are given `sources`."""
        fresh = in_order(roots, known=self._normal)
        readers = Counter(operand for node in fresh for operand in set(node.inputs))
        readers.update(roots)
        for node in fresh:
            if node in self._normal:
                continue
            current = node.with_inputs(*(self._normal[operand] for operand in node.inputs))
            if sources and not current.sources and not isinstance(node.op, Input | Constant):
                current = Node(
                    current.op, current.inputs, current.types, current.conditions, sources
                )
            result = self._normal[node] = self._normalise(current, readers[node])
            self._normal.setdefault(result, result)
        return [self._normal[root] for root in roots]

    def _normalise(self, node: Node, readers: int) -> Node:
        key = (node.op.key, node.inputs)
        if key in self._shared:
            self.changed = self.changed or self._shared[key] is not node
            self.uses[self._shared[key]] += readers
            return self._shared[key]
        self.uses[node] = readers
        result = node
        for rule in self.rules if self._depth < _DEEPEST else ():
            replacement = rule(node, self.uses)
            if replacement is not None and replacement is not node:
                if replacement.dtype != node.dtype or replacement.rank != node.rank:
                    raise ModelError(
                        f"rewrite {getattr(rule, '__name__', rule)} changed the type of "
                        f"{node.label} from {node.type} to {replacement.type}"
                    )
                self.changed = True
                self._count_bypasses(node)
                self._depth += 1
                (result,) = self.visit([replacement], node.sources)
                self._depth -= 1
                self.uses[result] += readers - 1
                break
        self._shared[key] = result
        self._normal.setdefault(node, result)  # also keeps alive the arrays that `key` names by id
        return result

    def _count_bypasses(self, replaced: Node) -> None:
        """A replacement may reach past an operand that others still read, such as a transpose.
        What lies beyond then has one more reader. The next round counts exactly again."""
        for operand in replaced.inputs:
            if self.uses[operand] > 1:
                self.uses.update(operand.inputs)


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Applies the rules until nothing changes. Duplicate and dead nodes disappear on the way."""
    for _ in range(_MOST_ROUNDS):
        rewriter = Rewriter(rules)
        outputs = rewriter.visit(list(graph.outputs.values()))
        if not rewriter.changed:
            break
        graph = graph.with_outputs(dict(zip(graph.outputs, outputs)))
    return graph


def transform(graph: Graph, replace: Callable[[Node, Node], Node | None]) -> Graph:
    """Visits each node once, for passes that have decided beforehand what to change.

    `replace(original, current)` gets the node as it is in `graph`, and the same node over its
    already replaced operands. Returning None keeps the latter.
    """
    mapped: dict[Node, Node] = {}
    for node in graph.nodes:
        current = node.with_inputs(*(mapped[operand] for operand in node.inputs))
        mapped[node] = replace(node, current) or current
    return graph.with_outputs({name: mapped[node] for name, node in graph.outputs.items()})
