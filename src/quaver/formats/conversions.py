"""The cache of converted models, keyed by their files' content, their shapes and Quaver's source.

An entry is a checksum, a line of JSON and the arrays. It is read into memory rather than mapped,
so that nothing done to the cache can reach a graph that is in use.
"""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from quaver.errors import QuaverError
from quaver.files import replacing
from quaver.ir import Array, Graph, serial
from quaver.runtime import cache

_CHECKSUM_BYTES = 4


def cached(files: Sequence[Path], settings: object, convert: Callable[[], Graph]) -> Graph:
    """`convert()`, which must depend only on the files and on the `repr` of the settings."""
    root = cache.directory()
    if root is None:
        return convert()
    before = _stamps(files)
    path = root / "models" / _key(files, settings)
    with contextlib.suppress(OSError, ValueError):
        graph = _read(path)
        with contextlib.suppress(OSError):
            path.touch()
        return graph
    graph = convert()
    # Writers never meet: each renames a whole file into place, and either's will do.
    with contextlib.suppress(OSError, QuaverError):
        if _stamps(files) == before:  # or else the key is not that of what was converted
            path.parent.mkdir(parents=True, exist_ok=True)
            _write(graph, path)
            cache.evict(path.parent)
    return graph


def _stamps(files: Sequence[Path]) -> list[tuple[int, int, int]]:
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]


def _key(files: Sequence[Path], settings: object) -> str:
    hasher = hashlib.sha256(f"{cache.compiler_version()} {settings!r}".encode())
    for path in files:
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()


def _checksum(path: Path, file: BinaryIO) -> bytes:
    file.seek(_CHECKSUM_BYTES)
    total = zlib.crc32(path.name.encode())
    while chunk := file.read(1 << 20):
        total = zlib.crc32(chunk, total)
    return total.to_bytes(_CHECKSUM_BYTES, "little")


def _write(graph: Graph, path: Path) -> None:
    arrays: list[Array] = []
    document = {"model": serial.encode(graph, arrays), "arrays": len(arrays)}
    with replacing(path, durable=False) as scratch, scratch.open("w+b") as file:
        file.write(bytes(_CHECKSUM_BYTES) + json.dumps(document).encode() + b"\n")
        for array in arrays:
            # A transposed view would otherwise be written one element at a time.
            stored = array if array.flags.f_contiguous else np.require(array, requirements="C")
            np.save(file, stored, allow_pickle=False)
        checksum = _checksum(path, file)
        file.seek(0)
        file.write(checksum)


def _read(path: Path) -> Graph:
    with path.open("rb") as file:
        if file.read(_CHECKSUM_BYTES) != _checksum(path, file):
            raise ValueError("the entry is damaged")
        file.seek(_CHECKSUM_BYTES)
        document = json.loads(file.readline())
        arrays = [np.load(file, allow_pickle=False) for _ in range(document["arrays"])]
    graph: Graph = serial.decode(document["model"], arrays)
    return graph
