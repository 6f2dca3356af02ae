"""Calibrates a plan. What it measures and rounds is kept, so that trying another mix is cheap."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from quaver.errors import QuaverError
from quaver.ir import Array, Feed, Graph, Node
from quaver.ir.types import f32
from quaver.ops import Clip
from quaver.quantization import feedback, simulate
from quaver.quantization.activations import Encoding, static_encoding, wide_limit
from quaver.quantization.annotate import Plan, Point, annotate
from quaver.quantization.calibrators import clip_points
from quaver.quantization.layers import Layer
from quaver.quantization.lengthen import long_samples
from quaver.quantization.observe import (
    MomentCounter,
    Moments,
    PatchCounter,
    in_batches,
)
from quaver.quantization.probe import Progress, quietly
from quaver.quantization.rounding import Rounded, input_energy, round_layer, weight_format
from quaver.quantization.smoothing import Reader, Smoothing, Tensor
from quaver.quantization.statistics import (
    QuantizationWarning,
    Range,
    Statistics,
    tensor_keys,
    tensor_name,
)
from quaver.quantization.subject import Subject
from quaver.quantization.tails import Tail
from quaver.quantization.worth import Worth

_ROUNDING = "Rounding weights"
_COVARIANCE_BYTES = 400 << 20  # held at once
_WIDE_BITS = 12  # about what is left of 16 once the sums must fit int32
_HEAVY_CLIPPING = 0.01  # of a tensor's values


class Quantizer:
    def __init__(
        self,
        subject: Subject,
        statistics: Statistics | None,
        progress: Progress = quietly,
        for_report: bool = False,
    ) -> None:
        self.subject, self.statistics, self.progress = subject, statistics, progress
        self.graph, self.config, self.layers = subject.graph, subject.config, subject.layers
        self._keys = tensor_keys(self.graph)
        self._smoothings: dict[Point, Smoothing | None] = {}
        self._extremes: dict[Node, tuple[Array, Array]] = {}
        self._rounded: dict[tuple[object, ...], Rounded] = {}
        self._tables: dict[Node, tuple[Node, ...]] = {}
        self._patches: dict[Node, PatchCounter] = {}
        judges = for_report or self.config.has_budget or self.config.safeguard is not None
        self.moments = self._observe() if judges or self.config.corrects else {}
        self._worth = Worth(self.graph, subject.plan.layers, self.moments)

    def plan(self, layers: Sequence[Layer]) -> Plan:
        return annotate(self.graph, layers, self.config)

    def simulated(self, plan: Plan) -> Graph:
        """The fake-quantized graph."""
        encodings = {point: self.encoding(point, plan) for point in plan.points}
        tables = {
            node.inputs[0]: self.table(node)
            for node, layer in plan.layers.items()
            if layer.kind == "embedding" and not layer.is_float
        }
        weights = self.weights(plan)
        return simulate.Simulation(
            self.graph, plan, self.config, encodings, weights, tables
        ).graph()

    def table(self, lookup: Node) -> tuple[Node, ...]:
        source = lookup.inputs[0]
        assert source.value is not None
        if source not in self._tables:
            self._tables[source] = simulate.table(source.value)
        return self._tables[source]

    @cached_property
    def _long_samples(self) -> list[Feed]:
        samples = self.statistics.samples if self.statistics else ()
        return long_samples(self.graph, samples, lambda feed: list(self.subject.probe(feed)))

    def _watch(self, counters: Sequence[MomentCounter | PatchCounter], doing: str) -> None:
        assert self.statistics is not None
        samples = itertools.chain(self.statistics.samples, self._long_samples)
        for sample in self.progress(samples, doing) if counters else ():
            for seen in self.subject.probe(sample):
                for counter in counters:
                    if counter.node is seen.node:
                        counter.add(seen)

    def _observe(self) -> dict[Node, Moments]:
        if self.statistics is None or self.config.needs_no_data:
            return {}
        plan, count = self.subject.plan, len(self.statistics.samples)
        counters = [MomentCounter(tensor, count) for tensor in self.subject.observed]
        # The first covariances ride along, which often saves a pass.
        for layer in next(self._feedback_batches(plan, list(plan.layers.values())), []):
            self._patches[layer.node] = PatchCounter(layer, count)
        self._watch([*counters, *self._patches.values()], "Measuring activations")
        return {counter.node: found for counter in counters if (found := counter.result())}

    # Activations

    def range_of(self, tensor: Node) -> Range | None:
        return self.statistics.ranges.get(self._keys[tensor]) if self.statistics else None

    def extremes(self, tensor: Node) -> tuple[Array, Array]:
        """Of each channel, within the calibrator's clip points."""
        config, seen = self.config, self.range_of(tensor)
        if config.needs_no_data:
            return np.array([-config.global_scale], f32), np.array([config.global_scale], f32)
        if seen is None or (config.needs_histograms and seen.histogram is None):
            raise QuaverError(
                f"the statistics have no {'histogram' if seen else 'range'} for "
                f"{tensor_name(tensor)!r}; collect them again with these options"
            )
        if tensor not in self._extremes:
            low, high = np.minimum(seen.lows[0], 0), np.maximum(seen.highs[0], 0)
            if config.needs_histograms and seen.histogram and len(seen.histogram.bins):
                least, most = clip_points(seen.histogram, config)
                low, high = np.maximum(low, least), np.minimum(high, most)
                if (share := seen.histogram.share_outside(least, most)) >= _HEAVY_CLIPPING:
                    warnings.warn(
                        f"the {config.calibrator} calibrator clips {share:.1%} of "
                        f"{tensor_name(tensor)!r}",
                        QuantizationWarning,
                        stacklevel=2,
                    )
            self._extremes[tensor] = low, high
        return self._extremes[tensor]

    def encoding(self, point: Point, plan: Plan) -> Encoding:
        smoothing, limit = self.smoothing(point), None
        if point.wide:
            readers = (plan.layers[node] for (node, _), read in plan.reads.items() if read == point)
            limit = wide_limit(max(x.filters[0, 0].size for x in readers), self.config)
        if point.per_row:
            return Encoding(smoothing, wide_limit=limit, block=point.block)
        return static_encoding(self.extremes(point.tensor), smoothing, self.config, limit)

    def smoothing(self, point: Point) -> Smoothing | None:
        if point not in self._smoothings:
            self._smoothings[point] = self._choose_smoothing(point)
        return self._smoothings[point]

    def _choose_smoothing(self, point: Point) -> Smoothing | None:
        plan, config, moments = self.subject.plan, self.config, self.moments.get(point.tensor)
        if not config.smoothing or moments is None or config.needs_no_data:
            return None
        tensors = {point.tensor} | {x for x, source in plan.stored.items() if source == point}
        users = [x for x in self.graph.nodes if tensors.intersection(x.inputs) and x not in tensors]
        layers = [plan.layers[x] for x in users if x in plan.layers and not plan.layers[x].is_float]
        # Only weights of a layer's own can undo the smoothing.
        if not all(x.has_filters and not self._shares_weights(x) for x in layers):
            return None
        if point.wide or point.block:
            precision = "int16" if point.wide else "int8-blocks"
            layers = [replace(layer, precision=precision) for layer in layers]
        readers = [self.reader(layer, moments) for layer in layers]
        is_shared = point.tensor in plan.stored and not (point.per_row or point.wide)
        skips = len(users) - len(layers) if is_shared or not layers else 0
        steps = 2 ** (_WIDE_BITS if point.wide else config.input_width) - 1
        tensor = Tensor(moments, readers, skips, steps)
        if point.per_row:
            return tensor.for_rows(point.block)
        extremes, seen = self.extremes(point.tensor), self.range_of(point.tensor)
        if config.calibrator != "auto" or point.wide or seen is None or self.statistics is None:
            return tensor.for_extremes(*extremes)
        op = point.tensor.op
        least, most = (op.low, op.high) if isinstance(op, Clip) else (None, None)
        positions = self.statistics.count * math.prod(moments.shape[:-1])
        below = Tail.fit(-seen.lows, tensor.weight, positions, least and min(least, 0))
        above = Tail.fit(seen.highs, tensor.weight, positions, most and max(most, 0))
        return tensor.for_tails((below, above), config.input_type != "uint8")

    def reader(self, layer: Layer, moments: Moments) -> Reader:
        form, energy = weight_format(layer, self.config), input_energy(moments, self.config)
        return Reader(layer.filters, form, energy, self._worth.of_outputs(layer))

    # Weights

    def _shares_weights(self, layer: Layer) -> bool:
        readers = self.graph.users[layer.node.inputs[1]]
        return sum(x.op.key == layer.node.op.key for x in readers) > 1

    def _key(self, layer: Layer, plan: Plan) -> tuple[object, ...]:
        form = weight_format(layer, self.config)
        if self._shares_weights(layer):
            return layer.node.inputs[1], layer.node.op.key, form
        point = plan.reads.get((layer.node, 0))
        return layer.node, point, form

    def _feedback_batches(self, plan: Plan, layers: Sequence[Layer]) -> Iterator[list[Layer]]:
        def suits(layer: Layer) -> bool:
            point = plan.reads.get((layer.node, 0))
            if self.config.needs_no_data or not point or not layer.has_filters:
                return False
            groups, _, taps, channels = layer.filters.shape
            fits = groups == 1 and taps * channels <= feedback.DEEPEST and not layer.is_wide
            return self.config.error_feedback and fits and not self._shares_weights(layer)

        return in_batches([layer for layer in layers if suits(layer)], _COVARIANCE_BYTES)

    def weights(self, plan: Plan) -> dict[Node, Rounded]:
        layers = [
            x for x in plan.layers.values() if x.has_filters and (x.node, 1) in plan.constants
        ]
        missing = [layer for layer in layers if self._key(layer, plan) not in self._rounded]
        for layer in self.progress([x for x in missing if x.node in self._patches], _ROUNDING):
            self._round(layer, plan, self._patches.pop(layer.node))
        self._patches.clear()
        missing = [layer for layer in layers if self._key(layer, plan) not in self._rounded]
        for batch in self._feedback_batches(plan, missing):
            count = len(self.statistics.samples) if self.statistics else 0
            counters = [PatchCounter(layer, count) for layer in batch]
            self._watch(counters, "Measuring covariances")
            for layer, counter in self.progress(list(zip(batch, counters)), _ROUNDING):
                self._round(layer, plan, counter)
        for layer in self.progress(missing, _ROUNDING):
            if self._key(layer, plan) not in self._rounded:
                self._round(layer, plan, None)
        return {layer.node: self._rounded[self._key(layer, plan)] for layer in layers}

    def _round(self, layer: Layer, plan: Plan, counter: PatchCounter | None) -> None:
        point = plan.reads.get((layer.node, 0))
        adapts = self.config.corrects and not self._shares_weights(layer)
        moments = self.moments.get(layer.node.inputs[0]) if adapts else None
        patches = counter.take(self.config.bias_correction) if counter else None
        self._rounded[self._key(layer, plan)] = round_layer(
            layer, self.config, self.smoothing(point) if point else None, moments, patches
        )
