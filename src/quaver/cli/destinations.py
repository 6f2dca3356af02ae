"""A mistake in an output's name should cost neither a whole run nor the user's own files."""

from collections.abc import Iterable
from pathlib import Path

from quaver.errors import QuaverError


def check_model_suffix(output: Path) -> None:
    if output.suffix.lower() not in (".qvr", ".onnx"):
        raise QuaverError(f"cannot tell which format to write to {output}; end it in .qvr or .onnx")


def check_destinations(
    outputs: Iterable[Path | None], model: str, inputs: Iterable[Path | None] = ()
) -> None:
    """Refuses an output that cannot be written, or that would replace an input or another one."""
    taken = {path.resolve() for path in (*_files_of(model), *inputs) if path}
    for path in filter(None, outputs):
        if not path.parent.is_dir():
            raise QuaverError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a plain file"
            raise QuaverError(f"cannot write {path}: it is {kind}")
        if path.resolve() in taken:
            raise QuaverError(f"{path} is already an input or another output; choose another name")
        taken.add(path.resolve())


def _files_of(model: str) -> tuple[Path, ...]:
    from quaver.formats.sources import locate

    return () if model.startswith("hf:") else locate(model).files
