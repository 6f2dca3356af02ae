"""The matrix kernel, for MatMul and Conv: pack, accumulate, epilogue.

A task is a block of rows by a chunk of columns. Its sums go to scratch memory that stays in cache,
and the epilogue then reads them back in long rows.
"""

from dataclasses import dataclass

from quaver.codegen.cpu.dots import Dot
from quaver.codegen.cpu.kernel import THREADS, Kernel, round_up
from quaver.codegen.cpu.packing import Left, Right
from quaver.codegen.cpu.product import Arithmetic, Product
from quaver.codegen.cpu.tiles import Matrix, Tiling
from quaver.codegen.values import Index, Pointer
from quaver.ir import Dim, dims
from quaver.ops import Conv

_LEFT_BLOCK_BYTES = 192 << 10  # stays in a 512 KB L2 cache beside the weights that stream through
_RESIDENT_WEIGHT_BYTES = 160 << 10
_PANEL_BYTES = 16 << 10  # stays in L1
_TASK_MULTIPLY_ADDS = 1 << 16


@dataclass(frozen=True)
class Blocking:
    """How a product is cut up. It changes the speed, never the result."""

    tile_rows: int
    tile_vectors: int
    block_rows: int  # at most; blocks are evened out
    chunk_panels: int
    block_depth: int


