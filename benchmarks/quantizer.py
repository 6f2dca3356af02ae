"""Measures the quantizer: its time and memory beside NNCF's, its calibrators, and its budgets.

    python benchmarks/quantizer.py cost resnet50 --data pictures/ --limit 64
    python benchmarks/quantizer.py calibrators vit-b16 --data pictures/
    python benchmarks/quantizer.py budget minilm --data sentences.txt

`budget` gives Quaver the fidelity of ONNX Runtime's blocked int8 as its budget, and races the two.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import networks
import typer

import quaver
from quaver.cli import run_script
from quaver.cli.console import print_table
from quaver.cli.data_options import DataOptions, with_data
from quaver.evaluate import evaluate
from quaver.evaluate.fidelity import fidelity
from quaver.ops import Attention
from quaver.quantization import collect_statistics


class Study(StrEnum):
    cost = "cost"
    calibrators = "calibrators"
    budget = "budget"


def _quantize_once(tool, path, feeds, transformer):
    """Seconds from the file to the int8 model, and the process's peak memory in MB."""
    if tool == "NNCF":
        import rivals  # noqa: F401, I001 - turns usage reporting off before NNCF loads
        import nncf
        import openvino

        started = time.perf_counter()
        kind = nncf.ModelType.TRANSFORMER if transformer else None
        model = openvino.Core().read_model(path)
        nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds))
    else:
        started = time.perf_counter()
        quaver.quantize(quaver.load(path), feeds, quaver.Config(error_feedback=tool == "Quaver"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, peak / (1e6 if sys.platform == "darwin" else 1e3)


def cost(path, graph, samples, count):
    transformer = any(isinstance(node.op, Attention) for node in graph.nodes)
    feeds, rows = list(samples.split(count)[1]), []
    for tool in ("Quaver", "Quaver without error feedback", "NNCF"):
        # A child of the fork server does not inherit this process's peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            seconds, peak = pool.submit(_quantize_once, tool, path, feeds, transformer).result()
        rows.append((tool, len(feeds), f"{seconds:.1f}", f"{peak:.0f}"))
    print_table(("quantizer", "samples", "seconds", "peak MB"), rows)
    print(f"The float file has {path.stat().st_size / 1e6:.0f} MB.")


def calibrators(path, graph, samples, count):
    """Static per-tensor scales and int8 attention, as Relay quantized a vision transformer."""
    scored, feeds = samples.split(min(count, len(samples) // 2))
    static = {"activations": "static", "attention": True}
    found, rows = collect_statistics(graph, feeds, quaver.Config(**static)), []
    plain = dict.fromkeys(("smoothing", "error_feedback", "bias_correction"), False)
    plain |= {"safeguard": None, "accumulator": "int32"}
    configs = {
        name: {"calibrator": name, **plain} for name in ("percentile", "kl", "minmax", "mse")
    }
    for name, options in (configs | {"auto, corrected, g = 8": {}}).items():
        result = quaver.quantize(graph, found, quaver.Config(**static, **options))
        report = evaluate(result, scored, graph)
        rows.append((name, f"{report.fidelity:.1f}", report.top1 or "", report.drop or ""))
    print_table(("calibrator", "dB", "top-1", "drop"), rows)


def budget(path, graph, samples, count):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from rivals import Rivals

    scored, feeds = samples.split(min(2 * count, len(samples) // 2))
    blocked = MatMulNBitsQuantizer(
        onnx.load(path), bits=8, block_size=32, is_symmetric=True, accuracy_level=4
    )
    blocked.process()
    floats = quaver.compile(graph)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "blocked.onnx")
        blocked.model.save_model_to_file(str(file))
        session = Rivals(file, [], True, floats.threads, Path(folder)).ort_float()
    runners = {"ONNX Runtime, blocked": lambda feed: dict(zip(graph.outputs, session(feed)))}
    least = fidelity(graph, scored, floats.run, *runners.values()).decibels
    result = quaver.quantize(graph, feeds, quaver.Config(min_fidelity=least))
    runners["Quaver"] = quaver.compile(result).run
    longest = max(scored, key=lambda feed: sum(array.size for array in feed.values()))
    times = {name: [] for name in runners}
    for _ in range(7):
        for name, run in runners.items():
            time.sleep(0.1)  # for the other's spinning threads to sleep
            run(longest)
            started = time.perf_counter()
            run(longest)
            times[name].append(1e3 * (time.perf_counter() - started))
    figures = {name: fidelity(graph, scored, floats.run, x).decibels for name, x in runners.items()}
    rows = [(x, f"{figures[x]:.1f}", f"{statistics.median(times[x]):.2f}") for x in runners]
    print_table(("engine", "dB", "ms on the longest sample"), rows)
    mix = list(result.metadata["mix"].values())
    print(", ".join(f"{mix.count(name)} {name}" for name in dict.fromkeys(mix)))


@with_data
def main(
    study: Study,
    model: Annotated[str, typer.Argument(help="A network's name, or an ONNX file.")],
    data: DataOptions,
    count: Annotated[int, typer.Option(min=1, help="How many samples to calibrate on.")] = 64,
):
    """Measure the quantizer on one network."""
    path, usual_options = networks.find(model)
    graph = quaver.load(path)
    samples = networks.with_defaults(data, usual_options).open(graph)
    {"cost": cost, "calibrators": calibrators, "budget": budget}[study](path, graph, samples, count)


if __name__ == "__main__":
    run_script(main)
