"""How much each layer, quantized alone, disturbs the model's outputs.

One graph holds every layer in both forms, behind switches, so nothing is compiled twice.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np

from quaver.ir import Feed, Graph, Node, dims
from quaver.ir.feeds import bind_sizes
from quaver.ir.rewrite import transform
from quaver.ir.types import boolean
from quaver.ir.typical import typical_sizes
from quaver.ops import Slice, build
from quaver.ops.products import multiply_adds
from quaver.quantization.checking.comparison import Comparer, Comparison, SampleError
from quaver.quantization.measuring.probe import Runner
from quaver.quantization.parameters import simulate
from quaver.quantization.parameters.int4 import Int4Weights
from quaver.quantization.parameters.quantizer import FakeQuantizer
from quaver.quantization.planning.annotate import Plan
from quaver.quantization.planning.bodies import closed
from quaver.quantization.planning.layers import Layer

_SWITCHES = "quaver.switches"
_WORK = 1.5e12  # multiply-adds to spend in all
_FEWEST_SAMPLES = 2
_HALVINGS = 32  # enough to single out about ten layers
RUINED = 1e6  # the noise of a layer that makes an output NaN; any other has less


def work_of(quantizer: FakeQuantizer) -> dict[Node, float]:
    """Each layer's multiply-adds, on an average kept sample."""
    types = {name: node.type for name, node in quantizer.graph.inputs.items()}
    counts = {layer.node: multiply_adds(layer.node) for layer in quantizer.model.layers}
    unknown = typical_sizes([x.shape for x in types.values()], counts.values())
    sizes = [
        unknown | bind_sizes(types, [sample[name] for name in types])
        for sample in quantizer.measured.samples
    ]
    return {x: float(np.mean([dims.evaluate(n, s) for s in sizes])) for x, n in counts.items()}


def sensitivities(
    quantizer: FakeQuantizer,
    plan: Plan,
    runner: Runner,
    deadline: float = math.inf,
    feeds: Sequence[Feed] = (),
    parts: Collection[str] | None = None,
) -> dict[str, float]:
    """Noise over signal in the worst output, or the worst of `parts`, on the first few feeds or
    else kept samples. Layers that the deadline cuts off are left out."""
    layers = _quantized(plan)
    if not layers:
        return {}
    run, compare = _switched(quantizer, plan, layers, runner)
    count = int(np.clip(_affordable_runs(quantizer) / len(layers), _FEWEST_SAMPLES, 16))
    samples = list(itertools.islice(feeds or quantizer.measured.samples, count))
    expected = {}
    found: dict[str, list[SampleError]] = {}
    trials = list(itertools.product(range(len(samples)), range(len(layers))))
    for number, index in runner.progress(trials, "Measuring each layer's effect"):
        if time.monotonic() > deadline:
            break
        sample = samples[number]
        if number not in expected:
            expected = {number: run(sample, [])}
        error = compare(sample, expected[number], run(sample, [index]))
        found.setdefault(layers[index].name, []).append(error)
    return {name: _noise(Comparison(errors), parts) for name, errors in found.items()}


def largest_sensitivities(
    quantizer: FakeQuantizer,
    plan: Plan,
    runner: Runner,
    feeds: Sequence[Feed],
    parts: Collection[str],
) -> dict[str, float]:
    """As `sensitivities`, but quicker where a run for each layer would take long. The noisiest
    stretch of layers is halved again and again, and those still together share their noise."""
    layers = _quantized(plan)
    if len(layers) <= max(4 * _HALVINGS, _affordable_runs(quantizer) / _FEWEST_SAMPLES):
        return sensitivities(quantizer, plan, runner, feeds=feeds, parts=parts)
    run, compare = _switched(quantizer, plan, layers, runner)
    samples = [(feed, run(feed, [])) for feed in feeds[:_FEWEST_SAMPLES]]
    noises = {range(len(layers)): math.inf}
    for _ in runner.progress(range(_HALVINGS), "Finding the noisiest layers"):
        worst = max((stretch for stretch in noises if len(stretch) > 1), key=lambda x: noises[x])
        del noises[worst]
        for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :]):
            errors = [compare(feed, expected, run(feed, half)) for feed, expected in samples]
            noises[half] = _noise(Comparison(errors), parts)
    return {layers[i].name: noises[stretch] / len(stretch) for stretch in noises for i in stretch}


def _quantized(plan: Plan) -> list[Layer]:
    return [layer for layer in plan.layers.values() if not layer.is_float]


def _affordable_runs(quantizer: FakeQuantizer) -> float:
    return _WORK / (sum(work_of(quantizer).values()) + 1)


def _switched(
    quantizer: FakeQuantizer, plan: Plan, layers: list[Layer], runner: Runner
) -> tuple[Callable[[Feed, Sequence[int]], Feed], Comparer]:
    """A function that runs a sample with only the numbered layers quantized, and its judge."""
    compiled = runner.compile(_with_switches(quantizer, plan, layers))

    def run(sample: Feed, numbers: Sequence[int]) -> Feed:
        return compiled({**sample, _SWITCHES: np.isin(np.arange(len(layers)), numbers)})

    return run, Comparer(quantizer.model.runnable, quantizer.model.compared)


def _noise(comparison: Comparison, parts: Collection[str] | None) -> float:
    if comparison.not_finite:
        return RUINED
    figures = [x for part, x in comparison.parts.items() if parts is None or part in parts]
    return float(min(np.power(10.0, -min(figures, default=math.inf) / 10), RUINED / 10))


def _with_switches(quantizer: FakeQuantizer, plan: Plan, layers: list[Layer]) -> Graph:
    switches = build.placeholder(_SWITCHES, [len(layers)], boolean)
    position = {layer.node: index for index, layer in enumerate(layers)}
    weights = quantizer.weights(plan)

    def operand(original: Node, index: int, x: Node) -> Node:
        if point := plan.reads.get((original, index)):
            return quantizer.encoding(point, plan).round_trip(x)
        if (original, index) in plan.constants and x.value is not None:
            return simulate.plain_constant(x.value, quantizer.config, index == 1)
        return x

    def either(original: Node, node: Node) -> Node | None:
        if original not in position:
            return None
        if plan.layers[original].kind == "embedding":
            rounded = simulate.lookup(node, node.inputs[1], quantizer.table(original))
        elif plan.layers[original].kind == "attention":
            rounded = simulate.integer_attention(node)
        elif isinstance(own := weights.get(original), Int4Weights):
            rounded = own.product(node, node.inputs[0])
        elif own:
            rounded = simulate.product(node, operand(original, 0, node.inputs[0]), own)
        else:
            rounded = node.with_inputs(*(operand(original, *x) for x in enumerate(node.inputs)))
        return build.where(Slice(0, position[original], 1)(switches), rounded, node)

    graph = closed(transform(quantizer.model.checked, either))
    return Graph({**graph.inputs, _SWITCHES: switches}, graph.outputs)
