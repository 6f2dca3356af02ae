"""`quaver quantize`."""

import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quaver.cli import options
from quaver.cli.console import GATE_FAILED, note, one_line, progress, track
from quaver.cli.quantize_options import config_of, with_settings
from quaver.errors import QuaverError

if TYPE_CHECKING:
    from quaver.data import Dataset
    from quaver.ir import Graph
    from quaver.quantization import Config, Statistics
    from quaver.quantization.pipeline import Outcome


def _file(flag: str, description: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=description, show_default=False)


@options.with_data
@with_settings
def command(
    model: options.Model,
    data: options.DataOptions,
    settings: dict[str, Any],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The .qvr or .onnx to write.")
    ],
    report: Annotated[
        list[Path] | None, _file("--report", "Describe each layer: .html or .json. Repeatable.")
    ] = None,
    save_mix: Annotated[Path | None, _file("--save-mix", "Write each layer's precision.")] = None,
    statistics: Annotated[
        list[Path] | None, _file("--statistics", "Calibrate on saved ones too. Repeatable.")
    ] = None,
    save_statistics: Annotated[
        Path | None, _file("--save-statistics", "Write what calibration learnt.")
    ] = None,
    hold_out: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Samples that only check. Default: a fifth, to 64."),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Calibrate on this Ray cluster.")
    ] = None,
    shape: options.Shapes = None,
) -> None:
    """Turn a float model and some sample inputs into an int8 model."""
    from quaver.formats import save
    from quaver.quantization import BudgetError, pipeline
    from quaver.quantization.mix import write_mix
    from quaver.quantization.partition import Partitioned
    from quaver.quantization.samples import held_out

    config, reports = config_of(settings), report or []
    _check_targets(output, [*reports, save_mix, save_statistics], [Path(model), data.path])
    graph = options.load_model(model, shape)
    calibration = checks = None
    if data.path is not None or not (statistics or config.needs_no_data):
        samples = data.open(graph)
        graph = graph.with_metadata(**samples.metadata)
        kept = held_out(track(samples, "Reading samples"), hold_out)
        checks = samples.select(sorted(kept)) if kept else None
        calibration = samples.select(i for i in range(len(samples)) if i not in kept)
    if config.max_drop is not None:
        config = _with_top1_metric(config, graph, checks)
    pipeline.check_request(graph, config, reports)
    feeds: Dataset | Statistics | None = calibration
    if statistics or save_statistics or ray:
        feeds = _statistics(graph, calibration, config, statistics or [], ray)
        if save_statistics:
            feeds.save(save_statistics)
    try:
        outcome = pipeline.run(graph, feeds, config, checks, reports, track)
    except BudgetError as error:
        note(f"error: {one_line(error)}")
        raise typer.Exit(GATE_FAILED) from None
    save(outcome.graph, output)
    if isinstance(outcome.graph, Partitioned):
        for name, part in outcome.graph.parts.items():
            save(part, output.with_suffix(f".{name}{output.suffix}"))
    if save_mix:
        write_mix(outcome.graph.metadata["mix"], save_mix)
    _summarize(graph, outcome, output, checks)
    if outcome.trial and not outcome.trial.met:
        note(f"error: the time ran out before the budget was met; {output} has the best mix so far")
        raise typer.Exit(GATE_FAILED)


def _check_targets(output: Path, others: list[Path | None], inputs: list[Path | None]) -> None:
    """A mistake in a file name should not cost a whole run, nor the user's own files."""
    if output.suffix.lower() not in (".qvr", ".onnx"):
        raise QuaverError(f"cannot tell which format to write to {output}; end it in .qvr or .onnx")
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, [output, *others]):
        if not path.parent.is_dir() or path.is_dir():
            fault = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise QuaverError(f"cannot write {path}: {fault}")
        if path.resolve() in taken:
            raise QuaverError(f"{path} is already an input or another output; choose another name")
        taken.add(path.resolve())


def _with_top1_metric(config: "Config", graph: "Graph", checks: "Dataset | None") -> "Config":
    from quaver.quantization.metric import top1

    if checks is None:
        raise QuaverError("--max-drop needs labelled samples to check on; give --data")
    if config.max_drop is not None and 0 < config.max_drop < 100 / len(checks):
        warnings.warn(
            f"one of the {len(checks)} held-out samples is {100 / len(checks):.1f} points, more "
            "than --max-drop; raise --hold-out, or use --min-fidelity",
            stacklevel=1,
        )
    return replace(config, metric=top1(graph, checks))


def _statistics(
    graph: "Graph", samples: "Dataset | None", config: "Config", saved: list[Path], ray: str | None
) -> "Statistics":
    from quaver.quantization import Statistics, collect_statistics

    parts = [Statistics.load(path) for path in saved]
    if samples is not None and ray is not None:
        from quaver import cluster

        with progress("Calibrating", len(samples)) as advance:
            plain = replace(config, metric=None)
            parts += [
                cluster.collect_statistics(graph, samples, plain, address=ray, advance=advance)
            ]
    elif samples is not None:
        parts.append(collect_statistics(graph, track(samples, "Calibrating"), config))
    if not parts:
        raise QuaverError("statistics need sample inputs; give them with --data PATH")
    return parts[0].merge(*parts[1:])


def _summarize(graph: "Graph", outcome: "Outcome", output: Path, checks: "Dataset | None") -> None:
    from quaver.data.synthetic import synthetic_feed
    from quaver.evaluate.fidelity import fidelity
    from quaver.runtime.engine import compile

    floats = sum(node.value.nbytes for node in graph.nodes if node.value is not None)
    lines = {"size": f"{output.stat().st_size / 1e6:.2f} MB; float weights {floats / 1e6:.2f} MB"}
    with progress("Compiling"):
        before, after = compile(graph), compile(outcome.graph)
    feed = next(iter(checks)) if checks else synthetic_feed(before.inputs, 1, None)
    with progress("Timing"):
        slow, fast = (1e3 * x.benchmark(feed, repeat=7, warmup=2).median for x in (before, after))
    sizes = ", ".join(str(list(array.shape)) for array in list(feed.values())[:1])
    lines["latency"] = f"{fast:.2f} ms; float {slow:.2f} ms ({slow / fast:.1f}x) at {sizes}"
    lines["fidelity"] = "not measured: no samples were held out"
    if checks:
        parts = fidelity(graph, track(checks, "Checking"), before.run, after.run).parts
        worst = min(parts, key=parts.__getitem__)
        lines["fidelity"] = f"{parts[worst]:.1f} dB on {len(checks)} held-out samples"
        lines["fidelity"] += f" (worst: {worst})" * (len(parts) > 1)
    if trial := outcome.trial:
        lines["budget"] = f"{'met' if trial.met else 'missed'} with {trial}"
        lines["budget"] += "; the time limit ended the search" * trial.timed_out
    counts: dict[str, int] = defaultdict(int)
    reasons = defaultdict(list)
    for layer in outcome.layers:
        counts[layer.precision] += 1
        if layer.is_float:
            reasons[layer.reason].append(layer.name)
    lines["layers"] = ", ".join(f"{n} {precision}" for precision, n in counts.items()) or "none"
    print(one_line(f"wrote {output}"))
    for topic, text in lines.items():
        print(f"  {topic:<9}{one_line(text)}")
    for reason, names in reasons.items():
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        print(f"  {'float':<9}{one_line(f'{names[0]}{more}: {reason}')}")
