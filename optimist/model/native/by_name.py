"""Converts a Hugging Face checkpoint with litgpt's script and definition for a model of that name.

It remains for adapters whose base was converted this way, and for models that transformers does not know.
"""

import contextlib
import io
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.model.loading.state_dict import load_tensors
from optimist.model.native.config import make_config, source_config
from optimist.utils.refusals import refuse_new_run


def amend_fields(fields: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """A finetune may keep its parent's name and shapes, and change how it attends. `source` is its config.json."""
    rope = source.get("rope_parameters") or source.get("rope_scaling") or {}
    if base := rope.get("rope_theta", source.get("rope_theta")):
        fields = fields | {"rope_base": round(base)}
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    window = source.get("sliding_window") if source.get("use_sliding_window", True) else None
    differs = {
        "RoPE scaling": is_scaled != bool(fields.get("rope_adjustments") or fields.get("rope_condense_ratio", 1) != 1),
        "sliding window": window != fields.get("sliding_window_size"),
    }
    for what in filter(differs.get, differs):
        refuse_new_run(f"litgpt's {fields['name']} has another {what} than config.json, so it is another model.")
    return fields


def convert_by_name(fields: dict[str, Any], weight_files: list[Path], folder: Path) -> None:
    config = make_config(fields)
    inputs = [folder / f"{index:05d}.safetensors" for index in range(len(weight_files))]
    for path, link in zip(weight_files, inputs, strict=True):
        if path.suffix == ".safetensors":
            link.symlink_to(path.resolve())
        else:  # litgpt would unpickle it unsafely
            tensors = {k: v.clone(memory_format=torch.contiguous_format) for k, v in load_tensors(path).items()}
            safetensors.torch.save_file(tensors, link)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # hides the arguments that it prints; progress goes to stderr
            convert_hf_checkpoint(folder.resolve(), model_name=config.name)
        weights = load_tensors(folder / WEIGHTS_FILE)
        is_tied = weights["lm_head.weight"].equal(weights["transformer.wte.weight"])
    except (KeyError, RuntimeError) as error:
        raise UsageError(f"cannot convert the weights of {config.name}: {error!r}") from error
    for link in inputs:
        link.unlink()
    config.tie_embeddings = is_tied and source_config(folder).get("tie_word_embeddings", True)
    config.save(folder)
