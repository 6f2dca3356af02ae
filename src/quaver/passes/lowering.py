"""Rewrites the operators that have no kernel of their own in terms of those that do."""

from quaver.ir import Graph, Node, dims
from quaver.ir.rewrite import Uses, rewrite
from quaver.ops import Pad, Reduce, build


def lower(graph: Graph) -> Graph:
    return rewrite(graph, [pad_as_concat, reduce_adjacent_axes])


def pad_as_concat(node: Node, uses: Uses) -> Node | None:
    if not isinstance(node.op, Pad):
        return None
    (x,) = node.inputs
    fill = build.constant(node.op.fill, node.dtype)
    for axis, widths in enumerate(node.op.widths):
        before, after = (
            [build.broadcast(fill, (*x.shape[:axis], width, *x.shape[axis + 1 :]))] * (width != 0)
            for width in widths
        )
        x = build.concat([*before, x, *after], axis) if before or after else x
    return x


def reduce_adjacent_axes(node: Node, uses: Uses) -> Node | None:
    """The kernels reduce one run of neighbouring axes."""
    if not isinstance(node.op, Reduce):
        return None
    axes, (x,) = node.op.axes, node.inputs
    last_run = tuple(a for i, a in enumerate(axes) if axes[-1] - a == len(axes) - 1 - i)
    if last_run == axes:
        return None
    kind = "sum" if node.op.kind == "mean" else node.op.kind
    result = Reduce(kind, axes[: -len(last_run)])(Reduce(kind, last_run)(x))
    if node.op.kind != "mean":
        return result
    return build.div(result, build.dim_scalar(dims.product(x.shape[a] for a in axes), x.dtype))
