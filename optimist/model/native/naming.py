"""Converts weights between transformers' names and layouts and litgpt's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from optimist.model.native.config import Config
from optimist.model.native.gpt import GPT

Weights = dict[str, Tensor]

_EMBEDDING, _HEAD = "transformer.wte.weight", "lm_head.weight"
_TEXT_TOWER = "model.language_model."


@dataclass(frozen=True)
class _Layout:
    """The names in a family's published checkpoints."""

    prefix: str
    blocks: str
    layers: dict[str, str]
    """Maps litgpt's layers to transformers'. Several names are stacked in one layer, and a repeated name stacks two."""
    head: str = "lm_head"
    interleaves_qkv: bool = False
    """Whether the fused QKV has one group's queries, key and value after another's. litgpt has all queries first."""


_LLAMA = dict(wte="embed_tokens", ln_f="norm", norm_1="input_layernorm", norm_2="post_attention_layernorm")
_LLAMA |= {"attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "attn.proj": "self_attn.o_proj"}
_LLAMA |= {"attn.norm_q": "self_attn.q_norm", "attn.norm_k": "self_attn.k_norm"}
_LLAMA |= {"mlp.fc_1": "mlp.gate_proj", "mlp.fc_2": "mlp.up_proj", "mlp.proj": "mlp.down_proj"}
_POST_NORMS = _LLAMA | dict(post_attention_norm="post_attention_layernorm", norm_2="pre_feedforward_layernorm")
_POST_NORMS |= dict(post_mlp_norm="post_feedforward_layernorm")
_PHI3 = _LLAMA | {"attn.qkv": "self_attn.qkv_proj", "mlp.fc_1": "mlp.gate_up_proj", "mlp.fc_2": "mlp.gate_up_proj"}
_PHI = _LLAMA | {"ln_f": "final_layernorm", "attn.proj": "self_attn.dense", "mlp.fc": "mlp.fc1", "mlp.proj": "mlp.fc2"}
_QWEN3_MOE = _LLAMA | {"mlp.gate": "mlp.gate", "mlp.experts.#.fc_1": "mlp.experts.#.gate_proj"}
_QWEN3_MOE |= {"mlp.experts.#.fc_2": "mlp.experts.#.up_proj", "mlp.experts.#.proj": "mlp.experts.#.down_proj"}
_MIXTRAL = _LLAMA | {"mlp.gate": "block_sparse_moe.gate", "mlp.experts.#.fc_1": "block_sparse_moe.experts.#.w1"}
_MIXTRAL |= {
    "mlp.experts.#.fc_2": "block_sparse_moe.experts.#.w3",
    "mlp.experts.#.proj": "block_sparse_moe.experts.#.w2",
}
_NEOX = dict(wte="embed_in", ln_f="final_layer_norm", norm_1="input_layernorm", norm_2="post_attention_layernorm")
_NEOX |= {"attn.qkv": "attention.query_key_value", "attn.proj": "attention.dense"}
_NEOX |= {"mlp.fc": "mlp.dense_h_to_4h", "mlp.proj": "mlp.dense_4h_to_h"}
_FALCON = _NEOX | dict(wte="word_embeddings", ln_f="ln_f")
_FALCON |= {"attn.qkv": "self_attention.query_key_value", "attn.proj": "self_attention.dense"}
_FALCON_PARALLEL_NORMS = dict(norm_1="ln_attn", norm_2="ln_mlp")
_GPT2 = dict(wte="wte", wpe="wpe", ln_f="ln_f", norm_1="ln_1", norm_2="ln_2")
_GPT2 |= {"attn.qkv": "attn.c_attn", "attn.proj": "attn.c_proj", "mlp.fc": "mlp.c_fc", "mlp.proj": "mlp.c_proj"}
_OPT = _LLAMA | dict(wpe="embed_positions", ln_f="final_layer_norm")
_OPT |= dict(norm_1="self_attn_layer_norm", norm_2="final_layer_norm")
_OPT |= {"attn.proj": "self_attn.out_proj", "mlp.fc": "fc1", "mlp.proj": "fc2"}

_LAYOUTS = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "olmo", "stablelm"), _Layout("model.", "layers", _LLAMA)
    ),
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2"), _Layout("model.", "layers", _POST_NORMS)),
    "phi3": _Layout("model.", "layers", _PHI3),
    "phi": _Layout("model.", "layers", _PHI),
    "mixtral": _Layout("model.", "layers", _MIXTRAL),
    "qwen3_moe": _Layout("model.", "layers", _QWEN3_MOE),
    "gpt_neox": _Layout("gpt_neox.", "layers", _NEOX, head="embed_out", interleaves_qkv=True),
    "falcon": _Layout("transformer.", "h", _FALCON, interleaves_qkv=True),
    "gpt2": _Layout("transformer.", "h", _GPT2),
    "opt": _Layout("model.decoder.", "layers", _OPT),
}
EXPORTABLE = tuple(_LAYOUTS)


