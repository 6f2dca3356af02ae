"""Which operand of a concatenation each element of an output came from."""

import numpy as np

from quaver.ir import Array, Node, Sizes, dims
from quaver.ir.graph import in_order
from quaver.ops import Concat, Pointwise, Rearrangement, Softmax


def _origins(node: Node) -> tuple[Node, ...]:
    """The operands whose elements keep their identity in the result."""
    if isinstance(node.op, Concat | Rearrangement):
        return node.inputs
    if isinstance(node.op, Pointwise | Softmax):
        variable = {x for x in node.inputs if x.value is None}
        if len(variable) == 1 and (operand := variable.pop()).shape == node.shape:
            return (operand,)
    return ()


class Parts:
    def __init__(self, output: Node) -> None:
        reached, stack = {output}, [output]
        while stack:
            fresh = set(_origins(stack.pop())) - reached
            reached |= fresh
            stack += fresh
        # The nodes between the concatenations and the output, operands first.
        self._path: dict[Node, None] = {}
        for node in in_order([output]):
            mixed = isinstance(node.op, Concat) or any(x in self._path for x in _origins(node))
            if node in reached and mixed:
                self._path[node] = None
        operands = (x for node in self._path for x in _origins(node) if x not in self._path)
        self._pieces = list(dict.fromkeys(operands))
        self.names = [f"part {i + 1}, {piece.label}" for i, piece in enumerate(self._pieces)]

    def numbers(self, sizes: Sizes) -> Array | None:
        """The part of each element; None for one part, or if its sizes depend on the data."""
        needed = dims.symbols_in(n for x in (*self._pieces, *self._path) for n in x.shape)
        if not self._path or any(symbol.name not in sizes for symbol in needed):
            return None
        tags: dict[Node, Array] = {
            piece: np.broadcast_to(np.int32(number), dims.evaluate_shape(piece.shape, sizes))
            for number, piece in enumerate(self._pieces)
        }
        for node in self._path:
            operands = [tags[x] for x in _origins(node)]
            moves = isinstance(node.op, Concat | Rearrangement)
            tags[node] = np.asarray(node.op.evaluate(sizes, operands)) if moves else operands[0]
        return tags[next(reversed(self._path))]
