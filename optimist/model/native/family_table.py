"""The transformers architectures that the native model can compute, and what each key of their config.json means."""

from dataclasses import dataclass, field
from typing import Any, Literal

_PLAIN_MLPS: dict[str, dict[str, Any]] = {
    "gelu": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="none"),
    "gelu_new": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="tanh"),
    "gelu_fast": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="tanh"),
    "gelu_pytorch_tanh": dict(mlp_class_name="GptNeoxMLP", gelu_approximate="tanh"),
    "relu": dict(mlp_class_name="ReLUMLP"),
}
_GATED_MLPS: dict[str, dict[str, Any]] = {
    "silu": dict(mlp_class_name="LLaMAMLP"),
    "gelu": dict(mlp_class_name="GemmaMLP", gelu_approximate="none"),
    "gelu_pytorch_tanh": dict(mlp_class_name="GemmaMLP", gelu_approximate="tanh"),
    "gelu_new": dict(mlp_class_name="GemmaMLP", gelu_approximate="tanh"),
}
_EXPERTS: dict[str, dict[str, Any]] = {"silu": dict(mlp_class_name="LLaMAMoE")}


@dataclass(frozen=True)
class Family:
    name: str
    """`Config.name`. With "Gemma" in it, litgpt's RMSNorm scales by 1 + w. With "OLMo", its LayerNorm has no w."""
    class_name: str
    names: dict[str, str]
    """Maps config.json keys to `Config` fields. Keys that share a field must agree."""
    fixed: dict[str, Any]
    """The `Config` values of every model in the family."""
    required: dict[str, Any] = field(default_factory=dict)
    """config.json keys of which only this value is supported."""
    copies: dict[str, str] = field(default_factory=dict)
    """Maps a `Config` field to another whose value it takes, where one key sets both."""
    other_keys: tuple[str, ...] = ()
    """Keys that `families.py` reads in code, or that do not affect a causal language model's output."""
    activation_key: str = "hidden_act"
    activations: dict[str, dict[str, Any]] = field(default_factory=lambda: _GATED_MLPS)
    rope: Literal["none", "whole", "partial", "per layer type"] = "whole"
    """With "partial", rotary embeddings may cover only a part of each head."""
    window: Literal["none", "all layers", "per layer type"] = "none"


_SIZES = dict(hidden_size="n_embd", num_hidden_layers="n_layer", num_attention_heads="n_head")
_SIZES |= dict(max_position_embeddings="block_size")
_COMMON = _SIZES | dict(intermediate_size="intermediate_size", attention_dropout="attention_dropout")
_GROUPED = _COMMON | dict(num_key_value_heads="n_query_groups")
_LLAMA_NAMES = _GROUPED | dict(head_dim="head_size", rms_norm_eps="norm_eps")
_GEMMA2_NAMES = _LLAMA_NAMES | dict(query_pre_attn_scalar="attention_scores_scalar")
_GEMMA2_NAMES |= dict(final_logit_softcapping="final_logit_softcapping")
_EXPERT_NAMES = _LLAMA_NAMES | dict(num_experts_per_tok="n_expert_per_token")
_EXPERT_NAMES |= dict(router_aux_loss_coef="router_aux_loss_coef")

_SEQUENTIAL: dict[str, Any] = dict(parallel_residual=False, bias=False)
_LLAMA = _SEQUENTIAL | dict(norm_class_name="RMSNorm")
_GEMMA = _LLAMA | dict(scale_embeddings=True)
_POST_NORMS = dict(post_attention_norm=True, post_mlp_norm=True)
_LEARNED_POSITIONS: dict[str, Any] = dict(learned_positions=True, rotary_percentage=0.0, parallel_residual=False)