def from_transformers(model_type: str, config: Config, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The native state dict, from the `state_dict()` of a model that transformers has loaded.

    A tensor is the one in `state` or a view of it, unless it has to be stacked, reordered or transposed. A multimodal
    model's other towers are skipped. Any other tensor that is missing or left over raises a `ValueError`.
    """
    with torch.device("meta"):
        names = {name: transformers_names(model_type, config, name) for name in GPT(config).state_dict()}
    source = _as_published(model_type, state)
    (head_name,) = names[_HEAD]
    if config.tie_embeddings and head_name not in source:
        names[_HEAD] = names[_EMBEDDING]
    needed = {hf_name for hf_names in names.values() for hf_name in hf_names}
    if missing := sorted(needed - source.keys()):
        raise ValueError(f"the {model_type} model has no {missing[0]}")
    if left_over := sorted(source.keys() - needed):
        raise ValueError(f"the native model has no place for {left_over[0]}")

    embedding, head = (source[names[name][0]] for name in (_EMBEDDING, _HEAD))
    is_tied = head.data_ptr() == embedding.data_ptr() and head.shape == embedding.shape
    if model_type == "gemma3_text":  # litgpt's named configs, which older adapters store, omit the rows for images
        embedding, head = (weight[: config.padded_vocab_size] for weight in (embedding, head))
    yield _EMBEDDING, embedding
    yield _HEAD, embedding if is_tied else head
    for name, hf_names in names.items():
        if name not in (_EMBEDDING, _HEAD):
            yield name, _to_native(model_type, config, name, [source[hf_name] for hf_name in hf_names])


def to_transformers(model_type: str, config: Config, weights: Weights) -> Weights:
    """Only renames, transposes, and splits, stacks or reorders rows, so a matrix may have any number of columns."""
    parts = defaultdict(list)
    for name in sorted(weights):  # which puts fc_1 before fc_2
        weight = weights[name]
        hf_names = transformers_names(model_type, config, name)
        if _is_interleaved(model_type, name):
            weight = weight[_interleaved_rows(config)]
        if is_transposed(model_type, name, weight):
            weight = weight.T
        pieces = weight.split(list(config.qkv_rows())) if len(hf_names) > 1 else [weight]
        for hf_name, piece in zip(hf_names, pieces, strict=True):
            parts[hf_name].append(piece)
    return {hf_name: _stack(pieces) for hf_name, pieces in parts.items()}


def transformers_names(model_type: str, config: Config, name: str) -> tuple[str, ...]:
    """The tensors of a published checkpoint that hold this native one. Phi-3's fc_1 and fc_2 are in the same one."""
    layout = _LAYOUTS[model_type]
    layer, _, kind = name.rpartition(".")
    if layer == "lm_head":
        return (f"{layout.head}.{kind}",)
    layers = layout.layers
    if model_type == "falcon" and config.parallel_residual and not config.shared_attention_norm:
        layers = layers | _FALCON_PARALLEL_NORMS
    key = re.sub(r"\.\d+\.", ".#.", layer).removeprefix("transformer.").removeprefix("h.#.")
    if key not in layers:
        raise ValueError(f"a {model_type} model has no place for {name}")
    block = f"{layout.blocks}.#." if layer.startswith("transformer.h.") else ""
    patterns = (f"{layout.prefix}{block}{hf_layer}.{kind}" for hf_layer in layers[key].split())
    return tuple(pattern.replace("#", "{}").format(*re.findall(r"\.(\d+)\.", layer)) for pattern in patterns)


def is_transposed(model_type: str, name: str, weight: Tensor) -> bool:
    return model_type == "gpt2" and name.startswith("transformer.h.") and weight.ndim == 2


def _as_published(model_type: str, state: Mapping[str, Tensor]) -> Weights:
    """Undoes what transformers changes on loading: it fuses experts, and renames some layers."""
    layout = _LAYOUTS[model_type]
    if any(name.startswith(_TEXT_TOWER) for name in state):
        text = [name for name in state if name.startswith((_TEXT_TOWER, "lm_head."))]
        state = {name.replace(_TEXT_TOWER, layout.prefix): state[name] for name in text}
    published = {}
    for name, tensor in state.items():
        block, _, rest = name.partition(".mlp.")
        if "mlp.gate" not in layout.layers or rest not in ("gate.weight", "experts.gate_up_proj", "experts.down_proj"):
            published[re.sub(r"^lm_head\b", layout.head, name)] = tensor
        elif rest == "gate.weight":
            published[f"{block}.{layout.layers['mlp.gate']}.weight"] = tensor
        else:
            layers = ("proj",) if rest == "experts.down_proj" else ("fc_1", "fc_2")
            for layer, experts in zip(layers, tensor.chunk(len(layers), dim=1), strict=True):
                pattern = f"{block}.{layout.layers[f'mlp.experts.#.{layer}']}.weight"
                published |= {pattern.replace("#", str(index)): expert for index, expert in enumerate(experts)}
    return published


def _to_native(model_type: str, config: Config, name: str, parts: list[Tensor]) -> Tensor:
    weight = _stack(parts)
    if _is_interleaved(model_type, name):
        return weight[_interleaved_rows(config).argsort()]
    if is_transposed(model_type, name, weight):
        return weight.T.contiguous()
    if model_type == "phi3" and ".mlp.fc_" in name:
        gate, up = weight.chunk(2)
        return gate if ".fc_1." in name else up
    return weight


def _stack(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _is_interleaved(model_type: str, name: str) -> bool:
    return _LAYOUTS[model_type].interleaves_qkv and ".attn.qkv." in name


def _interleaved_rows(config: Config) -> Tensor:
    """For each row of an interleaved QKV, its row in litgpt's."""
    rows = torch.arange(sum(config.qkv_rows()), device="cpu").split(list(config.qkv_rows()))
    return torch.cat([part.view(config.n_query_groups, -1) for part in rows], dim=1).flatten()
