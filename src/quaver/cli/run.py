"""`quaver run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quaver.cli import options
from quaver.cli.console import note, print_json, print_table, progress
from quaver.errors import QuaverError

if TYPE_CHECKING:
    from quaver.evaluate.heads import Classifier
    from quaver.evaluate.predicting import Predictions


@options.with_data
def command(
    model: options.Model,
    data: options.DataOptions,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npz", help="Where to write the outputs."),
    ] = None,
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many classes to print for each sample.")
    ] = 1,
    as_json: options.Json = False,
    batch: options.BatchSize = None,
    output_name: options.OutputName = None,
    shape: options.Shapes = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
) -> None:
    """Run a model on samples, and print their labels or write its outputs."""
    from quaver.data.arrays import write_arrays
    from quaver.evaluate.heads import Classifier
    from quaver.evaluate.predicting import Predictions

    if output is not None:
        _check_destination(output, data.path)
    graph = options.load_to_run(model, shape)
    samples = data.open(graph)
    predictions = Predictions(graph, samples, output_name)
    engine = options.compile_model(graph, target, threads)
    with progress("Running", len(samples)) as advance:
        predictions.gather(engine, batch, advance)
    arrays = predictions.arrays()
    if output is not None:
        write_arrays(output, arrays)
        note(f"Wrote {output}")
    if isinstance(predictions.head, Classifier) and (output is None or as_json):
        _print_labels(predictions, predictions.head, top, as_json)
        return
    described = [(name, str(array.dtype), list(array.shape)) for name, array in arrays.items()]
    if as_json:
        print_json([dict(zip(("array", "type", "shape"), row)) for row in described])
    else:
        print_table(("array", "type", "shape"), described)
    if output is None:
        note("Add -o OUT.npz to keep these arrays.")


def _check_destination(output: Path, data: Path | None) -> None:
    if output.suffix.lower() != ".npz":
        raise QuaverError(f"the outputs are written as NumPy arrays; end {output} in .npz")
    if not output.parent.is_dir():
        raise QuaverError(f"cannot write {output}: there is no folder {output.parent}")
    if data is not None and output.resolve() == data.resolve():
        raise QuaverError(f"writing {output} would replace the samples; choose another name")


def _print_labels(predictions: "Predictions", head: "Classifier", top: int, as_json: bool) -> None:
    columns = ("sample", "class", "probability", "label")
    rows = [
        (name, int(number), round(float(row[number]), 4), head.name(number))
        for name, row in zip(predictions.names, predictions.probabilities)
        for number in (-row).argsort(kind="stable")[:top]
    ]
    if as_json:
        print_json([dict(zip(columns, row)) for row in rows])
    else:
        shown = len(columns) if head.names else -1
        print_table(columns[:shown], [(a, b, f"{p:.4f}", c)[:shown] for a, b, p, c in rows])
