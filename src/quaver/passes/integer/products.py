"""Matrix products and convolutions of dequantized operands, as integer products times scales."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from quaver.ir import Dim, Graph, Node, dims
from quaver.ir.graph import in_order
from quaver.ir.rewrite import Uses, transform
from quaver.ir.types import f32, f64, i64
from quaver.ops import Attention, Conv, Dequantize, MatMul, Softmax, build
from quaver.ops.quantized import SumGuard
from quaver.passes import match
from quaver.passes.integer import axes
from quaver.passes.integer.operands import Quantized, quantized
from quaver.passes.integer.regions import closed_nodes
from quaver.passes.integer.zero_points import integer_sums

INT32_MAX = 2**31 - 1
NOT_QUANTIZED = "its operands are not quantized"
_SHORTEST_PIECE = 64  # below this depth, adding up the pieces costs more than integers save
_PIECE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LEAST_GUARD = 32768  # a symbolic depth is guarded only if no likely size is refused


@dataclass(frozen=True)
class Product:
    op: MatMul | Conv
    left: Quantized
    right: Quantized

    @property
    def right_axis(self) -> int:
        """The right operand's axis that is summed against the left one's last."""
        return self.right.values.rank - (1 if isinstance(self.op, Conv) else 2)

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """All the right operand's axes that the sum runs over."""
        first = 1 if isinstance(self.op, Conv) else self.right_axis
        return tuple(range(first, self.right_axis + 1))

    @property
    def depth(self) -> Dim:
        return dims.product(self.right.values.shape[axis] for axis in self.summed_axes)

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.op, Conv) and self.op.groups > 1

    def safe_depth(self) -> int:
        """How many terms fit int32, whatever the operands hold."""
        left, right = (
            max(-low, high, 1) for low, high in (self.left.extent(), self.right.extent())
        )
        return INT32_MAX // (left * right)

    def fits(self) -> bool:
        """Whether every sum is proved to fit int32, or can be guarded."""
        if not isinstance(self.depth, int):
            return self.safe_depth() >= _LEAST_GUARD
        if self.depth <= self.safe_depth():
            return True
        left_axes = (self.left.values.rank - 1,)
        return _fits_with(self.right, self.summed_axes, self.left) or (
            isinstance(self.op, MatMul) and _fits_with(self.left, left_axes, self.right)
        )

    def pieces(self, length: int) -> list["Product"]:
        total = dims.estimate(self.left.values.shape[-1])
        spans = [(start, min(length, total - start)) for start in range(0, total, length)]
        left_axis = self.left.values.rank - 1
        return [
            Product(self.op, self.left.part(left_axis, *s), self.right.part(self.right_axis, *s))
            for s in spans
        ]


def _fits_with(weights: Quantized, summed: tuple[int, ...], data: Quantized) -> bool:
    """The worst input takes its extremes where the known weights are positive and negative."""
    if weights.values.value is None or weights.zero.value is None:
        return False
    values = weights.values.value - weights.zero.value
    positive = np.maximum(values, 0).sum(summed, i64)
    negative = values.sum(summed, i64) - positive
    low, high = data.extent()
    largest = np.maximum(high * positive + low * negative, -(low * positive + high * negative))
    return bool((largest <= INT32_MAX).all())


