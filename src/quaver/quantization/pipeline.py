"""`quantize`: from a float graph and samples to an integer graph."""

from collections.abc import Iterable

from quaver.errors import InputError, QuaverError
from quaver.ir import Feed, Graph
from quaver.passes.integer import to_integer
from quaver.quantization.config import Config
from quaver.quantization.quantizer import Quantizer
from quaver.quantization.statistics import Statistics, collect_statistics, model_key


def quantize(
    graph: Graph, feeds: Iterable[Feed] | Statistics | None = None, config: Config | None = None
) -> Graph:
    """Calibrates on the feeds, or on statistics collected earlier, and returns the int8 graph."""
    config = config or Config()
    statistics = None
    if isinstance(feeds, Statistics):
        statistics = feeds
        if statistics.model != model_key(graph):
            raise QuaverError("the statistics were collected on another model")
    elif not config.needs_no_data:
        histograms = config.calibrator != "minmax"
        statistics = collect_statistics(graph, feeds or (), config, histograms=histograms)
    if statistics and not statistics.count:
        raise InputError("there are no samples to calibrate on")
    quantizer = Quantizer(graph, statistics, config)
    simulated = quantizer.simulated(quantizer.plan(quantizer.layers))
    return simulated if config.simulate else to_integer(simulated)
