"""Loads a model as it will run, and keeps slow conversions in the cache.

An entry is a `.qvr` file named KEY.CHECKSUM.qvr. The key covers the source files' contents, the
pinned shapes and Quaver's own code, so a stale entry is never found; the checksum shows up a
damaged one. Entries appear by renaming, so processes need no lock to share them.
"""

import contextlib
import hashlib
import json
import os
import uuid
from pathlib import Path

from quaver.data.pretrained import describe
from quaver.errors import ModelError, QuaverError
from quaver.formats import Shapes, load, qvr
from quaver.formats.sources import Source, locate
from quaver.ir import Graph
from quaver.passes.integer import integer_mac_share, to_integer
from quaver.runtime import cache


def load_integer(source: str | os.PathLike[str], shapes: Shapes | None = None) -> Graph:
    """`to_integer(load(source, shapes))`, from the cache if this was done before."""
    try:
        found, root = locate(os.fspath(source)), cache.directory()
        key = _key(found, shapes) if root and found.kind == "onnx" else None
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror}") from error
    if root and key and (graph := _fetch(root / "converted", key)):
        return graph
    graph = to_integer(load(source, shapes))
    # A float model's entry would be as large as its source, and hardly faster to read.
    if root and key and integer_mac_share(graph):
        with contextlib.suppress(OSError, QuaverError):  # a full or read-only cache is no cache
            if _key(found, shapes) == key:  # or the file changed while it was being read
                _store(root / "converted", key, graph)
    return graph


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _key(source: Source, shapes: Shapes | None) -> str:
    pinned = {name: list(map(repr, shape)) for name, shape in (shapes or {}).items()}
    described = describe(source.described_in) if source.described_in else {}
    parts = [cache.compiler_version(), list(map(_checksum, source.files)), pinned, described]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _fetch(folder: Path, key: str) -> Graph | None:
    with contextlib.suppress(OSError):
        for entry in folder.glob(f"{key}.*.qvr"):
            with contextlib.suppress(OSError, QuaverError):
                if entry.name == f"{key}.{_checksum(entry)}.qvr":
                    graph = qvr.read(entry)
                    with contextlib.suppress(OSError):
                        os.utime(entry)
                    return graph
    return None


def _store(folder: Path, key: str, graph: Graph) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f"{uuid.uuid4().hex}.part"
    try:
        qvr.write(graph, scratch)
        scratch.replace(folder / f"{key}.{_checksum(scratch)}.qvr")
    finally:
        scratch.unlink(missing_ok=True)
    cache.evict(folder)
