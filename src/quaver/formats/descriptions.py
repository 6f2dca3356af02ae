"""What a Hugging Face folder says about its model's inputs and outputs, as graph metadata."""

import re
import warnings
from pathlib import Path
from typing import Any

from quaver.errors import ModelError
from quaver.formats.sources import read_json

_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "last",
}
# These number their positions from 2, so two rows of the table are never used.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
_BERT_TOKENIZER = r"(Bert|DistilBert|Electra|MobileBert|SqueezeBert|ConvBert)Tokenizer(Fast)?"


def describe(folder: Path) -> dict[str, Any]:
    """Each entry is there only if the folder has it."""
    try:
        config = read_json(folder / "config.json")
        entries: dict[str, Any] = {
            "labels": _labels(config),
            "image_processor": _optional(folder / "preprocessor_config.json"),
            "tokenizer": _tokenizer(folder),
            "embedding": _embedding(folder),
        }
        entries["max_length"] = entries["tokenizer"] and _max_length(folder, config)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"the settings in {folder} are malformed: {error!r}") from error
    return {key: value for key, value in entries.items() if value}


def _optional(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.is_file() else {}


def _labels(config: dict[str, Any]) -> list[str]:
    named = config.get("id2label") or {}
    labels = [str(named.get(str(index), index)) for index in range(len(named))]
    return [] if all(re.fullmatch(r"LABEL_\d+", label) for label in labels) else labels


def _tokenizer(folder: Path) -> str | None:
    if (path := folder / "tokenizer.json").is_file():
        read_json(path)
        return path.read_text("utf-8-sig")
    # Folders from before 2021 have only a vocabulary.
    settings = _optional(folder / "tokenizer_config.json")
    if not (path := folder / "vocab.txt").is_file() or not re.fullmatch(
        _BERT_TOKENIZER, settings.get("tokenizer_class") or "BertTokenizer"
    ):
        return None
    words = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    if not {"[CLS]", "[SEP]", "[UNK]"} <= set(words):
        return None
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(
        {word: index for index, word in enumerate(words)},
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return str(tokenizer.to_str())


def _max_length(folder: Path, config: dict[str, Any]) -> int | None:
    if trained := _optional(folder / "sentence_bert_config.json").get("max_seq_length"):
        return int(trained)
    limits = [_optional(folder / "tokenizer_config.json").get("model_max_length")]
    if positions := config.get("max_position_embeddings", config.get("n_positions")):
        limits.append(positions - 2 * (config.get("model_type") in _OFFSET_POSITIONS))
    # transformers writes 1e30 for no limit.
    return min((int(limit) for limit in limits if limit and 0 < limit < 1e9), default=None)


def _embedding(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / "modules.json").is_file():
        return None
    steps = [module["type"].rpartition(".")[2] for module in read_json(path, list)]
    settings = _optional(folder / "1_Pooling" / "config.json")
    modes = [
        _POOLINGS.get(key, key)
        for key, chosen in settings.items()
        if key.startswith("pooling_mode_") and chosen
    ] or [str(settings.get("pooling_mode")).replace("lasttoken", "last")]
    plain = steps in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
    if plain and len(modes) == 1 and modes[0] in _POOLINGS.values():
        return {"pooling": modes[0], "normalize": "Normalize" in steps}
    if "Pooling" in steps:
        warnings.warn(
            f"{path} has steps that Quaver does not apply ({', '.join(steps[1:] + modes)}); "
            "the model gives token states, not sentence embeddings",
            stacklevel=2,
        )
    return None
