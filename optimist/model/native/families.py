"""Translates between transformers' config.json and `Config`, for the architectures that convert at any size."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from optimist.model.native.config import Config, make_config

_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "gelu": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="none"),
    "gelu_new": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="tanh"),
    "gelu_fast": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="tanh"),
    "gelu_pytorch_tanh": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="tanh"),
    "relu": dict(mlp_class_name="ReLUMLP"),
}
_SIZES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "block_size",
    "attention_dropout": "attention_dropout",
}
_LEARNED_POSITIONS = dict(learned_positions=True, rotary_percentage=0.0, parallel_residual=False, tie_embeddings=True)
_LLAMA3_ROPE = {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
_LLAMA3_ROPE["original_max_position_embeddings"] = "original_max_seq_len"


@dataclass(frozen=True)
class Family:
    class_name: str
    names: dict[str, str]
    """Maps config.json keys to `Config` fields."""
    defaults: dict[str, Any]
    """`Config` values that apply unless config.json overrides them."""
    required: dict[str, Any]
    """config.json keys of which only this value is supported."""
    activation_key: str
    activations: dict[str, dict[str, Any]] = field(default_factory=lambda: _ACTIVATIONS)


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _SIZES
        | dict(intermediate_size="intermediate_size", num_key_value_heads="n_query_groups", head_dim="head_size")
        | dict(rms_norm_eps="norm_eps", rope_theta="rope_base"),
        dict(rotary_percentage=1.0, parallel_residual=False, bias=False, norm_class_name="RMSNorm", norm_eps=1e-6),
        dict(attention_bias=False, mlp_bias=False),
        "hidden_act",
        {"silu": dict(mlp_class_name="LLaMAMLP")},
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        _SIZES
        | dict(intermediate_size="intermediate_size", layer_norm_eps="norm_eps", hidden_dropout="dropout")
        | dict(rotary_pct="rotary_percentage", rotary_emb_base="rope_base", use_parallel_residual="parallel_residual"),
        {},
        dict(attention_bias=True),
        "hidden_act",
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        dict(n_embd="n_embd", n_layer="n_layer", n_head="n_head", n_positions="block_size", n_inner="intermediate_size")
        | dict(layer_norm_epsilon="norm_eps", resid_pdrop="dropout")
        | dict(attn_pdrop="attention_dropout", embd_pdrop="embedding_dropout"),
        _LEARNED_POSITIONS,
        dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False),
        "activation_function",
    ),
    "opt": Family(
        "OPTForCausalLM",
        _SIZES | dict(ffn_dim="intermediate_size", dropout="dropout"),
        _LEARNED_POSITIONS | dict(position_offset=2),
        dict(do_layer_norm_before=True, enable_bias=True, layer_norm_elementwise_affine=True),
        "activation_function",
    ),
}


def from_transformers(source: dict[str, Any]) -> dict[str, Any]:
    """The `Config` fields for a config.json. Raises a `ValueError` that names any unsupported setting."""
    if (family := FAMILIES.get(str(source.get("model_type")))) is None:
        raise ValueError(f"its model_type is {source.get('model_type')}")
    required = family.required | dict(word_embed_proj_dim=source.get("hidden_size"), quantization_config=None)
    for name, value in required.items():
        if source.get(name, value) != value:
            raise ValueError(f"its {name} is {source[name]}")
    if (activation := source.get(family.activation_key)) not in family.activations:
        raise ValueError(f"its {family.activation_key} is {activation}")

    names = family.names | dict(vocab_size="vocab_size", tie_word_embeddings="tie_embeddings")
    fields = family.defaults | family.activations[activation]
    fields |= {key: source[hf_key] for hf_key, key in names.items() if source.get(hf_key) is not None}
    fields |= _rope_fields(source.get("rope_parameters") or source.get("rope_scaling") or {})
    if "rope_base" in fields:
        fields["rope_base"] = round(fields["rope_base"])
    return fields | {"padded_vocab_size": fields.get("vocab_size")}


def to_transformers(config: Config) -> dict[str, Any] | None:
    """The config.json that converts back to this architecture, if there is one."""
    for model_type, family in FAMILIES.items():
        for activation, fields in family.activations.items():
            if any(getattr(config, name) != value for name, value in fields.items()):
                continue
            source: dict[str, Any] = {"model_type": model_type, "architectures": [family.class_name]}
            source[family.activation_key] = activation
            source |= {hf_key: getattr(config, key) for hf_key, key in family.names.items()} | family.required
            source |= dict(vocab_size=config.padded_vocab_size, tie_word_embeddings=config.tie_embeddings)
            if set(config.rope_adjustments or ()) == set(_LLAMA3_ROPE.values()):
                scaling = {hf_key: config.rope_adjustments[key] for hf_key, key in _LLAMA3_ROPE.items()}
                source["rope_scaling"] = {"rope_type": "llama3", **scaling}
            elif config.rope_condense_ratio != 1:
                source["rope_scaling"] = {"rope_type": "linear", "factor": float(config.rope_condense_ratio)}
            with suppress(ValueError):
                if config.is_equivalent(make_config(from_transformers(source))):
                    return source
    return None


def _rope_fields(rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 nests the RoPE settings that earlier versions kept at the top level."""
    names = {"rope_theta": "rope_base", "partial_rotary_factor": "rotary_percentage"}
    fields = {key: rope[hf_key] for hf_key, key in names.items() if hf_key in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        return fields | {"rope_adjustments": {key: rope.get(hf_key) for hf_key, key in _LLAMA3_ROPE.items()}}
    if kind == "linear" and float(rope.get("factor", 0.5)).is_integer():
        return fields | {"rope_condense_ratio": int(rope["factor"])}
    if kind != "default":
        raise ValueError(f"its rope_type is {kind}")
    return fields
