"""A MatMul or Conv seen as a batch of matrix products."""

from dataclasses import dataclass

from quaver.ir import Array, Dim, Node, Shape, dims
from quaver.ops import Conv, MatMul


@dataclass(frozen=True)
class Product:
    """`batches` products of [rows, depth] by [depth, columns]. A Conv's batches are its groups."""

    node: Node
    op: Conv | MatMul
    batch_shape: Shape
    rows: Dim
    depth: Dim
    columns: Dim
    weights: Array | None  # [batches, depth, columns], if the right operand is constant

    @property
    def batches(self) -> Dim:
        return dims.product(self.batch_shape)

    @staticmethod
    def of(node: Node) -> "Product":
        op, (left, right) = node.op, node.inputs
        weights = right.value
        if isinstance(op, Conv):
            depth, columns = dims.product(right.shape[1:]), right.shape[0] // op.groups
            if weights is not None:
                weights = weights.reshape(op.groups, len(weights) // op.groups, -1).swapaxes(1, 2)
            rows = dims.product(node.shape[:-1])
            return Product(node, op, (op.groups,), rows, depth, columns, weights)
        assert isinstance(op, MatMul)
        depth, columns = right.shape[-2:]
        if dims.product(right.shape[:-2]) == 1:  # one right matrix: every other axis is rows
            weights = None if weights is None else weights.reshape(1, *weights.shape[-2:])
            return Product(node, op, (), dims.product(node.shape[:-1]), depth, columns, weights)
        if weights is not None and right.shape[:-2] == node.shape[:-2]:
            weights = weights.reshape(-1, *weights.shape[-2:])
        else:
            weights = None
        return Product(node, op, node.shape[:-2], left.shape[-2], depth, columns, weights)


def depthwise_filters(node: Node) -> Array | None:
    """The filters of a Conv that has a constant one for each channel, and so is no real product."""
    if not isinstance(node.op, Conv) or (filters := node.inputs[1].value) is None:
        return None
    one_each = (len(filters), filters.shape[-1]) == (node.op.groups, 1)
    return filters if one_each and node.op.groups > 1 else None
