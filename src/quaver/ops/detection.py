"""Host operators for the tails of object detectors."""

import math
from dataclasses import dataclass

import numpy as np

from quaver.errors import InputError
from quaver.ir import Array, Arrays, Checks, Dim, Op, Sizes, TensorType, Types, limits
from quaver.ir.types import f32, i64
from quaver.ops.movement import check_indices


@dataclass(frozen=True, eq=False)
class NonMaxSuppression(Op):
    """Keeps the best boxes of each class that do not overlap a better one.

    Operands: [batch, boxes, 4] opposite corners, [batch, classes, boxes] scores, and as scalars
    the most boxes per class, the most intersection over union, and the score to exceed.
    The result has a row (batch, class, box) for each box kept.
    """

    count: Dim

    defines_sizes = True

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        wanted = [(f32, 3), (f32, 3), (i64, 0), (f32, 0), (f32, 0)]
        checks.require([(x.dtype, x.rank) for x in inputs] == wanted, "bad types or ranks")
        boxes, scores = inputs[:2]
        for size, expected in zip(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
            checks.equal(size, expected)
        return TensorType(i64, (self.count, 3))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        boxes, scores, most, overlap_limit, score_limit = inputs
        kept = []
        for batch, corners in enumerate(boxes):
            low = np.minimum(corners[:, :2], corners[:, 2:])
            high = np.maximum(corners[:, :2], corners[:, 2:])
            areas = (high - low).prod(1)
            for kind, row in enumerate(scores[batch]):
                rest = np.flatnonzero(row > score_limit)
                rest = rest[np.argsort(-row[rest], stable=True)]
                for _ in range(min(int(most), len(rest))):
                    if not len(rest):
                        break
                    best, rest = rest[0], rest[1:]
                    kept.append((batch, kind, best))
                    sides = np.minimum(high[rest], high[best]) - np.maximum(low[rest], low[best])
                    shared = np.maximum(sides, 0).prod(1)
                    overlap = shared / (areas[rest] + areas[best] - shared)
                    rest = rest[~(overlap > overlap_limit)]
        return np.array(kept, i64).reshape(-1, 3)


@dataclass(frozen=True, eq=False)
class RoiAlign(Op):
    """Pools bilinear samples of regions into a grid of bins.

    Operands: [batch, height, width, channels] images, [regions, 4] corners (x1, y1, x2, y2) in
    pixels, and the image that each region belongs to.
    """

    kind: str  # "avg" or "max"
    bins: tuple[int, int]
    samples: int  # along each side of a bin; 0 for one a pixel
    least_side: float

    def infer(self, checks: Checks, inputs: Types) -> TensorType:
        x, regions, images = inputs
        checks.require((x.rank, regions.rank, images.rank) == (4, 2, 1), "bad ranks")
        checks.require(x.dtype.kind == regions.dtype.kind == "f", "takes floats")
        checks.require(images.dtype == i64 and self.kind in ("avg", "max"), "bad kind or type")
        checks.require(min(self.bins) > 0 and self.samples >= 0, "bad bin or sample count")
        checks.equal(regions.shape[1], 4)
        for side in x.shape[1:3]:
            checks.at_most(1, side)
        count = checks.equal(regions.shape[0], images.shape[0])
        return TensorType(x.dtype, (count, *self.bins, x.shape[3]))

    def evaluate(self, sizes: Sizes, inputs: Arrays) -> Array:
        x, regions, images = inputs
        check_indices(images, len(x))
        result = np.zeros((len(regions), *self.bins, x.shape[3]), x.dtype)
        for out, (left, top, right, bottom), image in zip(result, regions, images):
            rows = self._taps(top, bottom, self.bins[0], x.shape[1])
            columns = self._taps(left, right, self.bins[1], x.shape[2])
            # Each term is [bins, samples, bins, samples, channels].
            terms = [
                x[image][row[..., None, None], column] * np.multiply.outer(down, across)[..., None]
                for row, down in rows
                for column, across in columns
            ]
            if terms[0].size and self.kind == "avg":
                out[...] = np.sum(terms, 0).mean((1, 3))
            elif terms[0].size:  # ONNX takes the largest weighted corner, not the largest sample
                out[...] = np.max(terms, (0, 2, 4))
        return result

    def _taps(self, start: Array, end: Array, bins: int, size: int) -> list[tuple[Array, Array]]:
        """Along one axis, the pixels on either side of each sample, with their weights."""
        step = np.maximum(end - start, self.least_side) / bins
        if not np.isfinite(step) or bins * (self.samples or step) > limits.LARGEST_SIZE**0.5:
            raise InputError(f"the region from {start} to {end} is too large to sample")
        count = self.samples or max(math.ceil(step), 0)
        inside_bin = (np.arange(count, dtype=step.dtype) + 0.5) * step / max(count, 1)
        at = start + np.arange(bins, dtype=step.dtype)[:, None] * step + inside_bin
        seen = (at >= -1) & (at <= size)
        at = np.clip(at, 0, size - 1)
        low = at.astype(i64)
        fraction = at - np.floor(at)
        return [(low, (1 - fraction) * seen), (np.minimum(low + 1, size - 1), fraction * seen)]
