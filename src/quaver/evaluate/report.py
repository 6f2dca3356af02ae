"""The result of an evaluation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quaver.evaluate import metrics
from quaver.evaluate.metrics import Estimate
from quaver.evaluate.tally import Hits, Tally


@dataclass(frozen=True)
class Report:
    """Scores are percentages. What could not be measured is None."""

    samples: int
    top1: Estimate | None = None
    top5: Estimate | None = None  # only with more than five classes
    macro_f1: Estimate | None = None
    # The rest needs a float model.
    against: "Report | None" = None  # its own scores
    drop: Estimate | None = None  # its top-1 less this one's, in points
    agreement: Estimate | None = None  # of the predicted classes
    fidelity: float | None = None  # dB, of the worst output or part
    fidelity_parts: dict[str, float] | None = None
    cosine: float | None = None  # the mean, between the two embeddings of a sample
    worst_cosine: float | None = None
    neighbour_overlap: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, without those not measured. "top1" has "top1_interval" beside it."""
        document: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Estimate):
                document |= {name: value.value, f"{name}_interval": [value.low, value.high]}
            elif value is not None:
                document[name] = value.to_dict() if isinstance(value, Report) else value
        return document


def summarize(tally: Tally) -> Report:
    report = _scores(tally.hits, tally)
    if not tally.energies.by_name:
        return report
    report = replace(report, fidelity=tally.energies.decibels, fidelity_parts=tally.energies.parts)
    if tally.classes:
        report = replace(report, agreement=metrics.proportion(tally.agreed, tally.samples))
    if tally.hits.confusion:
        lead = tally.float_hits.top1 - tally.hits.top1
        drop = metrics.paired_difference(lead, tally.disputed, tally.samples)
        report = replace(report, against=_scores(tally.float_hits, tally), drop=drop)
    if tally.embeddings:
        pairs = [tally.embeddings[sample] for sample in sorted(tally.embeddings)]
        own, floats = (np.stack(vectors) for vectors in zip(*pairs))
        cosines = metrics.cosines(own, floats)
        report = replace(
            report,
            cosine=float(cosines.mean()),
            worst_cosine=float(cosines.min()),
            neighbour_overlap=metrics.neighbour_overlap(own, floats),
        )
    return report


def _scores(hits: Hits, tally: Tally) -> Report:
    if not hits.confusion:
        return Report(tally.samples)
    return Report(
        tally.samples,
        top1=metrics.proportion(hits.top1, tally.samples),
        top5=metrics.proportion(hits.top5, tally.samples) if tally.classes > 5 else None,
        macro_f1=metrics.macro_f1(hits.confusion),
    )
