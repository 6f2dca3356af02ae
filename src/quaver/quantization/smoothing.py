"""Evens out a tensor's channels before it is quantized; the weights that read it undo that.

Enlarging a channel makes its own rounding error matter less and its weights' more. The candidates
lean either way, and the one that gives the least error on the kept rows wins. Leaving the tensor
alone is one of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quaver.ir import Array
from quaver.ir.types import f32
from quaver.quantization.observe import Moments
from quaver.quantization.weights import WeightFormat, rough_steps

_PEAK_STRENGTHS = (0.3, 0.5, 0.7, 0.85)
_SPREAD_STRENGTHS = (0.3, 0.5, 0.7)
_TRIED_FILTERS = 48
_FLOOR = 0.1  # of the typical channel: one that was dead in the samples may wake later


@dataclass(frozen=True)
class Smoothing:
    """The tensor is quantized as `(x - shift) * factor`."""

    factor: Array
    shift: Array | None = None


class Reader:
    """How much error a layer gets from each channel of its input, relative to its output."""

    def __init__(self, filters: Array, form: WeightFormat, energy: Array) -> None:
        self.form, self.energy = form, energy
        groups, outputs, _, channels = filters.shape
        gain = np.einsum("gotc,gotc->gc", filters, filters).reshape(-1)
        self.signal = float(gain.astype(float) @ energy) + 1e-30
        self.gain = gain / self.signal
        tried = filters[:, :: -(-groups * outputs // _TRIED_FILTERS)]
        self.tried, self.share = np.ascontiguousarray(tried), tried.shape[1] / outputs
        self.by_group = (groups, 1, 1, channels)

    def weight_error(self, factor: Array) -> float:
        groups, outputs, taps, _ = self.tried.shape
        rows = (self.tried / factor.reshape(self.by_group)).reshape(groups * outputs, -1)
        steps = rough_steps(rows.T, self.form).reshape(groups, outputs)
        energy = taps * (self.energy * factor**2).reshape(groups, -1).sum(1)
        return float(np.square(steps, dtype=float).sum(1) @ energy / 12 / self.share / self.signal)


def choose_smoothing(
    moments: Moments,
    readers: Sequence[Reader],
    extremes: tuple[Array, Array] | None,
    steps: int,
    *,
    skips: int = 0,
    may_shift: bool = False,
) -> Smoothing | None:
    """`extremes` are those of a static range, and `skips` counts the readers without weights."""
    gain = np.full(len(moments.mean), skips / (float(moments.variance.sum()) + 1e-30))
    gain = gain + sum(reader.gain for reader in readers)
    # Zero is exact, so a channel that a ReLU mostly silences is seldom rounded.
    exposed = gain * ((moments.rows != 0).mean(0) + 0.01)

    def error(smoothing: Smoothing) -> float:
        factor, shift = smoothing.factor, smoothing.shift
        if extremes is None:
            rows = (moments.rows if shift is None else moments.rows - shift) * factor
            spans = rows.max(1, initial=0) - rows.min(1, initial=0)
        else:
            spans = (extremes[1] * factor).max(initial=0) - (extremes[0] * factor).min(initial=0)
        noise = np.mean(np.square(spans / steps, dtype=float)) / 12
        rounding = noise * ((exposed if shift is None else gain) / factor**2).sum()
        return float(rounding) + sum(reader.weight_error(factor) for reader in readers)

    plain = Smoothing(np.ones(len(gain), f32))
    low, high = extremes or (moments.low, moments.high)
    candidates = [Smoothing(factor) for factor in _factors(moments, low, high, gain)]
    best = min([plain, *candidates], key=error)
    if may_shift:
        shift = moments.mean
        shifted = [Smoothing(x, shift) for x in _factors(moments, low - shift, high - shift, gain)]
        best = min([best, *shifted], key=error)
    return None if best is plain else best


def _factors(moments: Moments, low: Array, high: Array, gain: Array) -> Iterator[Array]:
    weight = np.sqrt(gain / (gain.max() + 1e-300)).clip(1e-8)
    sizes = np.maximum(-low, high), np.sqrt(moments.variance)
    for size, strengths in zip(sizes, (_PEAK_STRENGTHS, _SPREAD_STRENGTHS)):
        # What a channel contributes does not depend on the units that the model gave it.
        effect = size * weight
        live = effect[effect > 1e-6 * effect.max()]
        effect = np.maximum(effect, _FLOOR * np.median(live) if len(live) else 1)
        for strength in strengths:
            factor = weight / effect**strength
            yield (factor / np.median(factor)).clip(1e-8, 1e8).astype(f32)
