"""Scores Relay's table of networks and quantizer configurations on ImageNet pictures.

    python benchmarks/relay_table.py --data val.rec --calibration train/
    python benchmarks/relay_table.py resnet18_v1-symbol.json --data val/ --preset gluon

Relay's figures are for Gluon's weights on all 50,000 validation pictures. With other weights or
pictures, compare each row with its own float row instead.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import networks
import typer

import quaver
from quaver.cli import run_script
from quaver.cli.console import note, print_json, print_table, progress
from quaver.cli.data_options import DataOptions, with_data
from quaver.cli.options import Json, Threads
from quaver.evaluate import evaluate
from quaver.ops import Attention

# Top-1 as published for int8 with a global scale (apache/tvm, pull request 3543).
PUBLISHED = {
    "resnet18": 69.29,
    "resnet34": 73.33,
    "resnet50": 74.78,
    "resnet101": 75.66,
    "mobilenetv2": 66.64,
}
USUAL = [*PUBLISHED, "vit-b16"]


def configurations(family, graph):
    """Relay's options for each row."""
    if any(isinstance(node.op, Attention) for node in graph.nodes):
        dense = {"weight_scale": "max", "skip_dense_layer": False}
        return {
            "percentile": {"calibrate_mode": "percentile", **dense},
            "KL": {"calibrate_mode": "kl_divergence", **dense},
        }
    scale = {"global_scale": 4.0 if family == "mobilenetv2" else 8.0}
    narrow = {"nbit_activation": 16, "dtype_activation": "int16"}
    return {
        **({"global scale, int16": scale | narrow} if family == "resnet18" else {}),
        "global scale, int32": scale,
        "KL": {"calibrate_mode": "kl_divergence", "weight_scale": "max"},
    }


def rows_of(model, data, calibration, count, batch, threads):
    path, usual_options = networks.find(model)
    family = next((name for name in PUBLISHED if Path(model).name.startswith(name)), None)
    graph = quaver.load(path)
    data = networks.with_defaults(data, usual_options)
    samples = data.open(graph)
    if calibration is None:
        samples, feeds = samples.split(min(count, len(samples) // 2))
    else:
        feeds = replace(data, path=calibration, labels=None, limit=count).open(graph)
    configs = {"float": None, "Quaver's default": quaver.Config()} | {
        f"Relay, {name}": quaver.Config.relay(**options)
        for name, options in configurations(family, graph).items()
    }
    for name, config in configs.items():
        scored, against = (
            (quaver.quantize(graph, feeds, config), graph) if config else (graph, None)
        )
        with progress("Scoring", len(samples)) as advance:
            report = evaluate(
                scored, samples, against, batch=batch, threads=threads, advance=advance
            )
        fidelity = f", {report.fidelity:.1f} dB" if against else ""
        note(f"{model}, {name}: top-1 {report.top1}{fidelity}")  # the whole table can take hours
        published = PUBLISHED.get(family) if "global" in name else None
        row = {"network": Path(model).stem, "configuration": name, "published_top1": published}
        yield row | report.to_dict()


@with_data
def table(
    data: DataOptions,
    models: Annotated[
        list[str] | None, typer.Argument(help=f"Model files. Default: {', '.join(USUAL)}.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Pictures to calibrate on. Default: some taken from --data.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="How many pictures to calibrate on.")] = 64,
    batch: Annotated[int, typer.Option(min=1, help="Pictures in one call.")] = 8,
    threads: Threads = None,
    as_json: Json = False,
):
    """Score Relay's networks and configurations on an ImageNet folder or .rec file."""
    if data.path is None:
        raise quaver.QuaverError("give the labelled pictures with --data")
    rows, skipped = [], False
    for model in models or USUAL:
        try:
            rows += rows_of(model, data, calibration, count, batch, threads)
        except quaver.QuaverError as error:
            note(f"{model} is incomplete: {error}")
            skipped = True
    if as_json:
        print_json(rows)
    else:
        figures = {
            "top-1": "top1",
            "top-5": "top5",
            "drop": "drop",
            "agreement": "agreement",
            "dB": "fidelity",
            "Relay's top-1": "published_top1",
        }
        cells = [
            [row["network"], row["configuration"], row["samples"]]
            + ["" if row.get(key) is None else f"{row[key]:.2f}" for key in figures.values()]
            for row in rows
        ]
        print_table(("network", "configuration", "pictures", *figures), cells)
    raise typer.Exit(int(skipped))


if __name__ == "__main__":
    run_script(table)
