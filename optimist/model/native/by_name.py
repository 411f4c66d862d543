"""Converts a Hugging Face checkpoint with litgpt's script for a model of that name, whatever its config.json says.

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
from optimist.model.native.config import make_config, source_config
from optimist.model.state_dict import load_tensors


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
