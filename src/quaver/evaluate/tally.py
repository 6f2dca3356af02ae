"""Counts over a share of the samples. Merged in any order, shares give the whole exactly."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from quaver.evaluate.fidelity import Energies
from quaver.ir import Array

NO_ANSWER = -1  # the prediction of scores that hold NaN


def predictions(scores: Array) -> Array:
    return np.where(np.isnan(scores).any(1), NO_ANSWER, scores.argmax(1))


@dataclass
class Hits:
    """One model's answers against the labels."""

    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # (label, prediction)
    top5: int = 0

    def add(self, scores: Array, labels: Array) -> None:
        predicted = predictions(scores)
        self.confusion.update(zip(labels.tolist(), predicted.tolist()))
        # Int8 scores often tie. As with argmax, the lower class goes first.
        own = np.take_along_axis(scores, labels[:, None], 1)
        lower = np.arange(scores.shape[1]) < labels[:, None]
        ahead = ((scores > own) | ((scores == own) & lower)).sum(1)
        self.top5 += int(((ahead < 5) & (predicted != NO_ANSWER)).sum())

    def merge(self, other: "Hits") -> None:
        self.confusion += other.confusion
        self.top5 += other.top5

    @property
    def top1(self) -> int:
        return sum(n for (label, predicted), n in self.confusion.items() if label == predicted)


@dataclass
class Tally:
    samples: int = 0
    classes: int = 0  # 0 unless the model is a classifier
    hits: Hits = field(default_factory=Hits)
    # The rest compares with the float model.
    float_hits: Hits = field(default_factory=Hits)
    agreed: int = 0
    disputed: int = 0  # samples that just one of the two models has right
    energies: Energies = field(default_factory=Energies)
    embeddings: dict[tuple[int, int], tuple[Array, Array]] = field(default_factory=dict)

    def merge(self, other: "Tally") -> None:
        self.samples += other.samples
        self.classes = max(self.classes, other.classes)
        self.hits.merge(other.hits)
        self.float_hits.merge(other.float_hits)
        self.agreed += other.agreed
        self.disputed += other.disputed
        self.energies.merge(other.energies)
        self.embeddings |= other.embeddings
