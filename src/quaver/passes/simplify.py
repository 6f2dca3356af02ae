"""The clean-up that every model gets on loading."""

from dataclasses import replace

import numpy as np

from quaver.ir import Graph, Node, verify
from quaver.ir.rewrite import rewrite, transform
from quaver.passes.algebra import ALGEBRA
from quaver.passes.folding import FOLDING
from quaver.passes.layout import LAYOUT
from quaver.passes.patterns import PATTERNS

TIDYING = [*FOLDING, *LAYOUT, *ALGEBRA]


def simplify(graph: Graph) -> Graph:
    """Folds constants, shapes and batch norms, and recognises LayerNorm, GELU and attention."""
    with np.errstate(all="ignore"):
        graph = _simplified(graph)
    verify(graph)
    return graph


def _simplified(graph: Graph) -> Graph:
    for rules in (TIDYING, [*PATTERNS, *TIDYING]):
        graph = rewrite(graph, rules)
    return transform(graph, _with_simplified_bodies)


def _with_simplified_bodies(original: Node, node: Node) -> Node | None:
    if not (bodies := {name: _simplified(body) for name, body in node.op.graphs.items()}):
        return None
    return replace(node.op, **bodies)(*node.inputs, sources=node.sources)  # type: ignore[type-var]
