"""Depthwise convolution in one or two dimensions.

Input lines are converted, padding included, into a small ring that stays in cache, and the taps
are summed from there. `depthwise_lines` has the forms that a line takes.
"""

import math
from dataclasses import dataclass

import numpy as np

from quaver.codegen.builder.values import Index, Pointer
from quaver.codegen.cpu.kernels.kernel import THREADS, Kernel
from quaver.codegen.cpu.products.depthwise_lines import PIXELS, Lines, Source, lines_for
from quaver.codegen.product import depthwise_filters
from quaver.ir import Dim, Node, dims
from quaver.ops import Conv, Window

_CHANNELS_IN_TASK = 64  # a cache line of results, so that two threads never write the same one
_WIDEST_STRIP = 128  # pixels
_TALLEST_BAND = 28  # lines
_BAND_BYTES = 96 << 10
_NARROW_IMAGE = 28  # pixels


def is_depthwise(node: Node) -> bool:
    """Whether this kernel can compute the node."""
    if (filters := depthwise_filters(node)) is None:
        return False
    assert isinstance(node.op, Conv)
    x, window = node.inputs[0], node.op.window
    if len(window.size) > 2 or window.is_spread or window.size[-1] > 32:
        return False
    if x.dtype.kind == "f":
        return True
    if x.dtype.itemsize > 2:
        return False
    limits = np.iinfo(x.dtype)
    largest = max(abs(limit - node.op.left_zero) for limit in (limits.min, limits.max))
    weights = np.abs(filters.astype(np.int64) - node.op.right_zero).reshape(len(filters), -1)
    return bool(weights.sum(1).max() * largest < 2**24)


@dataclass(frozen=True)
class _Plane:
    """The geometry, with a one-dimensional signal as an image of one line."""

    window: Window
    height: Dim
    width: Dim
    out_height: Dim
    out_width: Dim

    @staticmethod
    def of(node: Node, window: Window) -> "_Plane":
        image, out = node.inputs[0].shape[1:-1], node.shape[1:-1]
        if len(image) == 2:
            return _Plane(window, image[0], image[1], out[0], out[1])
        line = Window.of([1]).attributes()
        window = Window(**{name: line[name] + x for name, x in window.attributes().items()})
        return _Plane(window, 1, image[0], 1, out[0])


