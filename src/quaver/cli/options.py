"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quaver.cli.console import note, one_line, progress
from quaver.errors import QuaverError

if TYPE_CHECKING:
    from quaver.data import Dataset
    from quaver.ir import Feed, Graph
    from quaver.runtime.engine import Engine


def _option(flag: str, metavar: str, description: str, **settings: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=description, show_default=False, **settings)


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model file or folder, or hf:ORG/REPO[/FILE].")
]
Shapes = Annotated[
    list[str] | None, _option("--shape", "NAME=1,3,?,?", "Pin an input's sizes. Repeatable.")
]
Target = Annotated[str, typer.Option("--target", metavar="NAME", help="What to compile for.")]
Threads = Annotated[int | None, _option("--threads", "N", "Default: every core.", min=1)]
BatchSize = Annotated[int | None, _option("--batch", "N", "Samples in one call.", min=1)]
Length = Annotated[
    int | None, _option("--length", "N", "Other free sizes: 128, or 224 for pictures.", min=1)
]
OutputName = Annotated[
    str | None, _option("--output-name", "NAME", "The output that holds scores or embeddings.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_shapes(shapes: list[str] | None) -> dict[str, list[int | str | None]]:
    parsed: dict[str, list[int | str | None]] = {}
    for text in shapes or []:
        name, _, sizes = text.rpartition("=")
        words = [word.strip() for word in sizes.strip("[]()").split(",")]
        if all(word.isdecimal() for word in sizes.split("x")):
            words = sizes.split("x")
        if not name or not all(w.isdecimal() or w.isidentifier() or w == "?" for w in words):
            raise QuaverError(f"--shape {text} is not of the form NAME=1,3,224,224")
        parsed[name] = [int(w) if w.isdecimal() else None if w == "?" else w for w in words]
    return parsed


def load_model(model: str, shapes: list[str] | None = None) -> "Graph":
    from quaver.formats import load

    with progress("Loading"):
        return load(model, parse_shapes(shapes) or None)


def load_to_run(model: str, shapes: list[str] | None = None) -> "Graph":
    """As `load_model`, but a pre-quantized file comes converted, from the cache if possible."""
    from quaver.formats import load_integer

    with progress("Loading"):
        return load_integer(model, parse_shapes(shapes) or None)


def compile_model(graph: "Graph", target: str, threads: int | None) -> "Engine":
    from quaver.runtime.engine import compile

    with progress("Compiling"):
        return compile(graph, target, threads)


def made_up_feed(graph: "Graph", batch: int | None, length: int | None) -> "Feed":
    """Inputs of the sizes that --batch and --length ask for, which the model must leave free."""
    from quaver.data.synthetic import synthetic_feed

    inputs = {name: node.type for name, node in graph.inputs.items()}
    feed = synthetic_feed(inputs, batch or 1, length)
    for flag, size, axes in (("--batch", batch, slice(1)), ("--length", length, slice(1, None))):
        if size is not None and not any(size in x.shape[axes] for x in feed.values()):
            taken = ", ".join(map(str, inputs.values()))
            raise QuaverError(f"{flag} {size} does not apply: the model takes {taken}")
    return feed


@dataclass(frozen=True)
class DataOptions:
    """`--data` and its companions. Past `path`, the fields are `open_data`'s options."""

    path: Annotated[
        Path | None,
        _option("--data", "PATH", "Samples: .npz, pictures, .rec, .txt, .csv, .tsv or .jsonl."),
    ] = None
    limit: Annotated[
        int | None, _option("--limit", "N", "Use N samples, evenly spaced.", min=1)
    ] = None
    labels: Annotated[
        Path | None, _option("--labels", "FILE", "A table of picture files and their labels.")
    ] = None
    label_column: Annotated[
        str | None, _option("--label-column", "NAME", "The column or array that holds labels.")
    ] = None
    label_names: Annotated[
        Path | None, _option("--label-names", "FILE", "The model's class names, one a line.")
    ] = None
    preset: Annotated[
        str | None,
        _option("--preset", "NAME", "Pictures: imagenet, gluon, gluon-inception, vit or clip."),
    ] = None
    size: Annotated[
        str | None, _option("--size", "N|HxW", "Pictures: the size that the model is given.")
    ] = None
    fit: Annotated[
        str | None, _option("--fit", "HOW", "Pictures: crop, stretch, letterbox or none.")
    ] = None
    resize: Annotated[
        str | None, _option("--resize", "N|HxW", "Pictures: the short side before the crop.")
    ] = None
    interpolation: Annotated[
        str | None,
        _option("--interpolation", "HOW", "Pictures: bilinear, bicubic, lanczos, nearest, opencv."),
    ] = None
    fill: Annotated[
        int | None, _option("--fill", "0..255", "Pictures: the grey of a letterbox's bars.")
    ] = None
    pixel_range: Annotated[
        str | None, _option("--range", "LOW,HIGH", "Pictures: the values of black and white.")
    ] = None
    mean: Annotated[
        str | None, _option("--mean", "A,B,C", "Pictures: subtracted from each channel.")
    ] = None
    std: Annotated[
        str | None, _option("--std", "A,B,C", "Pictures: then divides each channel.")
    ] = None
    channels: Annotated[
        str | None, _option("--channels", "ORDER", "Pictures: rgb, bgr or grey.")
    ] = None
    layout: Annotated[str | None, _option("--layout", "AXES", "Pictures: nchw or nhwc.")] = None
    tokenizer: Annotated[
        str | None, _option("--tokenizer", "SOURCE", "Text: a tokenizer.json, or hf:ORG/REPO.")
    ] = None
    text_column: Annotated[
        str | None, _option("--text-column", "NAME", "Text: the column that holds it.")
    ] = None
    pair_column: Annotated[
        str | None, _option("--pair-column", "NAME", "Text: the column of a pair's second text.")
    ] = None
    max_length: Annotated[
        int | None, _option("--max-length", "N", "Text: cut samples to N tokens.", min=1)
    ] = None
    pooling: Annotated[
        str | None, _option("--pooling", "HOW", "Embeddings: mean, cls, max or last.")
    ] = None
    normalize: Annotated[
        bool | None,
        typer.Option("--normalize/--no-normalize", help="Embeddings: scale them to length 1."),
    ] = None

    def open(self, graph: "Graph") -> "Dataset":
        """The samples as feeds for `graph`. Prints how they are prepared."""
        from quaver.data import open_data

        if self.path is None:
            raise QuaverError("this needs sample inputs; give them with --data PATH")
        options = {name: value for name, value in asdict(self).items() if name != "path"}
        samples = open_data(self.path, graph, **options)
        note(one_line(samples))
        return samples


def with_data(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `data` with one option for each field of `DataOptions`."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    signature = inspect.signature(command, eval_str=True)
    own = [p.replace(kind=keyword) for p in signature.parameters.values() if p.name != "data"]
    added = [
        inspect.Parameter(f"data_{item.name}", keyword, default=None, annotation=item.type)
        for item in fields(DataOptions)
    ]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        command(data=DataOptions(*(given.pop(p.name) for p in added)), **given)

    parameters = [added[0], *own, *added[1:]]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded
