"""Image and text models that transformers' `save_pretrained` wrote, with their task heads."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from quaver.errors import ModelError
from quaver.formats.pytorch import from_torch, require
from quaver.formats.sources import read_json
from quaver.ir import Array, Graph


def read_pretrained(folder: Path) -> Graph:
    """The batch size and a text's length stay free; a picture has its preprocessor's size."""
    settings = read_json(folder / "config.json")
    _refuse_unsupported(folder, settings)
    require("torch", "transformers", purpose="the model has no ONNX file, so loading it")
    # sentence-transformers pools the bare encoder's tokens, whichever class the config names.
    modules = folder / "modules.json"
    is_pooled = modules.exists() and b"Pooling" in modules.read_bytes()
    with _quiet():
        model = _model(folder, None if is_pooled else settings.get("architectures"))
        if model.main_input_name == "pixel_values":
            example, free = _pictures(folder, model.config), ["batch", None, None, None]
        elif model.main_input_name == "input_ids":
            example, free = _texts(model), ["batch", "sequence"]
        else:
            raise ModelError(
                f"the model in {folder} takes {model.main_input_name}, not pictures or text; "
                "pass it to `quaver.from_torch` with an example"
            )
        graph = from_torch(model, example, dict.fromkeys(example, free))
    if is_pooled:
        kept = {name: node for name, node in graph.outputs.items() if name != "pooler_output"}
        return graph.with_outputs(kept)
    return graph


def _refuse_unsupported(folder: Path, settings: dict[str, Any]) -> None:
    if "model_type" not in settings:
        raise ModelError(
            f"{folder / 'config.json'} has no model_type, so it is not a transformers model; "
            "build the model with its own library and pass it to `quaver.from_torch`"
        )
    if settings.get("is_encoder_decoder") and "Generation" in str(settings.get("architectures")):
        raise ModelError(
            f"the model in {folder} generates text step by step; "
            "pass its encoder or decoder to `quaver.from_torch`"
        )
    if "quantization_config" in settings:
        raise ModelError(f"the weights in {folder} are already compressed; use the float model")
    # Either would have transformers read files other than the safetensors that were checked.
    if "transformers_weights" in settings or (folder / "adapter_config.json").exists():
        raise ModelError(
            f"{folder} has an adapter or names its weights elsewhere; load it yourself, merge it "
            "and write it again with `save_pretrained`"
        )


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _model(folder: Path, architectures: Any) -> Any:
    import transformers

    local = {"local_files_only": True, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **local)
        config.use_cache, config.return_dict = False, True
        config.output_hidden_states = config.output_attentions = False
        kind = transformers.AutoModel
        if architectures:
            name = architectures[0]
            kind = getattr(transformers, name, None)
            if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
                raise ValueError(f"transformers has no {name}, and its own code is never run")
        model, report = kind.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            attn_implementation="eager",
            output_loading_info=True,
            **local,
        )
    except Exception as error:  # transformers raises from many unrelated families
        raise ModelError(f"cannot load {folder}: {' '.join(str(error).split())}") from error
    missing = sorted(report["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None  # an optional head, which was not saved
    elif missing:
        # transformers would carry on with random numbers in their place.
        raise ModelError(
            f"the weights in {folder} lack {len(missing)} tensors of {type(model).__name__}, "
            f"such as {missing[0]}"
        )
    return model.float()


def _pictures(folder: Path, config: Any) -> dict[str, Array]:
    path = folder / "preprocessor_config.json"
    settings = read_json(path) if path.exists() else {}
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = crop or settings.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = [size.get(side, size.get("shortest_edge")) for side in ("height", "width")]
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, int) and 0 < side <= 8192 for side in sides):
        raise ModelError(f"cannot tell the size of the pictures from {path}")
    shape = (1, getattr(config, "num_channels", 3), *sides)
    return {"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)}


def _texts(model: Any) -> dict[str, Array]:
    config = model.config
    tokens = np.random.default_rng(0).integers(config.vocab_size // 2, config.vocab_size, (2, 12))
    # One text is padded, since a model may skip a mask that hides nothing.
    mask = (np.arange(12) < np.array([[12], [8]])).astype(np.int64)
    if isinstance(padding := getattr(config, "pad_token_id", None), int):
        tokens[mask == 0] = padding
    example = {"input_ids": tokens, "attention_mask": mask}
    if getattr(config, "type_vocab_size", 0) > 1:
        example["token_type_ids"] = mask * (np.arange(12) > 4)
    accepted = inspect.signature(model.forward).parameters
    return {name: array for name, array in example.items() if name in accepted}
