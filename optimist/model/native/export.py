"""Writes a native model for transformers or for litgpt."""

from pathlib import Path

import torch
from torch import Tensor

from optimist.causal_lm import WEIGHTS_FILE
from optimist.checkpoint.format import save_tensors
from optimist.model.loading.conversion import as_transformers
from optimist.model.loading.state_dict import LazyStateDict, save_safetensors
from optimist.model.native import naming
from optimist.model.native.spec import NativeDefinition
from optimist.utils import files


def rounded_weights(definition: NativeDefinition, stored: LazyStateDict, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {name: stored.read(name).to(dtype) for name in stored.shapes}
    if definition.config.tie_embeddings:
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
    return weights


def save_for_litgpt(definition: NativeDefinition, weights: dict[str, Tensor], target: Path) -> None:
    definition.save(target)
    save_tensors(weights, target / WEIGHTS_FILE)


def save_for_transformers(definition: NativeDefinition, weights: dict[str, Tensor], target: Path) -> None:
    config, source = definition.config, as_transformers(definition)
    dtype = str(weights["lm_head.weight"].dtype).removeprefix("torch.")
    files.write_json(target / "config.json", source | {"torch_dtype": dtype, "dtype": dtype})
    kept = {
        name: weight for name, weight in weights.items() if not (config.tie_embeddings and name == "lm_head.weight")
    }
    save_safetensors(naming.to_transformers(source["model_type"], config, kept), target / "model.safetensors")
