"""The `.qvr` file: safetensors, with the graph and a format version in its metadata."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from quaver.errors import ModelError, QuaverError
from quaver.files import replacing
from quaver.ir import Array, Graph, serial, verify

FORMAT_VERSION = 1
_KEY = "quaver"  # the only metadata entry: safetensors writes several in no fixed order


def is_qvr(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(24)
    return path.suffix == ".qvr" or start[8:].startswith(b'{"__metadata__"')


def write(graph: Graph, path: Path) -> None:
    arrays: list[Array] = []
    document = {"version": FORMAT_VERSION, "model": serial.encode(graph, arrays)}
    tensors = {str(index): np.require(x, requirements="C") for index, x in enumerate(arrays)}
    metadata = {_KEY: json.dumps(document, separators=(",", ":"))}
    with replacing(path) as scratch:
        try:
            safetensors.numpy.save_file(tensors, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise QuaverError(f"cannot write {path}: {error}") from error


def read(path: Path) -> Graph:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            document = json.loads(file.metadata()[_KEY])
        if document["version"] != FORMAT_VERSION:
            raise ModelError(
                f"it has format version {document['version']} and this Quaver reads "
                f"{FORMAT_VERSION}; upgrade Quaver"
            )
        graph = serial.decode(document["model"], _mapped_arrays(path))
        if not isinstance(graph, Graph):
            raise ValueError("it holds no graph")
        verify(graph)
    except ModelError as error:
        raise ModelError(f"cannot load {path}: {error}") from None
    except (
        safetensors.SafetensorError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
    ) as error:
        raise ModelError(f"{path} is damaged or is not a Quaver model: {error}") from error
    return graph


def _mapped_arrays(path: Path) -> list[Array]:
    """Views of the file. The safetensors reader would copy every weight into memory."""
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    arrays = []
    for index in range(len(header) - 1):
        entry = header[str(index)]
        name, (first, last) = entry["dtype"], entry["data_offsets"]
        dtype = np.dtype("?" if name == "BOOL" else f"<{name[0].lower()}{int(name[1:]) // 8}")
        arrays.append(data[start + first : start + last].view(dtype).reshape(entry["shape"]))
    return arrays
