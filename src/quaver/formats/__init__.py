"""Reading and writing models."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from quaver.errors import ModelError, QuaverError
from quaver.formats import hub, qvr
from quaver.ir import Graph
from quaver.passes.pinning import pin_shapes

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


def load(source: str | os.PathLike[str], shapes: Shapes | None = None) -> Graph:
    """Reads a model from a path, or from the Hugging Face hub as "hf:ORG/REPO/FILE".

    `shapes` pins inputs by name: an int fixes a size, a string names it and None leaves it be.
    """
    path = hub.download(str(source)) if str(source).startswith("hf:") else Path(source)
    if not path.is_file():
        raise ModelError(f"there is no model file at {path}")
    if qvr.is_qvr(path):
        graph = qvr.read(path)
        return pin_shapes(graph, shapes) if shapes else graph
    from quaver.formats.onnx import read_onnx  # importing onnx is slow

    return read_onnx(path, shapes)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes a `.qvr` file. An existing file is replaced only once the new one is whole."""
    if Path(path).suffix != ".qvr":
        raise QuaverError(f"cannot tell which format to write to {path}; end the name in .qvr")
    qvr.write(graph, Path(path))
