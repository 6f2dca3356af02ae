"""How many of a float detector's confident boxes each int8 runtime still finds.

    python benchmarks/detector.py ultraface.onnx --data photos/ \\
        --fit stretch --range 0,255 --mean 127 --std 128

The model's outputs are scores [1, anchors, classes], of which the last class counts, and then
corners [1, anchors, 4]. A box is found if one overlaps it by half, after suppression on both sides.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rivals import Rivals

import quaver
from quaver.cli import run_script
from quaver.cli.console import print_table
from quaver.cli.data_options import DataOptions, with_data

SUPPRESSING_OVERLAP = 0.3
# The score that makes a float box confident, and the score at which an int8 box is accepted.
THRESHOLDS = [(0.9, 0.7), (0.7, 0.5), (0.7, 0.7)]


def overlaps(a, b):
    """Intersection over union, for each pair."""
    a, b = a[:, None], b[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    return shared / (sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b)) - shared)


def detections(outputs, least):
    scores, boxes = outputs[0][0, :, -1], outputs[1][0]
    boxes = boxes[np.argsort(-scores)[: (scores > least).sum()]]
    overlap, kept = overlaps(boxes, boxes), []
    for index in range(len(boxes)):
        if (overlap[index, kept] <= SUPPRESSING_OVERLAP).all():
            kept.append(index)
    return boxes[kept]


def share_found(expected, actual, confident, accepted):
    found = [
        overlaps(detections(a, confident), detections(b, accepted)).max(1, initial=0) > 0.5
        for a, b in zip(expected, actual)
    ]
    return f"{np.concatenate(found).mean():.1%} of {sum(map(len, found))}"


@with_data
def main(
    model: Path,
    data: DataOptions,
    count: Annotated[int, typer.Option(min=1, help="How many samples to calibrate on.")] = 64,
):
    """Compare the boxes of a detector in float and in int8."""
    graph = quaver.load(model)
    scored, feeds = data.open(graph).split(count)
    engine = quaver.compile(quaver.quantize(graph, feeds))
    with tempfile.TemporaryDirectory() as folder:
        rivals = Rivals(model, list(feeds), False, engine.threads, Path(folder))
        runners = {name: build() for name, build in rivals.builders().items() if "int8" in name}
        reference = rivals.ort_float()
    runners["Quaver"] = lambda feed: list(engine.run(feed).values())
    expected, rows = [reference(feed) for feed in scored], []
    for name, run in runners.items():
        actual = [run(feed) for feed in scored]
        rows.append((name, *(share_found(expected, actual, *pair) for pair in THRESHOLDS)))
    print_table(("runtime", *(f"above {a}, found at {b}" for a, b in THRESHOLDS)), rows)


if __name__ == "__main__":
    run_script(main)
