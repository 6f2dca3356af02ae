"""Which nodes have a kernel. The CPU has every one of these, and a GPU may have fewer."""

from quaver.ir import Node, Result
from quaver.ir.types import f32
from quaver.ops import (
    Attention,
    Concat,
    Conv,
    DimTensor,
    Gather,
    Iota,
    LayerNorm,
    MatMul,
    Pad,
    Pointwise,
    Pool,
    QuantizeRows,
    Rearrangement,
    Reduce,
    Softmax,
)

_MOVING = Rearrangement | Concat | Pad | Gather | Iota | DimTensor
_COMPUTING = MatMul | Conv | Attention | Pool | Reduce | Softmax | LayerNorm | QuantizeRows


def is_native(node: Node) -> bool:
    """False for a node that the host evaluates between native stages."""
    if isinstance(node.op, Result):
        return is_native(node.inputs[0])
    types = [*node.types, *(operand.type for operand in node.inputs)]
    if any((x.dtype.kind == "f" and x.dtype != f32) or x.size == 0 for x in types):
        return False
    if isinstance(node.op, Pointwise):
        return node.op.compiles([operand.dtype for operand in node.inputs])
    return isinstance(node.op, _MOVING | _COMPUTING)
