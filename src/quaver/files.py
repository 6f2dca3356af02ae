"""Writing files so that a failure never leaves half of one behind."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quaver.errors import QuaverError


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path beside `path`, which it replaces if the block succeeds."""
    scratch = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.part")
    try:
        scratch.touch(exist_ok=False)
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # some writers swap in a private temporary file
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise QuaverError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if scratch.exists():
            scratch.unlink()
