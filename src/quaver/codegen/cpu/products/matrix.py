"""The matrix kernel, for MatMul and Conv: pack, accumulate, epilogue.

A task is a block of rows by a chunk of columns. Its sums go to scratch memory that stays in cache,
and the epilogue then reads them back in long rows.
"""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from quaver.codegen.builder.sizes import fixed, round_up
from quaver.codegen.builder.values import Index, Pointer
from quaver.codegen.cpu.kernels.kernel import THREADS, Kernel
from quaver.codegen.cpu.kernels.tokens import Live
from quaver.codegen.cpu.products.dot_choice import DotChoice, Problem
from quaver.codegen.cpu.products.packing import Left, Right
from quaver.codegen.cpu.products.remainder import Remainder
from quaver.codegen.cpu.products.summing import Block, Summing
from quaver.codegen.cpu.products.tiles import CACHE_LINE, Matrix, Tiling, is_tile
from quaver.codegen.product import Product
from quaver.ir import Dim, dims
from quaver.ir.types import i64
from quaver.ops import Conv

_TASK_MULTIPLY_ADDS = 1 << 16


@dataclass(frozen=True)
class Blocking:
    """How a product is cut up. It changes the speed, never the result."""

    KIND: ClassVar[str] = "Blocking"

    tile_rows: int
    tile_vectors: int
    block_rows: int  # at most; blocks are evened out
    chunk_panels: int
    block_depth: int
    thread_rows: int = 40  # threads split the rows if each gets this many, or else the columns
    loop: int = 0  # which of the dot's `loops`
    prefetch: int = 1  # 0 leaves weights and results to the hardware

    def is_valid(self, problem: Problem) -> bool:
        turn = problem.dot.depth * problem.dot.steps  # a piece must not cut a bounded group
        return (
            is_tile(self.tile_rows, self.tile_vectors)
            and 1 <= self.block_rows <= 1024
            and 1 <= self.chunk_panels <= 256
            and self.block_depth in range(turn, 1 << 20, turn)
            and 1 <= self.thread_rows <= 1 << 20
            and self.loop in range(len(problem.dot.loops))
            and self.prefetch in (0, 1)
        )