# It adds a bias to all four projections and none to the MLP, which no `Config` does.
_NO_BIAS: dict[str, Any] = dict(attention_bias=False)
_CAUSAL_GEMMA = _NO_BIAS | dict(use_bidirectional_attention=False)
_QWEN_WINDOW = ("use_sliding_window", "max_window_layers")
_GPT2_SUMMARY = tuple(f"summary_{key}" for key in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout"))

# An export takes the first family that fits, so the most widely supported come first.
FAMILIES = {
    "llama": Family(
        "Llama",
        "LlamaForCausalLM",
        _LLAMA_NAMES | dict(attention_bias="bias", mlp_bias="bias"),
        dict(parallel_residual=False, norm_class_name="RMSNorm"),
        other_keys=("pretraining_tp",),
    ),
    "gpt_neox": Family(
        "GPT-NeoX",
        "GPTNeoXForCausalLM",
        _COMMON | dict(layer_norm_eps="norm_eps", hidden_dropout="dropout", use_parallel_residual="parallel_residual"),
        {},
        required=dict(attention_bias=True),
        copies=dict(embedding_dropout="dropout"),
        other_keys=("classifier_dropout", "is_decoder"),
        activations=_PLAIN_MLPS,
        rope="partial",
    ),
    "gpt2": Family(
        "GPT-2",
        "GPT2LMHeadModel",
        dict(n_embd="n_embd", n_layer="n_layer", n_head="n_head", n_positions="block_size", n_inner="intermediate_size")
        | dict(layer_norm_epsilon="norm_eps", resid_pdrop="dropout")
        | dict(attn_pdrop="attention_dropout", embd_pdrop="embedding_dropout"),
        _LEARNED_POSITIONS,
        required=dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False),
        other_keys=("reorder_and_upcast_attn", *_GPT2_SUMMARY),
        activation_key="activation_function",
        activations=_PLAIN_MLPS,
        rope="none",
    ),
    "opt": Family(
        "OPT",
        "OPTForCausalLM",
        _SIZES
        | dict(word_embed_proj_dim="n_embd", ffn_dim="intermediate_size")
        | dict(dropout="dropout", attention_dropout="attention_dropout"),
        _LEARNED_POSITIONS | dict(position_offset=2),
        required=dict(do_layer_norm_before=True, enable_bias=True, layer_norm_elementwise_affine=True)
        | dict(_remove_final_layer_norm=False, layerdrop=0.0),
        other_keys=("init_std",),
        activation_key="activation_function",
        activations=_PLAIN_MLPS,
        rope="none",
    ),
    "mistral": Family("Mistral", "MistralForCausalLM", _LLAMA_NAMES, _LLAMA, window="all layers"),
    "qwen2": Family(
        "Qwen2",
        "Qwen2ForCausalLM",
        _LLAMA_NAMES,
        _LLAMA | dict(attn_bias=True),
        other_keys=_QWEN_WINDOW,
        window="per layer type",
    ),
    "qwen3": Family(
        "Qwen3",
        "Qwen3ForCausalLM",
        _LLAMA_NAMES,
        _LLAMA | dict(norm_qk=True),
        required=_NO_BIAS,
        other_keys=_QWEN_WINDOW,
        window="per layer type",
    ),
    "gemma": Family("Gemma", "GemmaForCausalLM", _LLAMA_NAMES, _GEMMA, required=_CAUSAL_GEMMA),
    "gemma2": Family(
        "Gemma-2",
        "Gemma2ForCausalLM",
        _GEMMA2_NAMES | dict(attn_logit_softcapping="attention_logit_softcapping"),
        _GEMMA | _POST_NORMS,
        required=_CAUSAL_GEMMA,
        activation_key="hidden_activation",
        window="per layer type",
    ),
    "gemma3_text": Family(
        "Gemma-3",
        "Gemma3ForCausalLM",
        _GEMMA2_NAMES,
        _GEMMA | _POST_NORMS | dict(norm_qk=True),
        required=_CAUSAL_GEMMA | dict(attn_logit_softcapping=None),  # transformers stores it, but does not apply it
        other_keys=("_sliding_window_pattern",),
        activation_key="hidden_activation",
        rope="per layer type",
        window="per layer type",
    ),
    "phi3": Family(
        "Phi-3",
        "Phi3ForCausalLM",
        _LLAMA_NAMES | dict(resid_pdrop="dropout"),
        _LLAMA,
        other_keys=("embd_pdrop", "original_max_position_embeddings"),  # never applied, and only for LongRoPE
        rope="partial",
        window="all layers",
    ),
    "olmo2": Family(
        "OLMo-2",
        "Olmo2ForCausalLM",
        _LLAMA_NAMES,
        _LLAMA | _POST_NORMS | dict(norm_1=False, norm_2=False, norm_qk=True, norm_qk_type="olmo2"),
        required=_NO_BIAS,
    ),
    "olmo": Family(
        "OLMo",
        "OlmoForCausalLM",
        _GROUPED | dict(head_dim="head_size"),
        _SEQUENTIAL,
        required=_NO_BIAS | dict(clip_qkv=None),
    ),
    "phi": Family(
        "Phi",
        "PhiForCausalLM",
        _GROUPED
        | dict(head_dim="head_size", layer_norm_eps="norm_eps", resid_pdrop="dropout", embd_pdrop="embedding_dropout"),
        dict(shared_attention_norm=True, lm_head_bias=True),
        required=dict(qk_layernorm=False),
        activations=_PLAIN_MLPS,
        rope="partial",
    ),
    "stablelm": Family(
        "StableLM",
        "StableLmForCausalLM",
        _GROUPED | dict(layer_norm_eps="norm_eps", use_qkv_bias="attn_bias", use_parallel_residual="parallel_residual"),
        dict(bias=False),
        required=dict(qk_layernorm=False, hidden_dropout=0.0),  # it drops the MLP's output, but not attention's
        copies=dict(shared_attention_norm="parallel_residual"),
        rope="partial",
    ),
    "falcon": Family(
        "Falcon",
        "FalconForCausalLM",
        _SIZES
        | dict(ffn_hidden_size="intermediate_size", layer_norm_epsilon="norm_eps")
        | dict(bias="bias", parallel_attn="parallel_residual"),
        {},
        required=dict(alibi=False, hidden_dropout=0.0, attention_dropout=0.0),  # its dropout is in other places
        other_keys=("new_decoder_architecture", "multi_query", "num_kv_heads", "num_ln_in_parallel_attn"),
        activation_key="activation",
        activations=_PLAIN_MLPS,
    ),
    "mixtral": Family(
        "Mixtral",
        "MixtralForCausalLM",
        _EXPERT_NAMES | dict(num_local_experts="n_expert"),
        _LLAMA,
        required=dict(router_jitter_noise=0.0),
        other_keys=("output_router_logits",),
        activations=_EXPERTS,
        window="all layers",
    ),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        "Qwen3MoeForCausalLM",
        _EXPERT_NAMES | dict(num_experts="n_expert", moe_intermediate_size="moe_intermediate_size"),
        _LLAMA | dict(norm_qk=True),
        required=_NO_BIAS | dict(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[]),
        other_keys=("output_router_logits", "use_sliding_window"),
        activations=_EXPERTS,
        window="all layers",
    ),
}
