"""Converts weight names between transformers and litgpt. litgpt has converters for all but GPT-2 and OPT."""

import inspect
import re
from collections.abc import Iterable

import torch
from litgpt.scripts import convert_hf_checkpoint, convert_lit_checkpoint
from torch import Tensor

from optimist.model.native.config import Config

Weights = dict[str, Tensor]

# For each model_type: the prefix of every name, the name of the block list, and transformers' names for each layer.
_NAME_MAPS = {
    "gpt2": (
        "transformer.",
        "h",
        dict(wte="wte", wpe="wpe", ln_f="ln_f", norm_1="ln_1", norm_2="ln_2")
        | {"attn.qkv": "attn.c_attn", "attn.proj": "attn.c_proj", "mlp.fc": "mlp.c_fc", "mlp.proj": "mlp.c_proj"},
    ),
    "opt": (
        "model.decoder.",
        "layers",
        dict(wte="embed_tokens", wpe="embed_positions", ln_f="final_layer_norm")
        | dict(norm_1="self_attn_layer_norm", norm_2="final_layer_norm")
        | {"attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "attn.proj": "self_attn.out_proj"}
        | {"mlp.fc": "fc1", "mlp.proj": "fc2"},
    ),
}
_LITGPT_EXPORTERS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "gemma", "olmo"), "llama"),
    **dict.fromkeys(("phi", "phi3"), "phi"),
    **dict.fromkeys(("qwen3", "qwen3_moe"), "qwen_3"),
    **{name: name for name in ("gpt_neox", "falcon", "olmo2")},
    **{"gemma2": "gemma_2", "gemma3_text": "gemma_3", "qwen2": "qwen_2_5"},
}
EXPORTABLE = (*_NAME_MAPS, *_LITGPT_EXPORTERS)


def from_transformers(model_type: str, config: Config, names: Iterable[str], source: Weights) -> Weights:
    """Converts a model of a type in `FAMILIES`. `names` are litgpt's. `source` may omit a tied head."""
    weights: Weights = {}
    if model_type == "llama":
        convert_hf_checkpoint.copy_weights_hf_llama(config, {}, weights, source)
    elif model_type == "gpt_neox":
        convert_hf_checkpoint.copy_weights_gpt_neox(config, weights, source)
    else:
        source = {_strip_prefix(name): tensor for name, tensor in source.items()}
        for name in (name for name in names if name != "lm_head.weight" or name in source):
            parts = [source[_strip_prefix(hf_name)] for hf_name in _hf_names(model_type, name)]
            weight = torch.cat(parts) if len(parts) > 1 else parts[0]
            weights[name] = weight.T.contiguous() if is_transposed(model_type, name, weight) else weight
    if config.tie_embeddings or "lm_head.weight" not in weights:
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
    return weights


def to_transformers(model_type: str, config: Config, weights: Weights) -> Weights:
    """Only renames, transposes, and splits or reorders rows, so a matrix may have any number of columns."""
    converted: Weights = {}
    if model_type in _NAME_MAPS:
        for name, weight in weights.items():
            hf_names = _hf_names(model_type, name)
            parts = (weight.T if is_transposed(model_type, name, weight) else weight).chunk(len(hf_names))
            converted |= dict(zip(hf_names, parts, strict=True))
        return converted
    copy = getattr(convert_lit_checkpoint, f"copy_weights_{_LITGPT_EXPORTERS[model_type]}")
    options = {"untie_weights": False} if "untie_weights" in inspect.signature(copy).parameters else {}
    copy(config, converted, weights, **options)
    return converted


def is_transposed(model_type: str, name: str, weight: Tensor) -> bool:
    return model_type == "gpt2" and name.startswith("transformer.h.") and weight.ndim == 2


def _hf_names(model_type: str, name: str) -> list[str]:
    prefix, blocks, layers = _NAME_MAPS[model_type]
    if not (match := re.fullmatch(r"transformer\.(?:h\.(\d+)\.)?(.+)\.(weight|bias)", name)):
        return [name]
    block = f"{blocks}.{match[1]}." if match[1] else ""
    return [f"{prefix}{block}{layer}.{match[3]}" for layer in layers[match[2]].split()]


def _strip_prefix(name: str) -> str:
    """Checkpoints saved without the head have no prefix."""
    return name.removeprefix("transformer.").removeprefix("model.").removeprefix("decoder.")
