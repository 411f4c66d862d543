"""Converts a Hugging Face checkpoint to litgpt's format, from its config.json or else by its name in litgpt."""

import contextlib
import io
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint

from args import UsageError
from optimist import console
from optimist.causal_lm import WEIGHTS_FILE
from optimist.model.native import families, naming
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config, source_config
from optimist.model.native.gpt import GPT
from optimist.model.state_dict import load_tensors

VERSION = 2


def model_fields(source: dict[str, Any], name: str, option: str) -> dict[str, Any]:
    """The model's config fields. They include `hf_config` only if they were looked up by name in litgpt."""
    try:
        return {"name": name, **families.from_transformers(source)}
    except ValueError as error:
        reason = error
    for candidate in (name, Path(str(source.get("_name_or_path"))).name):
        with contextlib.suppress(UsageError):
            if "hf_config" in (fields := named_fields(candidate)) and not source.get("quantization_config"):
                return _apply_source_overrides(fields, source)
    raise UsageError(
        f"{option}: {name} is not supported: {reason}, and litgpt has no such model. "
        "If it is a copy or a finetune of one that `litgpt download list` names, give that name as --model_name."
    )


def _apply_source_overrides(fields: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """A finetuned model may keep its base's name and sizes, but change its attention settings."""
    rope = source.get("rope_parameters") or source.get("rope_scaling") or {}
    if base := rope.get("rope_theta", source.get("rope_theta")):
        fields = fields | {"rope_base": round(base)}
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    window = source.get("sliding_window") if source.get("use_sliding_window", True) else None
    differs = {
        "rope scaling": is_scaled != bool(fields.get("rope_adjustments") or fields.get("rope_condense_ratio", 1) != 1),
        "sliding window": window != fields.get("sliding_window_size"),
    }
    for what in filter(differs.get, differs):
        console.warn(f"litgpt's {fields['name']} and config.json differ in {what}, so the logits may too.")
    return fields


def convert(fields: dict[str, Any], small: list[Path], weight_files: list[Path], folder: Path, option: str) -> None:
    for path in small:
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    source, config = source_config(folder), make_config(fields)
    console.say(f"Converting {config.name} to litgpt's format, once")
    try:
        if "hf_config" in fields:
            _convert_by_name(config.name, weight_files, folder)
            weights = load_tensors(folder / WEIGHTS_FILE)
            is_tied = weights["lm_head.weight"].equal(weights["transformer.wte.weight"])
            config.tie_embeddings = is_tied and source.get("tie_word_embeddings", True)
        else:
            with torch.device("meta"):
                names = list(GPT(config).state_dict())
            tensors = {name: tensor for path in weight_files for name, tensor in load_tensors(path).items()}
            torch.save(naming.from_transformers(source["model_type"], config, names, tensors), folder / WEIGHTS_FILE)
    except (KeyError, RuntimeError) as error:
        raise UsageError(f"{option}: cannot convert the weights of {config.name}: {error!r}") from error
    config.save(folder)


def _convert_by_name(name: str, weight_files: list[Path], folder: Path) -> None:
    inputs = [folder / f"{index:05d}.safetensors" for index in range(len(weight_files))]
    for path, link in zip(weight_files, inputs, strict=True):
        if path.suffix == ".safetensors":
            link.symlink_to(path.resolve())
        else:  # litgpt would unpickle it unsafely
            tensors = {k: v.clone(memory_format=torch.contiguous_format) for k, v in load_tensors(path).items()}
            safetensors.torch.save_file(tensors, link)
    with contextlib.redirect_stdout(io.StringIO()):  # hides the arguments that it prints; progress goes to stderr
        convert_hf_checkpoint(folder.resolve(), model_name=name)
    for link in inputs:
        link.unlink()
