"""The innermost loops of every matrix product: a tile of sums held in registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from quaver.codegen.builder.values import Index, Pointer, Value
from quaver.codegen.cpu.kernels.kernel import Kernel
from quaver.codegen.cpu.targets.dots import Dot, Sums
from quaver.ir import Array
from quaver.ir.types import i64

CACHE_LINE = 64


def is_tile(rows: int, vectors: int) -> bool:
    """Whether a tile is of a size worth generating: no CPU has more than 32 vector registers."""
    return rows >= 1 and vectors >= 1 and rows * vectors <= 32


@dataclass(frozen=True)
class Runs:
    """Says that each row is in pieces of `length` elements, which start `stride` apart."""

    length: int
    stride: Index


@dataclass(frozen=True)
class Matrix:
    """Rows of elements in memory."""

    base: Pointer
    row_stride: Index
    column_stride: Index = 1
    row_numbers: Pointer | None = None  # if only some rows are visited, which ones
    runs: Runs | None = None  # only `starting` and `Tiling.multiply` follow them

    def in_runs(self, length: int, stride: Index) -> "Matrix":
        return replace(self, runs=Runs(length, stride))

    def at(self, row: Index, column: Index = 0) -> Pointer:
        if self.row_numbers is not None:
            row = self.base.k.cast((self.row_numbers + row).load(), i64)
        return self.base + row * self.row_stride + column * self.column_stride

    def starting(self, row: Index, column: Index = 0) -> "Matrix":
        if runs := self.runs:
            column = column // runs.length * runs.stride + column % runs.length
        if self.row_numbers is None:
            return replace(self, base=self.at(row, column))
        base = self.base + column * self.column_stride
        return replace(self, base=base, row_numbers=self.row_numbers + row)


@dataclass(frozen=True)
class Prefetch:
    """Each turn of the inner loop asks for the next `lines` cache lines, starting at `start`."""

    start: Pointer
    lines: int


@dataclass(frozen=True)
class Tiling:
    """A dot instruction and a tile of `rows` by `vectors` of it.

    The right operand is packed in panels one tile wide: [K / depth][width][depth].
    """

    dot: Dot
    rows: int
    vectors: int
    panels: int = 1  # that a tile spans
    panel_stride: Index = 0

    @property
    def width(self) -> int:
        """Of a panel."""
        return self.vectors * self.dot.lanes

    def pack(self, right: Array) -> Array:
        """[..., K, N] as [..., panels, K / depth, width, depth], padded with zeros."""
        *batch, depth, columns = right.shape
        padding = [(0, 0)] * len(batch) + [(0, -depth % self.dot.depth), (0, -columns % self.width)]
        right = np.pad(right, padding) if np.any(padding) else right
        steps, panels = right.shape[-2] // self.dot.depth, right.shape[-1] // self.width
        split = right.reshape(*batch, steps, self.dot.depth, panels, self.width)
        packed = np.empty((*batch, panels, steps, self.width, self.dot.depth), self.dot.right)
        for element in range(self.dot.depth):  # NumPy copies long runs much faster than short ones
            packed[..., element] = split[..., element, :, :].swapaxes(-3, -2)
        return packed

    def row_tiles(self, k: Kernel, count: Index) -> Iterator[tuple[Index, int]]:
        """Covers `count` rows with (first row, height): whole tiles, then lower ones."""
        done = count // self.rows * self.rows
        for row in k.range(0, done, self.rows):
            yield row, self.rows
        if isinstance(count, int):
            if count % self.rows:
                yield done, count % self.rows
            return
        for height in sorted({self.rows // 2, 1} - {0, self.rows}, reverse=True):
            start, done = done, done + (count - done) // height * height
            for row in k.range(start, done, height):
                yield row, height

    def load(self, sums: Matrix, height: int) -> Sums:
        lanes = self.dot.lanes
        return [
            [
                sums.at(row, vector * lanes).load(lanes)
                for vector in range(self.vectors * self.panels)
            ]
            for row in range(height)
        ]

    def store(self, sums: Matrix, tile: Sums) -> None:
        for row, totals in enumerate(tile):
            for vector, total in enumerate(totals):
                sums.at(row, vector * self.dot.lanes).store(total)

    def zeros(self, k: Kernel, height: int) -> Sums:
        zero = k.constant(0, self.dot.total, self.dot.lanes)
        return [[zero] * self.vectors * self.panels for _ in range(height)]

    def multiply(
        self,
        k: Kernel,
        start: Sums,
        left: Matrix,
        panel: Pointer,
        depth: Index,
        ahead: Prefetch | None = None,
    ) -> Sums:
        """`start + left @ panel` over `depth` elements, in order. Those are within one of the
        left operand's runs, or else whole runs."""
        dot = self.dot
        turn = dot.depth * dot.steps
        sums = [[k.variable(total) for total in totals] for totals in dot.rearranged(start)]
        lines = [left.at(row) for row in range(len(start))]
        panels = [panel + number * self.panel_stride for number in range(self.panels)]

        def advance(at: Index, left_at: Index, steps: int) -> None:
            def broadcast(row: int, step: int) -> Value:
                pointer = lines[row] + left_at * left.column_stride
                return dot.broadcast(k, pointer, left.column_stride, step, steps)

            def column(vector: int, step: int) -> Value:
                number, vector = divmod(vector, self.vectors)
                offset = (step * self.vectors + vector) * dot.lanes * dot.depth
                return (panels[number] + at * self.width + offset).load(dot.lanes * dot.depth)

            current = [[total.get() for total in totals] for totals in sums]
            for totals, values in zip(sums, dot.accumulate(k, current, broadcast, column, steps)):
                for total, value in zip(totals, values):
                    total.set(value)

        def stretch(first: Index, left_first: Index, count: Index) -> None:
            whole = count // turn * turn
            for at in k.range(0, whole, turn):
                if ahead:
                    for line in range(ahead.lines):
                        fetched = ahead.start + self._fetched(first + at, ahead.lines)
                        k.prefetch(fetched + self._fetched(turn, line))
                advance(first + at, left_first + at, dot.steps)
            if not isinstance(count, int):
                for at in k.range(whole, count, dot.depth):
                    advance(first + at, left_first + at, 1)
            elif count % turn:
                advance(first + whole, left_first + whole, count % turn // dot.depth)

        if (runs := left.runs) and not (isinstance(depth, int) and depth <= runs.length):
            for run in k.range(depth // runs.length):
                stretch(run * runs.length, run * runs.stride, runs.length)
        else:
            stretch(0, 0, depth)
        return dot.rearranged([[total.get() for total in totals] for totals in sums])

    def _fetched(self, depth: Index, lines: int) -> Index:
        """How many elements are prefetched in the course of `depth`."""
        turn_bytes = self.dot.depth * self.dot.steps * self.dot.right.itemsize
        return depth * (lines * CACHE_LINE // turn_bytes)

    def share_of(self, k: Kernel, panel: Pointer, depth: Index, row: Index, tiles: int) -> Prefetch:
        """Between them, the first `tiles` tiles of rows prefetch this piece of a panel."""
        turn_bytes = self.dot.depth * self.dot.steps * self.width * self.dot.right.itemsize
        lines = math.ceil(turn_bytes / (CACHE_LINE * tiles))
        share, size = row // self.rows * self._fetched(depth, lines), depth * self.width
        return Prefetch(panel + k.select(k.index(share) < size, share, 0), lines)


def transposed(k: Kernel, lines: list[Value]) -> list[Value]:
    """Swaps the lanes and the list's index. A square of a power of two stays in registers."""
    side = lines[0].lanes
    if side != len(lines):
        return [k.vector([line.lane(lane) for line in lines]) for lane in range(side)]
    lines = list(lines)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [lane - bit + side if lane & bit else lane for lane in range(side)]
        for row in (row for row in range(side) if not row & bit):
            a, b = lines[row], lines[row + bit]
            lines[row], lines[row + bit] = a.shuffle(low, b), a.shuffle([x + bit for x in low], b)
    return lines
