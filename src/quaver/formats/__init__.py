"""Reading and writing models."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from quaver.data.pretrained import describe
from quaver.errors import ModelError, QuaverError
from quaver.formats import qvr
from quaver.formats.sources import Source, locate
from quaver.ir import Graph
from quaver.passes.pinning import pin_shapes

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


def load(source: str | os.PathLike[str], shapes: Shapes | None = None) -> Graph:
    """Reads a model from a file, a folder, or the hub as "hf:ORG/REPO[@REVISION][/FILE]".

    `shapes` pins inputs by name: an int fixes a size, a string names it and None leaves it be.
    """
    try:
        found = locate(os.fspath(source))
        metadata = describe(found.described_in) if found.described_in else {}
        return _converted(found, shapes).with_metadata(**metadata)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror}") from error


def _converted(source: Source, shapes: Shapes | None) -> Graph:
    # Each reader is imported when needed, as onnx and torch are slow to import.
    match source.kind:
        case "onnx":
            from quaver.formats.onnx import read_onnx

            return read_onnx(source.files[0], shapes)
        case "mxnet":
            from quaver.formats.mxnet import read_mxnet

            return read_mxnet(source.files[0], source.files[1], shapes)
        case "transformers":
            from quaver.formats.checkpoints import read_pretrained

            graph = read_pretrained(source.files[0].parent)
        case "qvr":
            graph = qvr.read(source.files[0])
    return pin_shapes(graph, shapes) if shapes else graph


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes a `.qvr` file. An existing file is replaced only once the new one is whole."""
    if Path(path).suffix != ".qvr":
        raise QuaverError(f"cannot tell which format to write to {path}; end the name in .qvr")
    qvr.write(graph, Path(path))
