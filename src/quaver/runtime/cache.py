"""The per-user cache of compiled programs. It is only ever an optimisation: an entry that is
missing, stale, damaged or unwritable is rebuilt without a word."""

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import platformdirs

from quaver.codegen import footprint, pages
from quaver.codegen.program import Program, StepInfo
from quaver.codegen.tuned import Tuned
from quaver.errors import QuaverError
from quaver.files import replacing
from quaver.ir import Condition, Graph, serial

_MOST_BYTES = 4 << 30  # for each folder of the cache


def directory() -> Path | None:
    """$QUAVER_CACHE_DIR, else the user's cache folder; None if there is no such place."""
    if moved := os.environ.get("QUAVER_CACHE_DIR"):
        return Path(moved)
    try:
        path = platformdirs.user_cache_path("quaver")
    except (KeyError, RuntimeError):
        return None
    return path if path.is_absolute() else None


@functools.cache
def compiler_version() -> str:
    """Changes with any change to Quaver's source or to LLVM."""
    hasher = hashlib.sha256(version("llvmlite").encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


def evict(folder: Path, most_bytes: int = _MOST_BYTES) -> None:
    """Removes the least recently used files until the rest fit."""
    with contextlib.suppress(OSError):
        entries = sorted(
            ((path.stat(), path) for path in folder.iterdir()), key=lambda e: -e[0].st_mtime
        )
        total = 0
        for position, (status, path) in enumerate(entries):
            total += status.st_size
            if total > most_bytes and position:
                path.unlink()


def key_of(graph: Graph, generator: object, tuned: Tuned) -> str:
    """`generator` prints as all that the device's code depends on."""
    key = f"{generator} {json.dumps(tuned, sort_keys=True)} {serial.digest(graph)}"
    footprint.forget_weights(graph)  # which hashing has just read
    return key


def cached(key: str, build: Callable[[], Program]) -> Program:
    root = directory()
    if root is None:
        return build()
    name = hashlib.sha256(f"{compiler_version()} {key}".encode()).hexdigest()
    path = root / "programs" / name
    with contextlib.suppress(OSError, ValueError):
        program = _read(path)
        with contextlib.suppress(OSError):
            path.touch()
        return program
    program = build()
    with contextlib.suppress(OSError, QuaverError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(program, path)
        evict(path.parent)
    return program


# An entry: a checksum and the sizes of three parts, then the parts: JSON, code and weights.
_FIELD = 8


def _checksum(path: Path, description: bytes, code: bytes, weights: memoryview) -> int:
    return zlib.crc32(weights, zlib.crc32(path.name.encode() + description + code))


def _write(program: Program, path: Path) -> None:
    conditions = [(label, c.left, c.relation, c.right) for label, c in program.conditions]
    steps = [(step.kind, step.sources, step.multiply_adds) for step in program.steps]
    description = json.dumps(serial.encode((program.symbols, conditions, steps), [])).encode()
    parts = (description, program.code, program.weights.data)
    with replacing(path, durable=False) as scratch, scratch.open("wb") as file:
        for number in (_checksum(path, *parts), *map(len, parts)):
            file.write(number.to_bytes(_FIELD, "little"))
        file.writelines(parts)


def _read(path: Path) -> Program:
    with path.open("rb") as file:
        checksum, *sizes = (int.from_bytes(file.read(_FIELD), "little") for _ in range(4))
        if 4 * _FIELD + sum(sizes) != os.fstat(file.fileno()).st_size:
            raise ValueError("the entry is cut short")
        description, code = file.read(sizes[0]), file.read(sizes[1])
        weights = pages.allocate(sizes[2])
        file.readinto(weights.data)
    if checksum != _checksum(path, description, code, weights.data):
        raise ValueError("the entry is damaged")
    symbols, conditions, steps = serial.decode(json.loads(description), [])
    labelled = tuple((label, Condition(*fields)) for label, *fields in conditions)
    return Program(code, weights, symbols, labelled, tuple(StepInfo(*step) for step in steps))