def plan(node: Node) -> list[Product] | str:
    """The integer products that add up to this float one, or the reason why there are none."""
    assert isinstance(node.op, MatMul | Conv)
    left, right = map(quantized, node.inputs)
    if not left or not right:
        if not left and not right:
            return NOT_QUANTIZED
        bare = node.inputs[1 if left else 0]
        return "its input is not quantized" if bare.value is None else "its weights are float"
    whole = Product(node.op, left, right)
    if obstacle := _misplaced_scale(whole):
        return obstacle
    channels = left.values.shape[-1]
    blocked = right.varies(whole.right_axis) or (left.varies(-1) and not whole.is_grouped)
    if not blocked and whole.fits():
        return [whole]
    divisible = isinstance(channels, int) and not whole.is_grouped
    size = dims.estimate(channels)
    if blocked:
        block = math.gcd(*map(dims.estimate, (left.block(-1), right.block(whole.right_axis))))
        if block == 1 or not divisible:
            return "a scale or zero point varies along the axis that it sums over"
        if block < _SHORTEST_PIECE or size // block > _PIECE_COUNTS[-1]:
            return f"with a scale for every {block} terms, it is faster in float"
        lengths = [block]
    else:
        # Whole multiples keep the groups of the accumulator bound together.
        lengths = [-(-size // (n * _SHORTEST_PIECE)) * _SHORTEST_PIECE for n in _PIECE_COUNTS]
    for length in dict.fromkeys(lengths if divisible else []):
        pieces = whole.pieces(length)
        if all(piece.fits() for piece in pieces):
            return pieces
    return "its sums could overflow int32"


def _misplaced_scale(product: Product) -> str | None:
    op, left, right = product.op, product.left, product.right
    last = left.values.rank - 1
    for x, summed in ((left, last), (right, product.right_axis)):
        if any(x.varies(a) and x.block(a) != 1 for a in range(x.values.rank) if a != summed):
            return "its scales are in blocks across the axis that it sums over"
    if isinstance(op, MatMul):
        return None
    image = range(1, last)
    if any(right.varies(a) or (left.varies(a) and not op.window.is_identity) for a in image):
        return "a scale or zero point varies within its window"
    if product.is_grouped and left.varies(last) and not _is_depthwise(product):
        return "a scale or zero point varies along the axis that it sums over"
    if any(x.values.dtype.itemsize > 1 and match.scalar(x.zero) is None for x in (left, right)):
        return "a 16-bit operand has more than one zero point"
    return None


def _is_depthwise(product: Product) -> bool:
    filters = product.right.values
    return filters.shape[-1] == 1 and product.left.block(-1) == 1


def _realized(product: Product) -> Node:
    op, left, right = product.op, product.left, product.right
    sums = integer_sums(op, *map(_contiguous, (left.values, left.zero, right.values, right.zero)))
    if not isinstance(product.depth, int):
        sums = SumGuard(product.depth, product.safe_depth())(sums)
    scales = [_contiguous(left.scale), _contiguous(right.scale)]
    if isinstance(op, Conv):
        scales = [_per_output(left.scale, sums), _flattened(right.scale)]
    first, second = (scale.value for scale in scales)
    if first is not None and second is not None:
        scale = np.asarray(first.astype(f64) * second, f32)
        if affine := axes.as_affine(scale, np.zeros((), np.int32), sums.rank):
            return Dequantize(affine)(sums)
    # A constant goes last, where a later factor can fold into it.
    scales.sort(key=lambda scale: scale.value is not None)
    return functools.reduce(build.mul, scales, build.cast(sums, f32))


def _contiguous(x: Node) -> Node:
    return x if x.value is None or x.value.flags.c_contiguous else build.constant(x.value.copy())


def _flattened(scale: Node) -> Node:
    if scale.value is None:
        return build.reshape(scale, scale.shape[:1])
    return build.constant(scale.value.reshape(-1))


def _per_output(scale: Node, sums: Node) -> Node:
    """Repeats each input channel's scale for the outputs that a depthwise filter makes of it."""
    *outer, channels = scale.shape
    if channels in (1, sums.shape[-1]):
        return scale
    each = build.reshape(scale, (*scale.shape, 1))
    repeated = build.broadcast(each, (*scale.shape, sums.shape[-1] // channels))
    return build.reshape(repeated, (*outer, sums.shape[-1]))


def is_float_product(node: Node) -> bool:
    return isinstance(node.op, MatMul | Conv) and node.dtype.kind == "f"


def realize_products(graph: Graph, use_qat: bool) -> Graph:
    closed = set() if use_qat else closed_nodes(graph)
    existing: set[Node] = set()

    def realize(original: Node, node: Node) -> Node | None:
        existing.add(node)
        if not is_float_product(node) or not (use_qat or original in closed):
            return None
        if isinstance(pieces := plan(node), str):
            return None
        total = functools.reduce(build.add, map(_realized, pieces))
        return _named(build.cast(total, node.dtype), node.sources, existing)

    return transform(graph, realize)


def _named(new: Node, sources: tuple[str, ...], existing: set[Node]) -> Node:
    """Gives the user's names to the nodes that have just been made."""
    renamed: dict[Node, Node] = {}
    for node in in_order([new], known=existing):
        operands = (renamed.get(x, x) for x in node.inputs)
        renamed[node] = node.op(*operands, sources=sources if node.inputs else ())
    existing.update(renamed.values())
    return renamed[new]


def open_attention(node: Node, uses: Uses) -> Node | None:
    """Spells out an attention whose queries and keys are quantized, to expose their product."""
    if not isinstance(node.op, Attention) or not all(map(quantized, node.inputs[:2])):
        return None
    query, key, value, *bias = node.inputs
    scores = build.mul(MatMul()(query, build.move_axis(key, -1, -2)), node.op.scale)
    weights = Softmax()(functools.reduce(build.add, bias, scores))
    if node.op.nan_to_zero:
        weights = build.where(build.apply("is_nan", weights), 0, weights)
    return MatMul()(weights, value)