def default_blocking(product: Product, dot: Dot) -> Blocking:
    columns, depth = dims.estimate(product.columns), dims.estimate(product.depth)
    rows, vectors = (
        min(
            dot.tiles,
            key=lambda t: round_up_int(columns, t[1] * dot.lanes) * (1.2 if t[1] == 1 else 1),
        )
        if columns < 128
        else dot.tiles[0]
    )
    width = vectors * dot.lanes
    turn = 4 * dot.depth * dot.steps
    pieces = -(-depth * width * dot.right.itemsize // _PANEL_BYTES)
    block_depth = round_up_int(-(-depth // pieces), turn)
    # Where rereading the weights is cheap, small blocks keep the sums in L1.
    block_rows = 48 if depth * columns * dot.right.itemsize <= _RESIDENT_WEIGHT_BYTES else 256
    block_rows = max(
        rows, min(block_rows, max(48, _LEFT_BLOCK_BYTES // (depth * dot.left.itemsize)))
    )
    chunk = 32 if depth >= 512 and dot.right.itemsize == 1 else 64
    chunk_panels = min(max(1, chunk // width), -(-columns // width))
    if isinstance(product.columns, int) and columns <= 96:
        chunk_panels = -(-columns // width)
    return Blocking(rows, vectors, block_rows, chunk_panels, block_depth)


def round_up_int(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _rows_in_block(product: Product, blocking: Blocking, chunks: Dim) -> Dim:
    """Even blocks, and more of them if some threads would have too little to choose from."""
    blocks = dims.ceildiv(product.rows, blocking.block_rows)
    wanted = dims.ceildiv(4 * THREADS - 3, product.batches * chunks)
    work = product.rows * product.depth * dims.ceildiv(product.columns, chunks)
    blocks = dims.maximum(blocks, dims.minimum(wanted, work // _TASK_MULTIPLY_ADDS))
    return dims.maximum(round_up(dims.ceildiv(product.rows, blocks), blocking.tile_rows), 1)


def matrix(k: Kernel, product: Product, arithmetic: Arithmetic, blocking: Blocking) -> None:
    dot = arithmetic.dot
    k.kind = f"{product.op.name} {dot.name}"
    tiling = Tiling(dot, blocking.tile_rows, blocking.tile_vectors)
    left, right = Left(k, product, arithmetic), Right(k, product, arithmetic, tiling)
    chunk = blocking.chunk_panels * tiling.width
    chunks = dims.ceildiv(product.columns, chunk)
    block = _rows_in_block(product, blocking, chunks)
    blocks = dims.ceildiv(product.rows, block)
    most_rows = round_up_int(blocking.block_rows, tiling.rows)
    sums = Matrix(k.scratch(dot.total, most_rows * chunk), chunk)
    even = isinstance(product.columns, int) and (product.columns % chunk == 0 or chunks == 1)

    for batch, row_block, column_chunk in k.tasks(product.batches, blocks, chunks):
        top, first = row_block * k.dim(block), column_chunk * chunk
        height = k.smaller(k.dim(product.rows) - top, k.dim(block))
        width = k.smaller(k.dim(product.columns) - (0 if even else first), chunk)
        rows = left.block(batch * k.dim(blocks) + row_block, batch, top, height, most_rows)
        panels = right.panels(batch * k.dim(chunks) + column_chunk, batch, first, width, chunk)
        initial = right.initial and right.initial + batch * k.dim(right.padded_columns) + first
        accumulate(k, tiling, sums, rows, panels, initial, (height, width), left.depth, blocking)
        _finish(k, product, sums, batch, (top, first), (height, width), chunk)


def accumulate(
    k: Kernel,
    tiling: Tiling,
    sums: Matrix,
    rows: Matrix,
    panels: Pointer,
    initial: Pointer | None,
    shape: tuple[Index, Index],
    depth: Dim,
    blocking: Blocking,
) -> None:
    """sums = initial + rows @ panels, one L1-sized piece of a panel at a time."""
    height, width = shape
    total, piece = k.dim(depth), blocking.block_depth
    single = isinstance(depth, int) and depth <= piece
    even = isinstance(depth, int) and depth % piece == 0
    if initial is None:
        initial = k.scratch(tiling.dot.total, blocking.chunk_panels * tiling.width)
        for lane in range(0, blocking.chunk_panels * tiling.width, tiling.width):
            (initial + lane).store(k.constant(0, tiling.dot.total, tiling.width))
    for column in k.range(0, width, tiling.width):
        for at in k.range(0, total if isinstance(depth, int) else k.maximum(total, 1), piece):
            count = total if single else piece if even else k.smaller(total - at, piece)
            panel = panels + column * total + at * tiling.width
            # The first piece starts every row from `initial`; later ones resume from `sums`.
            start = Matrix(initial + column, 0)
            if not single:
                resume = k.index(at) > 0
                base = k.ir.select(resume.ir, sums.at(0, column).ir, start.base.ir)
                start = Matrix(
                    Pointer(k, base, sums.base.dtype), k.select(resume, sums.row_stride, 0)
                )
            for row, tile_height in tiling.row_tiles(k, height):
                # Between them, the first few tiles prefetch the next piece of the weights.
                share = row // tiling.rows * tiling.prefetched(count)
                size = count * tiling.width
                ahead = panel + k.select(k.index(share) < size, size + share, 0)
                tile = tiling.load(start.starting(row), tile_height)
                tile = tiling.multiply(k, tile, rows.starting(row, at), panel, count, ahead)
                tiling.store(sums.starting(row, column), tile)


def _finish(
    k: Kernel,
    product: Product,
    sums: Matrix,
    batch: Index,
    corner: tuple[Index, Index],
    shape: tuple[Index, Index],
    chunk: int,
) -> None:
    """Runs the epilogue over a task's sums."""
    (top, first), (height, width) = corner, shape
    writer = k.operands.writer([len(product.batch_shape), product.node.rank - 1])
    if isinstance(product.op, Conv):  # groups lie side by side along the channels
        writer = k.operands.writer([0, product.node.rank - 1])
        batch, first = 0, batch * k.dim(product.columns) + first
    widths = [width]
    if isinstance(product.columns, int) and not isinstance(width, int):
        widths = [chunk, product.columns % chunk]
    for case in widths:
        with k.when(len(widths) == 1 or width == case):
            for row in k.range(height):
                for column, lanes in k.vectors(case, k.wide_lanes()):
                    value = sums.at(row, column).load(lanes)
                    writer.store([batch, top + row, first + column], value)
