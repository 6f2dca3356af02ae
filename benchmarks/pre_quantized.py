"""Races on quantized ONNX files: other tools' on Quaver, and Quaver's on other runtimes.

    python benchmarks/pre_quantized.py --data photos/
    python benchmarks/pre_quantized.py qat:bert-base --length 128 --length 384
    python benchmarks/pre_quantized.py file:model-int8.onnx --steps

A case is STYLE:MODEL. The styles "qat", "qdq", "qoperator" and "dynamic" quantize a float model
with ONNX Runtime, "file" takes a model that is quantized already, and "export" quantizes with
Quaver and writes ONNX. Every runtime then runs that one file.
"""

import statistics
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr
from typing import Annotated

import networks
import onnx
import typer
from literal import step_errors
from onnxruntime import quantization
from race import REFERENCE, fidelities, latencies, machine, samples_for, timing_feed
from rivals import Rivals, _Reader

import quaver
from quaver.cli import run_script
from quaver.cli.console import note, one_line, print_table
from quaver.cli.data_options import DataOptions, with_data
from quaver.cli.options import Threads
from quaver.ops import Conv, MatMul

USUAL = "qat:bert-base qdq:resnet50 qoperator:resnet50 dynamic:minilm export:resnet50 export:minilm"
UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
STATIC = {
    # What quantization-aware training exports: symmetric pairs on both operands of each matmul,
    # float weights, and no quantize after the product.
    "qat": {
        "op_types_to_quantize": ["MatMul"],
        "extra_options": {
            "ActivationSymmetric": True,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": ["MatMul"],
        },
    },
    "qdq": UNSIGNED,
    "qoperator": UNSIGNED | {"quant_format": quantization.QuantFormat.QOperator},
}
STYLES = [*STATIC, "dynamic", "file", "export"]


def quantized_file(style, source, graph, feeds, folder):
    if style == "file":
        return source
    path = folder / f"{style}.onnx"
    if style == "export":
        quaver.save(quaver.quantize(graph, feeds), path)
        return path
    model = onnx.load(source)
    if max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx")) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # for per-channel scales
    if style == "dynamic":
        quantization.quantize_dynamic(model, path, per_channel=True, reduce_range=True)
    else:
        quantization.quantize_static(model, path, _Reader(feeds), per_channel=True, **STATIC[style])
    return path


def runners_of(path, integer, threads, feed):
    engine, rivals = (
        quaver.compile(integer, threads=threads),
        Rivals(path, [], False, threads, None),
    )
    runners = {"quaver": lambda feed: list(engine.run(feed).values()), "ort": rivals.ort_float()}
    try:
        runners["openvino"] = rivals.openvino_float()
        runners["openvino"](feed)
    except Exception as error:
        runners.pop("openvino", None)
        note(f"OpenVINO is left out, as it failed: {one_line(error)[:300]}")
    return runners


def run_case(case, data, lengths, calibration, checked, rounds, threads, steps):
    style, _, model = case.partition(":")
    if style not in STYLES:
        raise quaver.QuaverError(f"{case} does not start with one of {':, '.join(STYLES)}:")
    source, usual_options = networks.find(model)
    graph = quaver.load(source)
    feeds, held_out, origin = samples_for(graph, data, usual_options, calibration, checked)
    target, threads = machine(threads)
    with tempfile.TemporaryDirectory() as folder:
        with redirect_stdout(stderr):
            path = quantized_file(style, source, graph, feeds, Path(folder))
        integer = quaver.to_integer(quaver.load(path))
        kinds = [node.dtype.kind for node in integer.nodes if isinstance(node.op, MatMul | Conv)]
        print(f"\n{case}: {kinds.count('i')} integer products; {target}, threads: {threads}")
        if steps:
            count, worst, share = step_errors(path, held_out[0])
            print(f"{count} tensors: at most {worst} steps off, in {share:.4%} of values")
        runners = runners_of(path, integer, threads, feeds[0])
    decibels = {}
    if style != "file":
        runners[REFERENCE] = Rivals(source, [], False, threads, None).ort_float()
        decibels = fidelities(graph, runners, held_out)
        print(f"Fidelity against float on {len(held_out)} samples of {origin}")
    timed = [timing_feed(graph, held_out, 1, length) for length in lengths]
    for shapes, feed in {str([x.shape for x in f.values()]): f for f in timed}.items():
        times = latencies(runners, [feed], rounds, calls=5)
        medians = {name: statistics.median(each) for name, each in times.items()}
        rows = [
            (
                name,
                f"{ms:.2f}",
                f"{ms / medians['quaver']:.2f}",
                f"{decibels[name]:.1f}" if name in decibels else "",
            )
            for name, ms in medians.items()
        ]
        print(shapes)
        print_table(("runtime", "median ms", "relative", "dB"), rows)


@with_data
def main(
    data: DataOptions,
    cases: Annotated[list[str] | None, typer.Argument(help=f"Default: {USUAL}.")] = None,
    length: Annotated[
        list[int] | None, typer.Option(min=1, help="Tokens. Repeatable. Default: 128 and 384.")
    ] = None,
    calibration: Annotated[int, typer.Option(min=1, help="Samples to calibrate on.")] = 32,
    checked: Annotated[int, typer.Option(min=1, help="Samples to measure fidelity on.")] = 32,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of five calls each.")] = 5,
    steps: Annotated[
        bool, typer.Option("--steps", help="Compare each operator with the literal evaluation.")
    ] = False,
    threads: Threads = None,
):
    """Race Quaver, ONNX Runtime and OpenVINO on the same quantized file."""
    for case in cases or USUAL.split():
        run_case(case, data, length or [128, 384], calibration, checked, rounds, threads, steps)


if __name__ == "__main__":
    run_script(main)