def _rows_in_block(product: Product, blocking: Blocking, chunks: Dim, row_step: int) -> Dim:
    """Even blocks, and more of them if some threads would have too little to choose from."""
    blocks = dims.ceildiv(product.rows, blocking.block_rows)
    # A thread that keeps the same rows from kernel to kernel finds them in its own cache.
    sharers = dims.maximum(dims.minimum(THREADS, product.rows // blocking.thread_rows), 1)
    blocks = dims.ceildiv(blocks, sharers) * sharers if product.batches == 1 else blocks
    wanted = dims.ceildiv(4 * THREADS - 3, product.batches * chunks)
    work = product.rows * product.depth * dims.ceildiv(product.columns, chunks)
    blocks = dims.maximum(blocks, dims.minimum(wanted, work // _TASK_MULTIPLY_ADDS))
    return dims.maximum(round_up(dims.ceildiv(product.rows, blocks), row_step), 1)


def matrix(k: Kernel, product: Product, choice: DotChoice, blocking: Blocking) -> None:
    k.kind = f"{product.op.name} {choice.dot.name}{'+sparse' if choice.split else ''}"
    _Matrix(k, product, choice, blocking).emit()


@dataclass(frozen=True)
class _Task:
    batch: Index
    top: Index
    numbers: Pointer | None  # the rows, if they do not simply count on from `top`
    height: Index
    first: Index
    width: Index


class _Matrix:
    def __init__(self, k: Kernel, product: Product, choice: DotChoice, blocking: Blocking) -> None:
        self.k = k
        self.product = product
        self.blocking = blocking
        self.tiling = Tiling(
            choice.dot.loops[blocking.loop], blocking.tile_rows, blocking.tile_vectors
        )
        self.right = Right(k, product, choice, self.tiling)
        self.chunk = blocking.chunk_panels * self.tiling.width
        self.summing = Summing(
            k, product, self.tiling, self.chunk, blocking.block_depth, bool(blocking.prefetch)
        )
        unit = self.summing.unit
        self.row_step = math.lcm(blocking.tile_rows, unit.rows if unit else 1)
        self.most_rows = round_up(blocking.block_rows, self.row_step)
        self.remainder, room = None, self.most_rows
        if self.right.sparse is not None:
            columns = fixed(self.right.padded_columns)
            self.remainder = Remainder(k, self.right.sparse, columns, self.most_rows)
            room = round_up(room, self.remainder.rows)
        self.sums = Matrix(k.scratch(choice.dot.total, room * self.chunk), self.chunk)
        is_dense_layer = product.node.rank == 3 and not product.batch_shape
        self.live = Live.of(k, 1) if is_dense_layer else None
        # A tile register is loaded from evenly spaced rows.
        self.left = Left(k, product, choice, self.most_rows, evenly_spaced=bool(unit))
        batch_axes = 0 if isinstance(product.op, Conv) else len(product.batch_shape)
        self.writer = k.operands.writer([batch_axes, product.node.rank - 1])

    def emit(self) -> None:
        k, product, chunk, live = self.k, self.product, self.chunk, self.live
        chunks = dims.ceildiv(product.columns, chunk)
        block_size = _rows_in_block(product, self.blocking, chunks, self.row_step)
        blocks = dims.ceildiv(product.rows, block_size)
        rows, block = k.dim(product.rows), k.dim(block_size)
        if live:
            rows, step = live.count, self.row_step
            block = (rows + k.dim(blocks * step - 1)) // k.dim(blocks * step) * step
        even = isinstance(product.columns, int) and (product.columns % chunk == 0 or chunks == 1)

        if unit := self.summing.unit:
            unit.start(k)
        for batch, row_block, column_chunk in k.tasks(product.batches, blocks, chunks):
            top, first = row_block * block, column_chunk * chunk
            height = k.smaller(rows - top, block)
            width = k.smaller(k.dim(product.columns) - (0 if even else first), chunk)
            numbers = live.indices + top if live else None
            with k.when(live is None or height > 0):
                key = batch * k.dim(blocks) + row_block
                left = self.left.block(key, batch, top, height, numbers)
                chunk_key = batch * k.dim(chunks) + column_chunk
                panels = self.right.panels(chunk_key, batch, first, width, chunk)
                task = _Task(batch, top, numbers, height, first, width)
                initial, depth = self.right.initial(batch, first), k.dim(self.left.depth)
                expect = functools.partial(self._prefetch_results, task)
                self.summing.emit(
                    Block(self.sums, initial, left, panels, height, width, depth, expect)
                )
                if self.remainder:
                    self.remainder.add(key, left, self.sums, first, height, width)
                self._finish(task)
        if unit:
            unit.stop(k)

    def _prefetch_results(self, task: _Task, row: Index, rows: int, column: Index) -> None:
        """A task's part of the result is too narrow for the hardware to see coming."""
        for line in range(rows * self.blocking.prefetch):
            result, *operands = self.writer.addresses(self._position(task, row + line, column))
            for address in (result, *operands):
                for offset in range(0, self.tiling.width, CACHE_LINE // address.dtype.itemsize):
                    self.k.prefetch(address + offset, to_write=address is result)

    def _finish(self, task: _Task) -> None:
        """Runs the epilogue over a task's sums."""
        k, product, width = self.k, self.product, task.width
        widths = [width]
        if isinstance(product.columns, int) and not isinstance(width, int):
            widths = [self.chunk, product.columns % self.chunk]
        for case in widths:
            with k.when(len(widths) == 1 or width == case):
                for row in k.range(task.height):
                    for column, lanes in k.vectors(case, k.wide_lanes()):
                        value = self.sums.at(row, column).load(lanes)
                        self.writer.store(self._position(task, row, column), value)

    def _position(self, task: _Task, row: Index, column: Index) -> list[Index]:
        """Where one of a task's sums belongs in the result."""
        k = self.k
        row = k.cast((task.numbers + row).load(), i64) if task.numbers else task.top + row
        if isinstance(self.product.op, Conv):  # groups lie side by side along the channels
            return [0, row, task.batch * k.dim(self.product.columns) + task.first + column]
        return [task.batch, row, task.first + column]
