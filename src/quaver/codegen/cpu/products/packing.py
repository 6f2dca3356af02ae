"""Brings a product's operands into the order and type that the dot instruction wants."""

from collections.abc import Iterable

import numpy as np

from quaver.codegen.access import Strided
from quaver.codegen.builder.sizes import power_of_two_within, round_up
from quaver.codegen.builder.values import Index, Pointer, Value
from quaver.codegen.cpu.kernels.kernel import Kernel
from quaver.codegen.cpu.products.dot_choice import DotChoice, centred, shifted
from quaver.codegen.cpu.products.patches import Patches
from quaver.codegen.cpu.products.tiles import CACHE_LINE, Matrix, Tiling
from quaver.codegen.product import Product
from quaver.ir import Array, dims
from quaver.ir.types import i16, i32, i64
from quaver.ops import Conv
from quaver.ops.accumulation import within_bound
from quaver.passes.lower.views import View


class Left:
    """Rows of the left operand: read in place where possible, else packed a block at a time."""

    def __init__(
        self, k: Kernel, product: Product, choice: DotChoice, most_rows: int, evenly_spaced: bool
    ) -> None:
        self.k = k
        self.product = product
        self.dot = choice.dot
        self.shift = choice.left_shift
        self.most_rows = most_rows
        self.evenly_spaced = evenly_spaced  # whether the rows that it gives must be
        self.depth = round_up(product.depth, self.dot.depth)
        op = product.op
        has_window = isinstance(op, Conv) and not op.window.is_identity
        self.patches = Patches(k, product, choice, most_rows) if has_window else None
        self._packed_block = k.variable(-1)

    def block(
        self, key: Index, batch: Index, first: Index, count: Index, numbers: Pointer | None
    ) -> Matrix:
        """`count` rows from `first`, or those that `numbers` lists. `key` identifies the block."""
        if self.patches:
            return self._patches(self.patches, key, batch, first, count)
        k, product, source = self.k, self.product, self._source()
        given = (product.node.inputs[0].dtype, 0, product.depth)
        is_ready = given == (self.dot.left, self.shift, self.depth) and source.stride(2) == 1
        if is_ready and source.stride(1) is not None and not (numbers and self.evenly_spaced):
            base = source.address([batch, 0 if numbers else first, 0])
            return Matrix(base, k.dim(source.stride(1) or 0), row_numbers=numbers)
        packed = self._room()
        with k.on_change(self._packed_block, key):
            for row in k.range(count):
                number = k.cast((numbers + row).load(), i64) if numbers else first + row
                for column, lanes in self._pieces():
                    value = source.load([batch, number, column], lanes)
                    value = shifted(k, value, self.shift, self.dot.left)
                    packed.at(row, column).store(k.splat(value, lanes))
                for column in k.range(k.dim(product.depth), k.dim(self.depth)):
                    packed.at(row, column).store(0)
        return packed

    def _patches(
        self, patches: Patches, key: Index, group: Index, first: Index, count: Index
    ) -> Matrix:
        """Whatever rounds a row up to the dot's depth meets weights of zero."""
        in_place = None if self.evenly_spaced else patches.in_place()
        rows = in_place or self._room()
        with self.k.on_change(self._packed_block, key):
            patches.stage(group, first, count)
            if not in_place:
                patches.gather(rows, count)
        return rows

    def _source(self) -> Strided:
        """As [batches, rows, depth]."""
        operands, product = self.k.operands, self.product
        op, x = product.op, product.node.inputs[0]
        view = operands.views[x]
        if isinstance(op, Conv):
            pixels = dims.product(x.shape[:-1])
            grouped = view.reshaped((pixels, op.groups, x.shape[-1] // op.groups))
            assert grouped is not None
            return operands.strided(grouped.transposed((1, 0, 2)), [1, 2])
        view = view.broadcast((*product.node.shape[:-1], product.depth))
        return operands.strided(view, [len(product.batch_shape), len(view.shape) - 1])

    def _room(self) -> Matrix:
        # An odd number of cache lines keeps a tile's rows out of each other's cache sets.
        line, stride = CACHE_LINE // self.dot.left.itemsize, self.depth
        if dims.estimate(self.depth) >= line:
            stride = round_up(self.depth, 2 * line) + line
        room = self.k.scratch(self.dot.left, self.most_rows * stride + line)
        return Matrix(room, self.k.dim(stride))

    def _pieces(self) -> Iterable[tuple[Index, int]]:
        """Covers a row. A short one is whole vectors, of which the last may overlap another."""
        k, count = self.k, self.product.depth
        most = k.target.vector_bytes // self.dot.left.itemsize
        if not isinstance(count, int) or count > 8 * most:
            return k.vectors(k.dim(count), 2 * most)
        lanes = min(most, power_of_two_within(count))
        return [(min(start, count - lanes), lanes) for start in range(0, count, lanes)]


class Right:
    """Panels of the right operand: packed once if it is constant, else by each task."""

    def __init__(self, k: Kernel, product: Product, choice: DotChoice, tiling: Tiling) -> None:
        self.k = k
        self.product = product
        self.tiling = tiling
        self.panel_size = round_up(product.depth, tiling.dot.depth) * tiling.width
        self.padded_columns = round_up(product.columns, tiling.width)
        self.sparse: Array | None = None  # [columns, K]: what the panels leave out
        self._initial: Pointer | None = None
        self._packed_block = k.variable(-1)
        if product.weights is not None:
            weights = dense = centred(product, i16 if choice.split else tiling.dot.right)
            if choice.split:
                rows = np.ascontiguousarray(weights[0].T)
                bounded = within_bound(rows, tiling.dot.group)
                dense, self.sparse = bounded.T[None], rows - bounded
            self.packed = k.operands.constant(tiling.pack(dense))
            self.packed.fixed = False  # hoisting a short panel out of the loop would only spill it
            if remainder := product.op.left_zero - choice.left_shift:
                sums = (weights.sum(1, dtype=np.int64) * -remainder).astype(i32)
                padding = -sums.shape[1] % tiling.width
                self._initial = k.operands.constant(np.pad(sums, ((0, 0), (0, padding))))

    def initial(self, batch: Index, first: Index) -> Pointer | None:
        """What the sums of the columns from `first` start at, unless that is 0."""
        if self._initial is None:
            return None
        return self._initial + batch * self.k.dim(self.padded_columns) + first

    def panels(self, key: Index, batch: Index, first: Index, count: Index, most: int) -> Pointer:
        """The panels for `count` columns from `first`."""
        k, width = self.k, self.tiling.width
        if self.product.weights is not None:
            column = batch * k.dim(self.padded_columns) + first
            return self.packed + column // width * k.dim(self.panel_size)
        packed = k.scratch(self.tiling.dot.right, self.panel_size * (most // width))
        with k.on_change(self._packed_block, key):
            for column in k.range(0, count, width):
                panel = packed + column // width * k.dim(self.panel_size)
                self._pack_panel(panel, batch, first + column, k.index(count - column))
        return packed

    def _view(self) -> View:
        product, view = self.product, self.k.operands.views[self.product.node.inputs[1]]
        if isinstance(product.op, Conv):
            grouped = view.reshaped((product.batches, product.columns, product.depth))
            assert grouped is not None
            return grouped.transposed((0, 2, 1))
        batch = product.node.shape[:-2] if product.batch_shape else view.shape[:-2]
        return view.broadcast((*batch, *view.shape[-2:]))

    def _pack_panel(self, panel: Pointer, batch: Index, first: Index, remaining: Value) -> None:
        k, dot, width, view = self.k, self.tiling.dot, self.tiling.width, self._view()
        source = k.operands.strided(view, [len(view.shape) - 2, len(view.shape) - 1])
        depth = k.dim(self.product.depth)

        def read(row: Index, column: Index, lanes: int) -> Value:
            value = k.splat(source.load([batch, row, first + column], lanes), lanes)
            return shifted(k, value, self.product.op.right_zero, dot.right)

        whole = k.select(remaining >= width, depth // dot.depth * dot.depth, 0)
        for row in k.range(0, whole, dot.depth):
            lines = [read(row + element, 0, width) for element in range(dot.depth)]
            while (half := len(lines) // 2) > 0:  # each round interleaves pairs of lines
                lanes = lines[0].lanes
                order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
                lines = [a.shuffle(order, b) for a, b in zip(lines[:half], lines[half:])]
            (panel + row * width).store(lines[0])
        for row in k.range(whole, k.dim(round_up(self.product.depth, dot.depth))):
            for column in k.range(width):
                place = panel + (row // dot.depth * width + column) * dot.depth + row % dot.depth
                place.store(0)
                with k.when((remaining > column) & (k.index(row) < depth)):
                    place.store(read(row, column, 1))
