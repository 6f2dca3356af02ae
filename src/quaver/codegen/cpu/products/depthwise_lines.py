"""The forms in which a depthwise convolution keeps lines of its input, and multiplies them.

A line is a row of entries, and an entry is a vector with one 32-bit lane for each channel.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quaver.codegen.builder.sizes import power_of_two_within
from quaver.codegen.builder.values import Index, Pointer, Value
from quaver.codegen.cpu.kernels.kernel import Kernel
from quaver.codegen.cpu.products.dot_choice import DotChoice, centred, choose_dot, shifted
from quaver.codegen.product import Product
from quaver.ir import Array, Dim, DType, dims
from quaver.ir.types import f32, i32, u8, u64
from quaver.ops import Window

PIXELS = 4  # neighbouring outputs computed together, which share their loads


@dataclass(frozen=True)
class Source:
    """`lanes` channels of a padded line. `count` pixels from `begin` on are the image's own."""

    address: Callable[[Index], Pointer]  # of a pixel
    begin: Value
    count: Value
    lanes: int


def lines_for(k: Kernel, window: Window) -> "Lines":
    product = Product.of(k.anchor)
    quads = [dot for dot in k.target.integer_dots if dot.depth == 4 and not dot.group]
    fills_a_register = dims.at_most(k.target.lanes, product.batches)
    if quads and fills_a_register and window.size[1] > 1 and window.dilation[1] == 1:
        choice = choose_dot(product, replace(k.target, integer_dots=quads))
        if choice.dot.depth == 4:
            return _Quads(k, product, window, choice)
    return _Floats(k, product, window)


class Lines(ABC):
    name: str
    dtype: DType
    lanes: int  # channels at a time
    step: int  # entries from one output to the next

    def __init__(self, k: Kernel, weights: Array, offsets: range) -> None:
        """`weights` is [lines, offsets, channels]: an output reads the entries at these offsets."""
        self.k = k
        self.offsets = offsets
        self.channels = weights.shape[-1]
        self.weights = k.operands.constant(np.ascontiguousarray(weights))

    def span(self, outputs: Dim) -> Dim:
        """The entries that so many outputs read."""
        return (outputs - 1) * self.step + self.offsets[-1] + 1

    def add_taps(self, sums: list[Value], entries: Pointer, line: Index, at: Index) -> list[Value]:
        """Adds one line of taps to neighbouring outputs, for the channels from `at`."""
        lanes, count = sums[0].lanes, len(self.offsets)
        first = self.weights + line * count * self.channels + at
        weights = [(first + tap * self.channels).load(lanes) for tap in range(count)]
        uses = sorted(
            (pixel * self.step + offset, pixel, tap)
            for pixel in range(len(sums))
            for tap, offset in enumerate(self.offsets)
        )
        for entry, pixel, tap in uses:
            x = (entries + entry * lanes).load(lanes)
            sums[pixel] = self._multiply_add(sums[pixel], x, weights[tap])
        return sums

    @abstractmethod
    def stage(self, to: Pointer, source: Source, span: Index) -> None:
        """Writes `span` entries."""

    @abstractmethod
    def initial(self, channel: Index, lanes: int) -> Value: ...

    @abstractmethod
    def _multiply_add(self, total: Value, x: Value, weights: Value) -> Value: ...

    def result(self, total: Value) -> Value:
        return total


class _Floats(Lines):
    """An entry is a pixel in float32. For 8-bit operands that is exact: every partial sum is an
    integer below 2^24."""

    dtype = f32

    def __init__(self, k: Kernel, product: Product, window: Window) -> None:
        assert product.weights is not None
        weights = product.weights.astype(f32) - np.float32(product.op.right_zero)
        offsets = range(0, window.reach[1], window.dilation[1])
        super().__init__(k, weights.reshape(-1, *window.size).transpose(1, 2, 0), offsets)
        self.name = str(product.node.inputs[0].dtype)
        self.lanes, self.step = 2 * k.target.lanes, window.stride[1]
        self.zero = product.op.left_zero

    def stage(self, to: Pointer, source: Source, span: Index) -> None:
        k, lanes = self.k, source.lanes
        begin = k.minimum(k.maximum(source.begin, 0), span)
        end = k.maximum(k.minimum(source.begin + source.count, span), begin)
        for outside in ((0, begin), (end, span)):
            for at in k.range(*outside):
                (to + at * lanes).store(k.constant(0, f32, lanes))
        for at in k.range(begin, end):
            value = source.address(at).load(lanes)
            if value.dtype != f32:
                value = k.cast(k.cast(value, i32) - self.zero, f32)
            (to + at * lanes).store(value)

    def initial(self, channel: Index, lanes: int) -> Value:
        return self.k.constant(0, f32, lanes)

    def _multiply_add(self, total: Value, x: Value, weights: Value) -> Value:
        return self.k.fma(x, weights, total)

    def result(self, total: Value) -> Value:
        if self.k.anchor.dtype == f32:
            return total
        exact = self.k.round_to_int(total)
        exact.as_float = total
        return exact


