"""Respells the epilogue of a product whose rows have their own scales, to take fewer passes.

Other runtimes make a pass over memory for each operator, and six of them would eat what integers
save. `(sums - zero * totals) * scale * steps + bias` is therefore written as

    sums * (scale * steps)  +  [zero * scale, 1] @ [-totals * steps, bias]

ONNX Runtime fuses the first term with its MatMulInteger, and the second is one thin float product.
"""

import numpy as np

from quaver.ir import Graph, Node
from quaver.ir.rewrite import Uses, rewrite
from quaver.ir.types import f32
from quaver.ops import Cast, MatMul, build
from quaver.passes import match


def shorten_row_epilogues(graph: Graph) -> Graph:
    return rewrite(graph, [_row_epilogue])


def _row_epilogue(node: Node, uses: Uses) -> Node | None:
    scaled, bias = match.with_constant(node, "add") or (node, None)
    if bias is None or not (found := match.with_constant(scaled, "mul")):
        return None
    (rows, steps), width = found, node.shape[-1:]
    if not (factors := match.call(rows, "mul")) or not isinstance(factors[0].op, Cast):
        return None
    scale, difference = factors[1], match.call(factors[0].inputs[0], "sub")
    if not difference or not isinstance(difference[0].op, MatMul) or node.dtype != f32:
        return None
    sums, correction = difference[0], match.call(difference[1], "mul")
    if not correction or (totals := correction[1].value) is None or sums.shape != node.shape:
        return None
    zero, vectors = correction[0], (totals, steps, bias)
    if {zero.shape, scale.shape} != {(*node.shape[:-1], 1)} or not isinstance(width[0], int):
        return None
    if not all(map(match.along_last_axis, vectors)):
        return None
    totals, steps, bias = (np.resize(vector, width[0]) for vector in vectors)
    offsets = build.mul(build.cast(zero, f32), scale)
    offsets = build.add(build.mul(offsets, np.array([1, 0], f32)), np.array([0, 1], f32))
    terms = build.constant(np.stack([-totals * steps, bias]), f32)
    product = build.mul(build.cast(sums, f32), build.mul(scale, steps))
    return build.add(product, MatMul()(offsets, terms))
