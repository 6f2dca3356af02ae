"""How to read samples. Each option is the command line's flag of the same name."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Location: TypeAlias = str | os.PathLike[str]
Numbers: TypeAlias = str | float | Sequence[float]  # a string is as typed: "224x224", "0,255"


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the preset, to what the model has stored, or to the default."""

    limit: int | None = None
    labels: Location | None = None
    label_column: str | None = None
    label_names: Location | None = None

    preset: str | None = None
    size: Numbers | None = None
    fit: str | None = None
    resize: Numbers | None = None
    interpolation: str | None = None
    fill: int | None = None
    pixel_range: Numbers | None = None  # --range
    mean: Numbers | None = None
    std: Numbers | None = None
    channels: str | None = None
    layout: str | None = None

    tokenizer: Location | None = None
    text_column: str | None = None
    pair_column: str | None = None
    max_length: int | None = None
    pooling: str | None = None
    normalize: bool | None = None

    def given(self, names: Iterable[str]) -> list[str]:
        """The flags of those of these options that are set."""
        chosen = (name for name in names if getattr(self, name) is not None)
        return ["--" + name.removeprefix("pixel_").replace("_", "-") for name in chosen]