class _Quads(Lines):
    """A lane of an entry is the bytes of four neighbouring pixels, so that one dot instruction
    takes four taps. Each pixel is shifted in at the low end, and only the entries that some
    output reads are stored."""

    dtype = i32

    def __init__(self, k: Kernel, product: Product, window: Window, choice: DotChoice) -> None:
        self.dot, self.shift = choice.dot, choice.left_shift
        taps, stride = window.size[1], window.stride[1]
        self.gap = math.gcd(stride, 4)  # pixels from entry to entry
        self.lead = (taps - 1) % 4 + 1  # pixels in the first entry
        filters = centred(product, self.dot.right).reshape(-1, *window.size)
        padded = np.pad(filters, ((0, 0), (0, 0), (4 - self.lead, 0)))
        quads = padded.reshape(*padded.shape[:2], -1, 4)[..., ::-1].copy().view(i32)[..., 0]
        offsets = range(0, padded.shape[-1] // self.gap, 4 // self.gap)
        super().__init__(k, quads.transpose(1, 2, 0), offsets)
        self.name = self.dot.name.partition("/")[0]
        # Four registers of sums narrow to a whole one of bytes, if there are enough for each pixel.
        registers = 4 if math.prod(self.dot.tiles[0]) >= 4 * PIXELS else 2
        self.lanes, self.step = registers * k.target.lanes, stride // self.gap
        zero, x = product.op.left_zero, product.node.inputs[0]
        self.padding = k.operands.constant(np.full(self.lanes, zero, x.dtype))
        sums = filters.sum((1, 2), dtype=i32) * (self.shift - zero)
        self.starts = k.operands.constant(sums) if sums.any() else None

    def stage(self, to: Pointer, source: Source, span: Index) -> None:
        k, lanes = self.k, source.lanes
        quad = k.variable(k.constant(0, i32, lanes))

        def shift_in(at: Index) -> None:
            inside = k.cast(at - source.begin, u64) < k.cast(source.count, u64)
            pixel = k.choose(inside, source.address(at), self.padding).load(lanes)
            quad.set(quad.get() << 8 | k.cast(shifted(k, pixel, self.shift, u8), i32))

        # Whatever comes before the first pixel meets weights of zero.
        ahead = self.lead - self.gap
        for at in range(ahead):
            shift_in(at)
        for entry in k.range(span):
            for at in range(self.gap):
                shift_in(entry * self.gap + ahead + at)
            (to + entry * lanes).store(quad.get())

    def initial(self, channel: Index, lanes: int) -> Value:
        if self.starts is None:
            return self.k.constant(0, i32, lanes)
        return (self.starts + channel).load(lanes)

    def _multiply_add(self, total: Value, x: Value, weights: Value) -> Value:
        """A register at a time. One that would be short repeats some lanes."""
        k, dot, lanes = self.k, self.dot, total.lanes
        if lanes == dot.lanes:
            operands = k.reinterpret(x, dot.left), k.reinterpret(weights, dot.right)
            return dot.multiply_add(k, total, *operands)
        if lanes == 1:
            return self._multiply_add(*(k.splat(v, dot.lanes) for v in (total, x, weights))).lane(0)
        half = max(power_of_two_within(lanes - 1), dot.lanes)
        parts = [
            self._multiply_add(
                *(
                    v.shuffle([(first + n) % lanes for n in range(half)])
                    for v in (total, x, weights)
                )
            )
            for first in range(0, lanes, half)
        ]
        return parts[0].shuffle(range(lanes), parts[-1])
