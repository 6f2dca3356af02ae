"""Scores against labels, and fidelity against the float model."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from quaver.data import DataError, Dataset, open_data
from quaver.evaluate.metrics import Estimate
from quaver.evaluate.predicting import Predictions
from quaver.evaluate.report import Report, summarize
from quaver.evaluate.scoring import Scorer
from quaver.formats import load
from quaver.ir import Array, Graph
from quaver.runtime.engine import compile

__all__ = ["Estimate", "Report", "evaluate", "predict"]

Model: TypeAlias = Graph | str | os.PathLike[str]
Data: TypeAlias = Dataset | str | os.PathLike[str]


def evaluate(
    model: Model,
    data: Data,
    against: Model | None = None,
    *,
    batch: int | None = None,
    output: str | None = None,
    target: str = "cpu",
    threads: int | None = None,
    advance: Callable[[int], None] = lambda steps: None,
    **options: Any,
) -> Report:
    """Scores `model` on the labels of `data`, and compares it with the float model `against`.

    `output` names the scores or embeddings among several outputs, `advance` is told how many
    samples each batch had, and `options` are those of `quaver.data.open_data`.
    """
    graph, reference = _loaded(model), None if against is None else _loaded(against)
    graph = with_metadata_of(graph, reference)
    samples = _opened(data, graph, options)
    scorer = Scorer(graph, samples, reference, output=output, target=target, threads=threads)
    return summarize(scorer.tally(samples.batches(batch), advance))


def predict(
    model: Model,
    data: Data,
    *,
    batch: int | None = None,
    output: str | None = None,
    target: str = "cpu",
    threads: int | None = None,
    advance: Callable[[int], None] = lambda steps: None,
    **options: Any,
) -> dict[str, Array]:
    """The arrays that `quaver run` writes: each output, and "label" or "embedding" if known."""
    graph = _loaded(model)
    predictions = Predictions(graph, _opened(data, graph, options), output)
    predictions.gather(compile(graph, target, threads), batch, advance)
    return predictions.arrays()


def with_metadata_of(graph: Graph, against: Graph | None) -> Graph:
    """Either of two versions of a model may be the one that knows its preprocessing."""
    return graph.with_metadata(**{**against.metadata, **graph.metadata}) if against else graph


def _loaded(model: Model) -> Graph:
    return model if isinstance(model, Graph) else load(model)


def _opened(data: Data, graph: Graph, options: dict[str, Any]) -> Dataset:
    if isinstance(data, str | os.PathLike):
        return open_data(data, graph, **options)
    if not isinstance(data, Dataset):
        raise DataError(f"data is a path or a Dataset, not {type(data).__name__}")
    if options:
        raise DataError(f"{min(options)!r} cannot change a Dataset; give it to open_data")
    if not len(data):
        raise DataError("the dataset has no samples")
    return data
