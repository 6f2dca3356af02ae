"""TFLite files on Quaver and on LiteRT: the error of each operator, and the time of a call.

    python benchmarks/litert.py MODEL.tflite... [--threads N]

Needs ai-edge-litert. Each operator is compiled alone and fed what LiteRT's reference kernels gave
it. Times are medians over rounds in which the two take turns, against LiteRT's default interpreter.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import quaver
from quaver.passes.integer import integer_mac_share

ROUNDS, CALLS = 25, 500  # a core takes milliseconds to reach its speed after a pause


def random_feed(runner):
    random = np.random.default_rng(0)

    def values(shape, dtype):
        if np.dtype(dtype).kind == "f":
            return random.random(shape, dtype)
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    return {x["name"]: values(x["shape"], x["dtype"]) for x in runner.get_input_details()}


def call(runner, inputs, outputs):
    for index, array in inputs:
        runner.set_tensor(index, array)
    runner.invoke()
    return [runner.get_tensor(index) for index in outputs]


def prepared(path, **options):
    """An interpreter, a feed, and a function that runs the one on the other."""
    runner = Interpreter(str(path), **options)
    runner.allocate_tensors()
    feed = random_feed(runner)
    inputs = [(x["index"], feed[x["name"]]) for x in runner.get_input_details()]
    outputs = [x["index"] for x in runner.get_output_details()]
    return runner, feed, lambda: call(runner, inputs, outputs)


def worst_operator(path):
    """The largest difference from the reference: in steps, or for floats relative to the range."""
    runner, _, run = prepared(
        path,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    run()
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    whole, worst = model.subgraphs[0], 0.0
    for operator in whole.operators:
        alone = model.subgraphs[0] = copy.copy(whole)
        given = (index for index in dict.fromkeys(operator.inputs) if index >= 0)
        alone.inputs = [x for x in given if model.buffers[whole.tensors[x].buffer].data is None]
        alone.operators, alone.outputs = [operator], operator.outputs
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "alone.tflite").write_bytes(builder.Output())
            engine = quaver.compile(quaver.load(folder), threads=1)
        results = engine.run(dict(zip(engine.inputs, map(runner.get_tensor, alone.inputs))))
        for got, wanted in zip(results.values(), map(runner.get_tensor, alone.outputs)):
            unit = np.abs(wanted).max() or 1 if wanted.dtype.kind == "f" else 1
            worst = max(worst, np.abs(got.astype(float) - wanted).max() / unit)
    return worst


def race(*runs):
    """Milliseconds for each."""
    times = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, own in zip(runs, times):
            started = time.perf_counter()
            for _ in range(CALLS):
                run()
            own.append((time.perf_counter() - started) / CALLS * 1e3)
            time.sleep(0.005)  # lets its threads stop spinning
    return [statistics.median(own) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--times-only", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.models:
        graph = quaver.to_integer(quaver.load(path))
        engine = quaver.compile(graph, threads=arguments.threads)
        _, feed, run = prepared(path, num_threads=arguments.threads)
        theirs, ours = race(run, lambda engine=engine, feed=feed: engine.run(feed))
        error = "" if arguments.times_only else f", worst operator {worst_operator(path):.2g}"
        print(
            f"{path.name}: LiteRT {theirs:.3f} ms, Quaver {ours:.3f} ms ({theirs / ours:.2f}x), "
            f"{integer_mac_share(graph):.0%} integer{error}"
        )


if __name__ == "__main__":
    main()
