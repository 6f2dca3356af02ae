"""Attention, one block of queries at a time.

Everything is computed transposed, with queries along the vector lanes. A block's scores then stay
in L1, the softmax needs no reduction across lanes, and each query sums its keys strictly in order,
so neither the vector width nor masked keys on the right can change a bit.
"""

import math

from quaver.codegen.access import Reader, extents
from quaver.codegen.cpu.kernel import Kernel
from quaver.codegen.cpu.tiles import Matrix, Tiling
from quaver.codegen.values import Index, Pointer, Value
from quaver.ir import Dim, Node, Shape, dims
from quaver.ir.types import f32
from quaver.ops import Attention
from quaver.ops.transcendental import softmax_exp


def attention(k: Kernel) -> None:
    node, op = k.anchor, k.anchor.op
    assert isinstance(op, Attention)
    query, key, value, *bias = node.inputs
    cuts = [node.rank - 2, node.rank - 1]
    heads, queries, value_width = extents(node.shape, cuts)
    key_count, width = key.shape[-2:]
    dot = k.target.float_dot
    tiling = Tiling(dot, *next(tile for tile in dot.tiles if tile[1] == 2))
    block = tiling.width

    def reader(x: Node, matrix: Shape | None = None) -> Reader:
        return k.operands.reader(x, cuts, (*node.shape[:-2], *(matrix or x.shape[-2:])))

    keys = Matrix(k.scratch(f32, key_count * width), k.dim(width))
    values = Matrix(k.scratch(f32, key_count * value_width), k.dim(value_width))
    turned_queries = k.scratch(f32, width * block)
    scores = Matrix(k.scratch(f32, key_count * block), block)
    results = Matrix(k.scratch(f32, value_width * block), block)
    writer = k.operands.writer(cuts)
    staged_head = k.variable(-1)

    for head, query_block in k.tasks(heads, dims.ceildiv(queries, block)):
        with k.on_change(staged_head, head):
            _copy_rows(k, keys, reader(key), head, key_count, width)
            _copy_rows(k, values, reader(value), head, key_count, value_width)
        first = query_block * block
        # Lanes past the last query repeat it; their results are not stored.
        last = k.dim(queries) - 1
        rows = [k.smaller(first + lane, last) for lane in range(block)]
        _turn_queries(k, turned_queries, reader(query), head, rows, width)

        peak = k.variable(k.constant(-math.inf, f32, block))
        for row, height in tiling.row_tiles(k, k.dim(key_count)):
            tile = tiling.zeros(k, height)
            tile = tiling.multiply(k, tile, keys.starting(row), turned_queries, k.dim(width))
            tiling.store(scores.starting(row), tile)
        for row in k.range(k.dim(key_count)):
            score = scores.at(row).load(block) * op.scale
            if bias:
                biases = reader(bias[0], (queries, key_count))
                same_for_all = bias[0].rank < 2 or bias[0].shape[-2] == 1
                chosen = rows[:1] if same_for_all else rows
                score = score + k.vector([biases.load([head, at, row]) for at in chosen])
            scores.at(row).store(score)
            peak.set(k.maximum(score, peak.get()))

        total = k.variable(k.constant(0, f32, block))
        for row in k.range(k.dim(key_count)):
            power = softmax_exp(k, scores.at(row).load(block) - peak.get())
            scores.at(row).store(power)
            total.set(total.get() + power)

        turned_values = Matrix(values.base, 1, values.row_stride)
        factor = 1.0 / total.get()
        for row, height in tiling.row_tiles(k, k.dim(value_width)):
            tile = tiling.zeros(k, height)
            tile = tiling.multiply(
                k, tile, turned_values.starting(row), scores.base, k.dim(key_count)
            )
            tiling.store(results.starting(row), tile)
        for row in k.range(k.dim(value_width)):
            result = results.at(row).load(block) * factor
            results.at(row).store(
                k.select(factor == factor, result, 0.0) if op.nan_to_zero else result
            )

        for lane in k.range(k.smaller(k.dim(queries) - first, block)):
            for column, lanes in k.vectors(k.dim(value_width), k.target.lanes):
                line = [results.at(column + step, lane).load() for step in range(lanes)]
                writer.store([head, first + lane, column], k.vector(line))


def _copy_rows(k: Kernel, to: Matrix, source: Reader, head: Index, rows: Dim, width: Dim) -> None:
    for row in k.range(k.dim(rows)):
        for column, lanes in k.vectors(k.dim(width), 4 * k.target.lanes):
            to.at(row, column).store(source.load([head, row, column], lanes))


def _turn_queries(
    k: Kernel, to: Pointer, source: Reader, head: Index, rows: list[Index], width: Dim
) -> None:
    """to[column][lane] = source[head, rows[lane], column]"""
    side = k.target.lanes
    for start in range(0, len(rows), side):
        for column, lanes in k.vectors(k.dim(width), side):
            lines = [source.load([head, row, column], lanes) for row in rows[start : start + side]]
            for step, line in enumerate(transposed(k, lines)):
                (to + (column + step) * len(rows) + start).store(line)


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
