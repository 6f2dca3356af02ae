"""The sums of one task of a matrix product, in the way that suits its number of rows.

The variants share the packed weights and give the same bits: each sums along K in order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from quaver.codegen.builder.sizes import fixed
from quaver.codegen.builder.values import Index, Pointer
from quaver.codegen.cpu.kernels.kernel import Kernel
from quaver.codegen.cpu.products.tiles import CACHE_LINE, Matrix, Tiling
from quaver.codegen.cpu.targets.dots import Rows, TileUnit
from quaver.codegen.product import Product
from quaver.ir import dims

_COLD_WEIGHTS = 1 << 15  # elements; fewer are not worth prefetching
_ONE_ROW_VECTORS = 8  # sums in flight, to cover a multiply-add's latency


@dataclass(frozen=True)
class Block:
    """`sums = initial + left @ panels`, for `height` rows and `width` columns."""

    sums: Matrix
    initial: Pointer | None  # one row, for all of them
    left: Matrix
    panels: Pointer
    height: Index
    width: Index
    depth: Index
    expect: Callable[[Index, int, Index], None]  # told of each tile: first row, rows, column


@dataclass(frozen=True)
class _Piece:
    """A stretch of the depth of one panel, which stays in L1 while the rows pass."""

    column: Index
    at: Index
    count: Index
    start: Matrix | None  # what the sums resume from
    panel: Pointer
    following: Pointer  # the next piece's


class Summing:
    def __init__(
        self,
        k: Kernel,
        product: Product,
        tiling: Tiling,
        chunk: int,
        piece_depth: int,
        prefetch: bool,
    ) -> None:
        self.k = k
        self.product = product
        self.tiling = tiling
        self.chunk = chunk
        self.piece_depth = piece_depth
        is_cold = product.weights is not None and product.weights.size >= _COLD_WEIGHTS
        self.prefetches = prefetch and is_cold
        self.unit = tile_unit_for(product, tiling)

    def emit(self, block: Block) -> None:
        k, rows, tiling = self.k, self.product.rows, self.tiling
        together = min(_ONE_ROW_VECTORS // tiling.vectors, self.chunk // tiling.width)
        if together <= 1 or dims.at_most(2, rows):
            self._in_pieces(block)
        elif rows == 1:
            self._one_row(block, together)
        else:
            with k.when(k.index(block.height) == 1):
                self._one_row(block, together)
            with k.when(k.index(block.height) > 1):
                self._in_pieces(block)

    def _one_row(self, block: Block, together: int) -> None:
        """One panel has too few sums to keep the multipliers busy, so several go side by side."""
        k, single = self.k, self.tiling
        done: Index = 0
        for panels in (together, 1):
            tiling = replace(single, panels=panels, panel_stride=block.depth * single.width)
            step, first = panels * single.width, done
            done = block.width // step * step if panels > 1 else block.width
            for column in k.range(first, done, step):
                start = Matrix(block.initial + column, 0) if block.initial else None
                tile = tiling.load(start, 1) if start else tiling.zeros(k, 1)
                panel = block.panels + column * block.depth
                tile = tiling.multiply(k, tile, block.left, panel, block.depth)
                tiling.store(block.sums.starting(0, column), tile)

    def _piece_depth(self, block: Block) -> int:
        """The nearest to what was asked that is whole runs of the left rows, or divides one."""
        wanted, dot = self.piece_depth, self.tiling.dot
        if (runs := block.left.runs) is None:
            return wanted
        turn, run = dot.depth * dot.steps, runs.length
        parts = [size for size in range(turn, run, turn) if run % size == 0]
        wholes = range(run, fixed(self.product.depth) + 1, run)
        return min([*parts, *wholes], key=lambda size: max(size / wanted, wanted / size))

    def _in_pieces(self, block: Block) -> None:
        """While the first rows use one piece of the weights, they fetch the next."""
        k, width, depth, most = self.k, self.tiling.width, block.depth, self._piece_depth(block)
        single = isinstance(depth, int) and depth <= most
        even = isinstance(depth, int) and depth % most == 0
        initial = block.initial
        if initial is None and not single:
            initial = k.scratch(self.tiling.dot.total, self.chunk)
            for lane in range(0, self.chunk, width):
                (initial + lane).store(k.constant(0, self.tiling.dot.total, width))
        for at in k.range(0, depth if isinstance(depth, int) else k.maximum(depth, 1), most):
            count = depth if single else most if even else k.smaller(depth - at, most)
            for column in k.range(0, block.width, width):
                panel = block.panels + column * depth + at * width
                # The next panel's piece, else the first panel's next piece, else the next chunk.
                following = panel + depth * width
                if not single:
                    deeper = k.index(at + count) < depth
                    offset = k.select(deeper, (at + count) * width, self.chunk * depth)
                    wider = k.index(column + width) < block.width
                    following = k.choose(wider, following, block.panels + offset)
                # The first piece starts every row from `initial`; later ones resume from the sums.
                start = Matrix(initial + column, 0) if initial else None
                if start and not single:
                    resume = k.index(at) > 0
                    base = k.choose(resume, block.sums.at(0, column), start.base)
                    start = Matrix(base, k.select(resume, block.sums.row_stride, 0))
                piece = _Piece(column, at, count, start, panel, following)
                top = self._on_unit(block, piece, self.unit) if self.unit else 0
                self._on_vectors(block, piece, top, block.height, self.prefetches)

    def _on_vectors(
        self, block: Block, piece: _Piece, top: Index, bottom: Index, prefetch: bool
    ) -> None:
        k, tiling = self.k, self.tiling
        for below_top, rows in tiling.row_tiles(k, bottom - top):
            row, ahead = top + below_top, None
            block.expect(row, rows, piece.column)
            if prefetch:
                tiles = math.ceil(min(48, dims.estimate(self.product.rows, 16)) / tiling.rows)
                ahead = tiling.share_of(k, piece.following, piece.count, row, tiles)
            start = piece.start
            tile = tiling.load(start.starting(row), rows) if start else tiling.zeros(k, rows)
            left = block.left.starting(row, piece.at)
            tile = tiling.multiply(k, tile, left, piece.panel, piece.count, ahead)
            tiling.store(block.sums.starting(row, piece.column), tile)

    def _on_unit(self, block: Block, piece: _Piece, unit: TileUnit) -> Index:
        """Does as many rows as fill tile registers, and says how many that is."""
        k, width = self.k, self.tiling.width
        deep = piece.count // unit.depth * unit.depth
        done: Index = 0
        for down in range(unit.most_down, 0, -1):
            step, first = down * unit.rows, done
            done = first + (block.height - first) // step * step
            for row in k.range(first, done, step):
                self._unit_tiles(block, replace(piece, count=deep), unit, row, down)
        if not isinstance(piece.count, int) or piece.count != deep:
            sums, panel = block.sums.starting(0, piece.column), piece.panel + deep * width
            rest = _Piece(piece.column, piece.at + deep, piece.count - deep, sums, panel, panel)
            with k.when(k.index(rest.count) > 0):
                self._on_vectors(block, rest, 0, done, prefetch=False)
        return done

    def _unit_tiles(
        self, block: Block, piece: _Piece, unit: TileUnit, top: Index, down: int
    ) -> None:
        k, tiling, dot = self.k, self.tiling, self.tiling.dot

        def rows(matrix: Matrix, row: int, column: Index) -> Rows:
            return matrix.at(top + row * unit.rows, column), matrix.row_stride

        for first in range(0, tiling.vectors, unit.most_across):
            columns = [x * dot.lanes for x in range(first, tiling.vectors)][: unit.most_across]
            places = [(row, *across) for row in range(down) for across in enumerate(columns)]
            for row, vector, column in places:
                start = rows(piece.start, row, column) if piece.start else None
                unit.load_sums(k, row, vector, start)
            for at in k.range(0, piece.count, unit.depth):
                if self.prefetches:
                    self._prefetch_quarter(piece.following + at * tiling.width, unit, top)
                stretch = piece.panel + at * tiling.width
                left = [rows(block.left, row, piece.at + at) for row in range(down)]
                right = [(stretch + x * dot.depth, tiling.width * dot.depth) for x in columns]
                unit.accumulate(k, left, right)
            for row, vector, column in places:
                unit.store_sums(k, row, vector, rows(block.sums, row, piece.column + column))

    def _prefetch_quarter(self, stretch: Pointer, unit: TileUnit, top: Index) -> None:
        """Four passes over a piece fetch all of the next."""
        quarter = unit.depth * self.tiling.width // 4
        start = stretch + top // (unit.most_down * unit.rows) % 4 * quarter
        for offset in range(0, quarter, CACHE_LINE // stretch.dtype.itemsize):
            self.k.prefetch(start + offset)


def tile_unit_for(product: Product, tiling: Tiling) -> TileUnit | None:
    """The dot's tile registers, unless the product could never fill them."""
    unit = tiling.dot.tile_unit
    if unit is None or dims.at_most(product.rows, unit.rows - 1):
        return None
    return None if dims.at_most(product.depth, unit.depth - 1) else unit
