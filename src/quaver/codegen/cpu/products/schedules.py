"""The choices that affect a product's speed: what the compiler picks, and what a tuner may try."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from quaver.codegen.builder.sizes import round_up
from quaver.codegen.cpu.products import winograd
from quaver.codegen.cpu.products.dot_choice import Problem
from quaver.codegen.cpu.products.matrix import Blocking
from quaver.codegen.cpu.products.winograd import POINTS, Winograd
from quaver.codegen.cpu.targets import Target
from quaver.codegen.cpu.targets.dots import Dot
from quaver.codegen.product import Product
from quaver.codegen.tuned import task_key
from quaver.ir import dims

Schedule: TypeAlias = Blocking | Winograd
KINDS: tuple[type[Schedule], ...] = (Blocking, Winograd)

_LEFT_BLOCK_BYTES = 256 << 10  # stays in a 512 KB L2 cache beside the weights that stream through
_RESIDENT_WEIGHT_BYTES = 160 << 10
_FEW_WINOGRAD_BYTES = 320 << 10
_PANEL_BYTES = 16 << 10  # stays in L1
_STREAMED_PANEL_BYTES = 128 << 10


def key_of(problem: Problem) -> str:
    """The weights' values decide which instructions and algorithms are exact, so those count."""
    details = [f"dot={problem.dot.name}"]
    if winograd.is_possible(problem):
        details.append("winograd")
    return task_key(problem.product, *details)


def default_schedule(problem: Problem) -> Schedule:
    if _winograd_pays(problem) and winograd.is_possible(problem):
        return _default_winograd(problem.product, problem.target)
    return _default_blocking(problem.product, problem.dot)


def _winograd_pays(problem: Problem) -> bool:
    """Its weights are 8 times as large, so each must serve enough tiles, or else be few."""
    product, dot = problem.product, problem.dot
    sides = [dims.estimate(size) for size in product.node.shape[1:-1]]
    side, columns = min(sides, default=0), dims.estimate(product.columns)
    if columns < 16 or side < 8:
        return False
    fills_its_tiles = math.prod(round_up(x, 4) / x for x in sides) < 4 / 3
    is_small = 8 * dims.estimate(product.depth) * columns <= _FEW_WINOGRAD_BYTES and fills_its_tiles
    if dot.group or dot.right.itemsize == 2:  # there is no true 8-bit dot instruction
        return side >= 12 or is_small
    # It needs a quarter of the products. VNNI multiplies words at half the rate of bytes, which
    # leaves a gain; Arm and AMX at a quarter or less, which leaves none.
    return (side >= 24 or is_small) and problem.target.is_x86 and dot.tile_unit is None


def _default_winograd(product: Product, target: Target) -> Winograd:
    dot = target.word_dot
    assert dot is not None
    rows, vectors = _best_tile(dims.estimate(product.columns), dot)
    channels = dims.estimate(product.depth) // 9
    tile_bytes = POINTS * channels * dot.left.itemsize
    return Winograd(rows, vectors, max(18, min(30, _LEFT_BLOCK_BYTES // tile_bytes)))


def _best_tile(columns: int, dot: Dot) -> tuple[int, int]:
    """The first tile, unless its width would waste much of a narrow product."""

    def cost(rank: int) -> float:
        vectors = dot.tiles[rank][1]
        return round_up(columns, vectors * dot.lanes) * (1.2 if vectors == 1 else 1 + rank / 16)

    return dot.tiles[min(range(len(dot.tiles)), key=cost)]


def _panel_bytes(dot: Dot, rows: int) -> int:
    """The weights that a block's rows pass over, before their sums are put aside for the next."""
    if dot.tile_unit:  # its registers are slow to save and restore, and come with a larger L1
        return 2 * _PANEL_BYTES
    # With AVX-512's tall tiles, L2 is large and fast enough to feed the multipliers.
    return _STREAMED_PANEL_BYTES if dot.lanes >= 16 and rows >= 6 else _PANEL_BYTES


def _default_blocking(product: Product, dot: Dot) -> Blocking:
    columns, depth = dims.estimate(product.columns), dims.estimate(product.depth)
    rows, vectors = _best_tile(columns, dot)
    width = vectors * dot.lanes
    pieces = math.ceil(depth * width * dot.right.itemsize / _panel_bytes(dot, rows))
    block_depth = round_up(math.ceil(depth / pieces), 4 * dot.depth * dot.steps)
    # Where rereading the weights is cheap, small blocks keep the sums in L1.
    resident = depth * columns * dot.right.itemsize <= _RESIDENT_WEIGHT_BYTES
    fitting = _LEFT_BLOCK_BYTES // (depth * dot.left.itemsize)
    block_rows = (64 if dot.tile_unit else 48) if resident else min(256, max(64, fitting))
    chunk = 32 if depth >= 512 and dot.right.itemsize == 1 else 64
    if isinstance(product.columns, int) and resident and columns <= 192:
        chunk = round_up(columns, width)
    panels = max(1, min(chunk, columns + width - 1) // width)
    return Blocking(rows, vectors, block_rows, panels, block_depth)


def candidates(problem: Problem) -> Iterator[Schedule]:
    """The schedules that a tuner should try, the most promising first."""
    product, dot, target = problem.product, problem.dot, problem.target
    default = default_schedule(problem)
    found: list[Schedule] = [default]
    base = _default_blocking(product, dot)
    turn = 4 * dot.depth * dot.steps
    depth, columns = dims.estimate(product.depth), dims.estimate(product.columns)
    depths = {
        min(round_up(math.ceil(base.block_depth * factor), turn), round_up(depth, turn))
        for factor in (1 / 8, 1 / 2, 1, 2, 4)
    }
    for (rows, vectors), block_rows, chunk, block_depth in itertools.product(
        dot.tiles, (base.block_rows, 12, 24, 48, 96, 192, 384), (0, 16, 32, 64, 128), sorted(depths)
    ):
        width = vectors * dot.lanes
        panels = base.chunk_panels
        if chunk:
            panels = min(max(1, chunk // width), math.ceil(columns / width))
        found.append(Blocking(rows, vectors, block_rows, panels, block_depth))
    found += [replace(base, thread_rows=rows) for rows in (8, 1 << 20)]
    found.append(replace(base, prefetch=0))
    for loop, other in enumerate(dot.alternatives, 1):
        own = replace(_default_blocking(product, other), loop=loop)
        found += [own, *(replace(own, tile_rows=a, tile_vectors=b) for a, b in other.tiles)]
    if (words := target.word_dot) and winograd.is_possible(problem):
        usual = _default_winograd(product, target)
        for (rows, vectors), tiles in itertools.product(
            words.tiles, (usual.block_tiles, 6, 12, 24, 50)
        ):
            found.append(replace(usual, tile_rows=rows, tile_vectors=vectors, block_tiles=tiles))

    def changes(schedule: Schedule) -> int:
        usual = base if isinstance(schedule, Blocking) else _default_winograd(product, target)
        differing = [name for name, value in vars(schedule).items() if vars(usual)[name] != value]
        return -1 if schedule == default else len(set(differing) - {"tile_vectors"})

    yield from sorted(dict.fromkeys(found), key=changes)