def depthwise(k: Kernel) -> None:
    node, op, filters = k.anchor, k.anchor.op, k.anchor.inputs[1].value
    assert isinstance(op, Conv) and filters is not None
    plane, channels = _Plane.of(node, op.window), len(filters)
    form = lines_for(k, plane.window)
    k.kind = f"depthwise {form.name}"
    # A task is a band of lines, by a strip of columns, by some channels.
    strips = dims.ceildiv(plane.out_width, _WIDEST_STRIP)
    strip = dims.ceildiv(plane.out_width, strips)
    groups = math.ceil(channels / _CHANNELS_IN_TASK)
    # Threads split the lines where they can, as the products before and after split their rows.
    wanted = dims.ceildiv(THREADS * (2 if groups < 4 else 1), node.shape[0] * strips)
    bands = dims.maximum(dims.minimum(wanted, plane.out_height // 4), 1)
    band = dims.minimum(dims.ceildiv(plane.out_height, bands), _TALLEST_BAND)
    # Each vector of channels passes over the band, which should still be in L2 for the next.
    line_bytes = plane.width * plane.window.stride[0] * channels * node.inputs[0].dtype.itemsize
    band = dims.minimum(band, max(_BAND_BYTES // dims.estimate(line_bytes), 4))
    grid = (node.shape[0], dims.ceildiv(plane.out_height, band), strips, groups)
    lanes = form.lanes
    for batch, band_index, strip_index, group in k.tasks(*grid):
        top, left = band_index * k.dim(band), strip_index * k.dim(strip)
        lines = (top, k.smaller(top + k.dim(band), k.dim(plane.out_height)))
        columns = (left, k.smaller(k.dim(plane.out_width) - left, k.dim(strip)))
        first = group * _CHANNELS_IN_TASK
        if dims.at_most(plane.width, _NARROW_IMAGE):
            _prefetch_band(k, plane, batch, lines, first)
        whole = channels // lanes * lanes
        for channel in k.range(first, k.smaller(first + _CHANNELS_IN_TASK, whole), lanes):
            _Block(k, plane, strip, form, batch, channel, lanes).run(lines, columns)
        if channels % lanes:
            with k.when(k.index(group) == groups - 1):
                _Block(k, plane, strip, form, batch, whole, channels % lanes).run(lines, columns)


def _prefetch_band(
    k: Kernel, plane: _Plane, batch: Index, lines: tuple[Index, Index], channel: Index
) -> None:
    """Small images are over before the hardware sees a pattern, and often on another core."""
    x, cuts = k.anchor.inputs[0], [k.anchor.rank - 1]
    for view, height, width, stride, to_write in (
        (k.operands.views[x], plane.height, plane.width, plane.window.stride[0], False),
        (k.step.outputs[0], plane.out_height, plane.out_width, 1, True),
    ):
        first, last = ((batch * k.dim(height) + y * stride) * k.dim(width) for y in lines)
        for pixel in k.range(first, last):
            k.prefetch(k.operands.strided(view, cuts).address([pixel, channel]), to_write)


@dataclass
class _Block:
    """One vector of channels of one image."""

    k: Kernel
    plane: _Plane
    strip: Dim
    form: Lines
    batch: Index
    channel: Index
    lanes: int

    def run(self, lines: tuple[Index, Index], columns: tuple[Index, Index]) -> None:
        k, window, form, (left, count) = self.k, self.plane.window, self.form, columns
        span = form.span(self.strip)
        depth = 1 << (window.reach[0] - 1).bit_length()  # a power of two, for a cheap `%`
        ring = k.scratch(form.dtype, depth * span * self.lanes)
        writer = k.operands.writer([k.anchor.rank - 1])

        def slot(line: Index) -> Pointer:
            return ring + line % depth * k.dim(span * self.lanes)

        staged = k.variable(0)  # lines of the padded image below this are in the ring already
        for y in k.range(*lines):
            top = y * window.stride[0]
            for line in k.range(k.maximum(staged.get(), top), top + window.reach[0]):
                form.stage(slot(line), self._source(line, left * window.stride[1]), k.dim(span))
            staged.set(top + window.reach[0])
            row = (self.batch * k.dim(self.plane.out_height) + y) * k.dim(self.plane.out_width)
            for x, pixels in k.vectors(count, PIXELS):
                sums = [k.variable(form.initial(self.channel, self.lanes)) for _ in range(pixels)]
                down = window.size[0]
                for tap in range(down) if down <= 3 else k.range(down):
                    source = slot(top + tap * window.dilation[0]) + x * (form.step * self.lanes)
                    updated = form.add_taps([s.get() for s in sums], source, tap, self.channel)
                    for total, value in zip(sums, updated):
                        total.set(value)
                for pixel, total in enumerate(sums):
                    writer.store([row + left + x + pixel, self.channel], form.result(total.get()))

    def _source(self, line: Index, start: Index) -> Source:
        """A line of the padded image, from the pixel `start` on."""
        k, plane, x = self.k, self.plane, self.k.anchor.inputs[0]
        y = k.index(line - k.dim(plane.window.before[0]))
        start = k.index(start - k.dim(plane.window.before[1]))
        first = (self.batch * k.dim(plane.height) + y) * k.dim(plane.width) + start
        image = k.operands.strided(k.operands.views[x], [x.rank - 1])
        count = k.select((y >= 0) & (y < k.dim(plane.height)), k.dim(plane.width), 0)
        return Source(
            lambda at: image.address([first + at, self.channel]), 0 - start, count, self.lanes
        )
