"""A convolution's left operand: for each output pixel, the patch of input that its window sees.

Neighbours on a line of the output see overlapping stretches of the same lines of the input. Each
stretch is copied once, with its padding, into a plane for that line of taps:

    plane 0:  0 a b c d 0 | ...        the patch of the second pixel is "a b c", "e f g", "i j k":
    plane 1:  0 e f g h 0 | ...        one run in each plane, all at the same offset
    plane 2:  0 i j k l 0 | ...

Where the taps of a line are not neighbours in the input, each tap has a plane of its own.
"""

from quaver.codegen.builder.sizes import power_of_two_within, round_up
from quaver.codegen.builder.values import Index, Pointer, Value
from quaver.codegen.cpu.kernels.kernel import Kernel
from quaver.codegen.cpu.kernels.windows import locate, taps
from quaver.codegen.cpu.products.dot_choice import DotChoice, shifted
from quaver.codegen.cpu.products.tiles import CACHE_LINE, Matrix
from quaver.codegen.product import Product
from quaver.ir import Dim
from quaver.ir.types import i32
from quaver.ops import Conv


class Patches:
    """Those of a block of up to `most` pixels."""

    def __init__(self, k: Kernel, product: Product, choice: DotChoice, most: Dim) -> None:
        op, (x, filters) = product.op, product.node.inputs
        assert isinstance(op, Conv)
        self.k, self.product, self.choice = k, product, choice
        self.window = window = op.window
        self.image, self.channels = x.shape[1:-1], filters.shape[-1]
        self.input = k.operands.strided(k.operands.views[x], []).address([0])
        size, stride = window.size[-1], window.stride[-1]
        overlap = window.dilation[-1] == window.spread[-1] == 1 and stride <= size
        self.across = size if overlap else 1  # pixels in a run
        self.step = stride if overlap else 1  # pixels from one patch to the next
        self.is_dense = op.groups == window.spread[-1] == 1 and self.step == stride
        self.run = self.across * self.channels
        self.plane_count = len(window.taps) // self.across
        # Copies go by whole vectors, and may overshoot. An odd number of cache lines keeps the
        # planes out of each other's cache sets.
        dtype = choice.dot.left
        self.lanes, line = k.target.vector_bytes // dtype.itemsize, CACHE_LINE // dtype.itemsize
        plane = round_up(most * self.run, 2 * line) + line
        self.plane_stride = k.dim(plane)
        self.planes = k.scratch(dtype, self.plane_count * plane)
        self.starts = k.scratch(i32, most)  # the pixel of a plane at which each patch begins

    def in_place(self) -> Matrix | None:
        """The patches as they lie, unless a run would end inside an instruction or a bounded
        group, or the sparse remainder has to read them."""
        dot, run = self.choice.dot, self.run
        whole = 2 * dot.group if dot.group > 2 else dot.depth
        if not isinstance(run, int) or not run or run % whole or self.choice.split:
            return None
        rows = Matrix(self.planes, self.k.dim(self.channels), row_numbers=self.starts)
        return rows.in_runs(run, self.plane_stride) if self.plane_count > 1 else rows

    def gather(self, to: Matrix, count: Index) -> None:
        """Joins each patch's runs. It may overshoot the last row by a vector."""
        k, run = self.k, self.run
        lanes = self.lanes
        if isinstance(run, int):
            lanes = min(lanes, power_of_two_within(2 * max(run, 1) - 1))
        patches = Matrix(self.planes, k.dim(self.channels), row_numbers=self.starts)
        for row in k.range(count):
            patch, planes = patches.at(row), self.plane_count
            for plane in range(planes) if planes <= 8 else k.range(planes):
                for at in k.range(0, k.dim(run), lanes):
                    value = (patch + plane * self.plane_stride + at).load(lanes)
                    to.at(row, plane * k.dim(run) + at).store(value)

    def stage(self, group: Index, first: Index, count: Index) -> None:
        """Fills the planes for `count` pixels from `first`."""
        k, window, shape = self.k, self.window, self.product.node.shape
        done, used = k.variable(0), k.variable(0)
        with k.while_(lambda: done.get() < count):
            top, start = done.get(), used.get()
            batch, *position, left = k.unflatten(first + top, shape[:-1])
            pixels = k.smaller(k.dim(shape[-2]) - left, count - top)
            length = (pixels - 1) * self.step + self.across
            for pixel in k.range(pixels):
                (self.starts + top + pixel).store(k.cast(start + pixel * self.step, i32))
            apart = window.size[-1] // self.across
            for line_tap, line, inside in taps(k, window, self.image, batch, position):
                for tap in k.range(apart):
                    to = self.planes + (line_tap * apart + tap) * self.plane_stride
                    to += start * k.dim(self.channels)
                    if self.is_dense:
                        self._copy_stretch(to, line, inside, left, tap, length)
                    else:
                        self._copy_pixels(to, group, line, inside, left, tap, length)
            done.set(top + pixels)
            used.set(start + length)

    def _locate(self, position: Index, tap: Index) -> tuple[Value, Value]:
        return locate(self.k, self.window, self.image, len(self.image) - 1, position, tap)

    def _copy_stretch(
        self, to: Pointer, line: Index, inside: Value, left: Index, tap: Index, length: Index
    ) -> None:
        k, width, channels = self.k, self.k.dim(self.image[-1]), self.k.dim(self.channels)
        x, _ = self._locate(left, tap)
        begin = k.minimum(k.maximum(0 - x, 0), length)
        end = k.select(inside, k.maximum(k.minimum(width - x, length), begin), begin)
        self._pad(to, begin * channels)
        source = (line * width + x + begin) * channels
        self._copy(to + begin * channels, source, (end - begin) * channels)
        self._pad(to + end * channels, (length - end) * channels)

    def _copy_pixels(
        self,
        to: Pointer,
        group: Index,
        line: Index,
        line_inside: Value,
        left: Index,
        tap: Index,
        length: Index,
    ) -> None:
        k, channels = self.k, self.k.dim(self.channels)
        for pixel in k.range(length):
            place = (left + pixel, tap) if self.across == 1 else (left, pixel)
            x, inside = self._locate(*place)
            with k.when(line_inside & inside):
                number = (line * k.dim(self.image[-1]) + x) * k.dim(self.product.batches) + group
                self._copy(to + pixel * channels, number * channels, channels)
            with k.when(~(line_inside & inside)):
                self._pad(to + pixel * channels, channels)

    def _pad(self, to: Pointer, count: Index) -> None:
        zero = self.product.op.left_zero - self.choice.left_shift
        for at in self.k.range(0, count, self.lanes):
            (to + at).store(self.k.constant(zero, to.dtype, self.lanes))

    def _copy(self, to: Pointer, first: Index, count: Index) -> None:
        """From the input's element `first` on. Only at the input's end would a vector overshoot."""
        k, size = self.k, self.k.dim(self.product.node.inputs[0].type.size)

        def by(lanes: int) -> None:
            for at in k.range(0, count, lanes):
                value = (self.input + first + at).load(lanes)
                (to + at).store(shifted(k, value, self.choice.left_shift, to.dtype))

        if isinstance(self.channels, int) and self.channels % self.lanes == 0:
            by(self.lanes)
            return
        has_room = k.index(first + count + self.lanes) <= size
        with k.when(has_room):
            by(self.lanes)
        with k.when(~has_room):
            by(1)
