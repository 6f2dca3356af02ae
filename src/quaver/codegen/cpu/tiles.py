"""The innermost loops of every matrix product: a tile of sums held in registers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quaver.codegen.cpu.dots import Dot, Sums
from quaver.codegen.cpu.kernel import Kernel
from quaver.codegen.values import Index, Pointer, Value
from quaver.ir import Array

CACHE_LINE = 64


@dataclass(frozen=True)
class Matrix:
    """Rows of elements in memory."""

    base: Pointer
    row_stride: Index
    column_stride: Index = 1

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.base + row * self.row_stride + column * self.column_stride

    def starting(self, row: Index, column: Index = 0) -> "Matrix":
        return Matrix(self.at(row, column), self.row_stride, self.column_stride)


@dataclass(frozen=True)
class Tiling:
    """A dot instruction and a tile of `rows` by `vectors` of it.

    The right operand is packed in panels one tile wide: [K / depth][width][depth].
    """

    dot: Dot
    rows: int
    vectors: int

    @property
    def width(self) -> int:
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
            yield from [(done, count % self.rows)] * bool(count % self.rows)
            return
        for height in sorted({self.rows // 2, 1} - {0, self.rows}, reverse=True):
            start, done = done, done + (count - done) // height * height
            for row in k.range(start, done, height):
                yield row, height

    def load(self, sums: Matrix, height: int) -> Sums:
        lanes = self.dot.lanes
        return [
            [sums.at(row, vector * lanes).load(lanes) for vector in range(self.vectors)]
            for row in range(height)
        ]

    def store(self, sums: Matrix, tile: Sums) -> None:
        for row, totals in enumerate(tile):
            for vector, total in enumerate(totals):
                sums.at(row, vector * self.dot.lanes).store(total)

    def zeros(self, k: Kernel, height: int) -> Sums:
        zero = k.constant(0, self.dot.total, self.dot.lanes)
        return [[zero] * self.vectors for _ in range(height)]

    def multiply(
        self,
        k: Kernel,
        start: Sums,
        left: Matrix,
        panel: Pointer,
        depth: Index,
        ahead: Pointer | None = None,
    ) -> Sums:
        """`start + left @ panel` over `depth` elements, in order.

        Each turn of the loop also prefetches one cache line, counting from `ahead`.
        """
        dot = self.dot
        turn = dot.depth * dot.steps
        sums = [[k.variable(total) for total in totals] for totals in start]
        lines = [left.at(row) for row in range(len(start))]

        def advance(at: Index, steps: int) -> None:
            def broadcast(row: int, step: int) -> Value:
                pointer = lines[row] + at * left.column_stride
                pointer += step * dot.depth * left.column_stride
                word = np.dtype(f"i{dot.depth * dot.left.itemsize}") if dot.depth > 1 else dot.left
                return k.reinterpret(k.splat(pointer.to(word).load(align=1), dot.lanes), dot.left)

            def column(vector: int, step: int) -> Value:
                offset = (step * self.vectors + vector) * dot.lanes * dot.depth
                return (panel + at * self.width + offset).load(dot.lanes * dot.depth)

            current = [[total.get() for total in totals] for totals in sums]
            for totals, values in zip(sums, dot.accumulate(k, current, broadcast, column, steps)):
                for total, value in zip(totals, values):
                    total.set(value)

        whole = depth // turn * turn
        for at in k.range(0, whole, turn):
            if ahead is not None:
                k.prefetch(ahead + at * (CACHE_LINE // (turn * dot.right.itemsize)))
            advance(at, dot.steps)
        if not isinstance(depth, int):
            for at in k.range(whole, depth, dot.depth):
                advance(at, 1)
        elif depth % turn:
            advance(whole, depth % turn // dot.depth)
        return [[total.get() for total in totals] for totals in sums]

    def prefetched(self, depth: Index) -> Index:
        """How many elements of a panel one call of `multiply` prefetches."""
        return depth * (CACHE_LINE // (self.dot.depth * self.dot.steps * self.dot.right.itemsize))
