"""Builds a tiny random model of any causal `model_type` in transformers, with a tokenizer of bytes.

    python scripts/tiny_models.py qwen3_moe out/tiny

What is particular to a family stays switched on, and is scaled so that getting it wrong shows in a few dozen tokens.
`load`, `forward` and `token_losses` run such a model with transformers alone, as the reference for Optimist.
"""

import argparse
import contextlib
import copy
import inspect
import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

MODEL_TYPES = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, CONTEXT, WINDOW = 320, 128, 8
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}  # ids 0 to 2, before the bytes
IMAGE_ID = 310  # beyond the tokenizer, so that no text has it

_TOWER = "model.language_model."

# A value, and the fields that get it in every config that has them.
_SHRUNK: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (CONTEXT, "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions"),
    (0, "pad_token_id pad_index"),
    (1, "bos_token_id bos_index decoder_start_token_id cls_token_id"),
    (2, "eos_token_id eos_index sep_token_id"),
    (IMAGE_ID, "image_token_id image_token_index"),
    # Sizes
    (2, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_blocks depth"),
    (2, "num_encoder_layers num_decoder_layers num_global_layers"),
    (64, "hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim"),
    (64, "input_embedding_size output_embedding_size out_hidden_size hidden_size_per_layer_input"),
    (128, "intermediate_size intermediate_size_mlp n_inner d_inner ffn_dim dff dim_ff ffn_hidden_size mlp_dim"),
    (128, "encoder_ffn_dim decoder_ffn_dim feed_forward_size"),
    # Attention
    (4, "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads"),
    (4, "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (32, "index_n_heads"),  # with few heads, many keys score 0, and the top k are a matter of chance
    (2, "num_key_value_heads num_kv_heads kv_n_heads"),
    (16, "head_dim d_head dim_head kv_channels attention_head_size index_head_dim swa_head_dim"),
    (8, "rotary_dim qk_rope_head_dim"),
    (16, "qk_nope_head_dim v_head_dim"),
    (64, "kv_lora_rank q_lora_rank"),
    (WINDOW, "sliding_window window_size attention_window_size attention_chunk_size"),
    (WINDOW, "sliding_window_size keep_window_size index_topk"),
    (1, "max_window_layers"),
    (True, "use_sliding_window use_qk_norm qk_layernorm scale_embedding"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_top_k moe_k"),
    (1, "n_shared_experts num_shared_experts moe_num_shared_experts first_k_dense_replace num_dense_layers"),
    (1, "n_group topk_group"),
    (64, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (64, "moe_shared_expert_intermediate_size"),
    (1.5, "routed_scaling_factor route_scale"),
    (0.1, "router_aux_loss_coef aux_loss_coef moe_loss_weight"),
    (0.0, "router_jitter_noise input_jitter_noise"),
    # State spaces and linear attention
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size"),
    (16, "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim"),
    (2, "linear_num_key_heads n_groups"),
    (4, "linear_num_value_heads"),
    (False, "use_mamba_kernels"),
    # Scales and caps
    (2.0, "final_logit_softcapping attn_logit_softcapping logits_soft_cap output_logit_soft_cap"),
    (1.5, "embedding_multiplier logits_scaling clip_qkv"),
    (0.7, "logit_scale residual_multiplier lm_head_multiplier"),
    (0.3, "attention_multiplier"),
    (24, "query_pre_attn_scalar"),
    (True, "is_decoder"),
]
SHRUNK = {field: value for value, fields in _SHRUNK for field in fields.split()}

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}  # latent attention has no grouped queries
_GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 2}
_GEMMA3N = {
    "num_hidden_layers": 4,
    "layer_types": _SLIDING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
}
_LLAMA4 = {"no_rope_layers": [1, 0], "interleave_moe_layer_step": 2, "floor_scale": WINDOW, "num_experts_per_tok": 1}
_ONE_CHUNK = {"chunk_size": CONTEXT}  # in transformers 5.3, these families' later chunks leak into earlier ones
_MUSICGEN = {
    "text_encoder": {"model_type": "t5", "vocab_size": VOCABULARY, "d_model": 64, "d_ff": 64, "num_layers": 1},
    "audio_encoder": {"model_type": "encodec", "hidden_size": 16, "num_filters": 4, "codebook_size": 64},
    "decoder": {"vocab_size": VOCABULARY, "hidden_size": 64, "ffn_dim": 64, "num_hidden_layers": 2},
}
_GEMMA4 = _SLIDING | {"global_head_dim": 32}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_DELTA = {"rms_norm_eps": 0.01}  # a delta rule's output may be near 0, where its norm would magnify rounding errors
_QWEN3_5 = _LINEAR | _DELTA | {"head_dim": 32, "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_BLT_LOCAL = {"hidden_size_global": 128, "num_key_value_heads": 4}
_VISION = {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64, "image_size": 28}

# What the rules above miss or get wrong. A key that ends in `_config` changes that part's config.
OVERRIDES: dict[str, dict[str, Any]] = {
    "afmoe": _SLIDING | {"mup_enabled": True},
    "axk1": _LATENT,
    "axk2": _LATENT,
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config": _BLT_LOCAL,
        "decoder_config": _BLT_LOCAL,
        "global_config": {"hidden_size": 128},
    },
    "cohere2": _SLIDING,
    "cohere2_moe": _SLIDING,
    "cohere_compass_text": _SLIDING
    | {"rope_parameters": {kind: _ROPE | {"mrope_section": [3, 3, 2]} for kind in _SLIDING["layer_types"]}},
    "cwm": _SLIDING,
    # transformers 5.3 runs DBRX only if the experts are as wide as the model.
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 64}},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT | _GROUPED_EXPERTS,
    "deepseek_v32": _LATENT,
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": WINDOW},
        "mlp_layer_types": ["hash_moe", "moe"],
        "num_key_value_heads": 1,
        "o_groups": 2,
        "o_lora_rank": 32,
    },
    "dots1": _GROUPED_EXPERTS,
    "dory": {"initializer_range": 0.3},  # it divides its scales by that, and so the noise that they are given
    "dots3_note": {
        "text_config": _LATENT,
        "vision_config": {"mlp_layer_types": ["dense", "sparse"], "adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    },
    "dots3_note_text": _LATENT,
    "emu3": {
        "vq_config": {"codebook_size": 8, "base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1},
        "vocabulary_map": {"<image>": IMAGE_ID, "<|extra_200|>": IMAGE_ID + 1},
    },
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "exaone4": _SLIDING,
    "exaone_moe": _SLIDING,
    "falcon": {"new_decoder_architecture": True},
    "falcon_h1": {
        "mamba_d_ssm": 128,
        "mlp_multipliers": [0.8, 1.2],
        "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7],
        **dict.fromkeys(("attention_in_multiplier", "key_multiplier", "ssm_out_multiplier"), 0.8),
        **dict.fromkeys(("attention_out_multiplier", "ssm_in_multiplier"), 1.2),
    },
    "flint": _SLIDING | {"mlp_only_layers": [0]},
    "gemma3": {
        "text_config": _SLIDING | {"final_logit_softcapping": None, "attn_logit_softcapping": None},
        "vision_config": {"image_size": 32},
        "mm_tokens_per_image": 4,
    },
    "gemma3_text": _SLIDING | {"attn_logit_softcapping": None},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": _GROUPED_EXPERTS,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _LATENT,
    "got_ocr2": {"vision_config": {"image_size": 64, "output_channels": 16, "global_attn_indexes": [1]}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "inkling_text": {"logits_mup_width_multiplier": 1.5},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"text_config": _LLAMA4, "vision_config": _VISION},
    "llama4_text": _LLAMA4,
    "longcat_flash": _LATENT | {"num_hidden_layers": 4, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": _LATENT,
    "minimax": _LINEAR | {"block_size": WINDOW, "mlp_alpha_factor": 1.2, "linear_attn_beta_factor": 0.8},
    "mllama": {
        "text_config": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": _VISION | {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    },
    "modernbert-decoder": {"global_attn_every_n_layers": 2, "local_attention": 2 * WINDOW},
    "mpt": {"logit_scale": None},  # transformers' model does not read it
    "musicgen": _MUSICGEN,
    "musicgen_melody": _MUSICGEN,
    "nemotron_h": _ONE_CHUNK,
    "olmo3": _SLIDING,
    "olmo_hybrid": _LINEAR,
    "qwen2_moe": {"mlp_only_layers": [0], "max_window_layers": 2},
    "qwen3_5": {"text_config": _QWEN3_5},
    "qwen3_5_moe": {"text_config": _QWEN3_5},
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen3_next": _LINEAR | _DELTA | {"mlp_only_layers": [0]},
    "qwen4_exp": {"text_config": {"rms_norm_eps": 1e-4}},
    "qwen4_exp_text": {"rms_norm_eps": 1e-4},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": CONTEXT,
    },
    "rwkv": {"rescale_every": 1},  # outside training, transformers then scales the weights in place
    "sarvam_mla": _LATENT,
    "smollm3": {"no_rope_layer_interval": 2},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "youtu": _LATENT | {"pad_token_id": None},  # transformers would zero that row of the tied head on loading
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "adapter_rank": 8,
        "num_key_value_heads": 4,
        **_ONE_CHUNK,
    },
    "zaya": {"num_experts_per_tok": 1},
}

_REASONS = {
    "an encoder with a switch that makes it causal": """
        bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert roberta
        roberta-prelayernorm roc_bert roformer xlm xlm-roberta xlm-roberta-xl xmod""",
    "the decoder of an encoder-decoder model": """
        bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart prophetnet trocr""",
    "an audio model": "moshi musicgen musicgen_melody whisper",
    "a permutation language model, which predicts a token at its own position": "xlnet",
    "a draft model, which runs on another model's hidden states": "gemma4_assistant gemma4_unified_assistant",
    "another name of gpt2": "gpt-sw3",
    "another name of llama": "code_llama",
}
LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names.split() if name in MODEL_TYPES}
"""The types that are no decoder-only text family, each with the reason."""


def _shrink(config_class: type, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that make a config of this class, and each of its parts, tiny."""
    fields = inspect.signature(config_class).parameters
    arguments = {name: SHRUNK[name] for name in fields if name in SHRUNK}
    dropouts = [name for name in fields if name.endswith(("dropout", "pdrop", "dropout_prob", "layerdrop"))]
    arguments |= {name: 0.0 for name in dropouts if fields[name].default}
    arguments |= overrides
    for name in getattr(config_class, "sub_configs", {}):
        if name.endswith("_config") and (part := getattr(config_class(), name, None)) is not None:
            named = {"model_type": part.model_type} if config_class.sub_configs[name] is transformers.AutoConfig else {}
            arguments[name] = named | _shrink(type(part), overrides.get(name, {}))
    return arguments


def tiny_config(model_type: str) -> transformers.PretrainedConfig:
    """Returns a config of that type with a width of 64 and as few layers as have one of each kind."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrink(config_class, copy.deepcopy(OVERRIDES.get(model_type, {}))))


def _model_class(config: transformers.PretrainedConfig) -> Any:
    """Returns the class that such a checkpoint is saved from, which has all towers of a multimodal model."""
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if config.model_type.startswith("musicgen"):
        return transformers.AutoModelForTextToWaveform
    return transformers.AutoModelForCausalLM


def _runnable(config: transformers.PretrainedConfig) -> transformers.PretrainedConfig:
    """Leaves out Gemma 3n's other towers. They need timm, which is no dependency."""
    return config.text_config if config.model_type == "gemma3n" else config


def _create(config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    return _model_class(_runnable(config)).from_config(copy.deepcopy(_runnable(config)))


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """Adds noise to the family's own initial values. At those, positions, norms and biases barely change the logits."""
    for name, weight in model.named_parameters():
        weight += torch.randn_like(weight) * (0.05 if "embed" in name else 0.1)
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point() and not buffer.any():
            buffer += 0.1 * torch.randn_like(buffer)


def write_tokenizer(folder: Path) -> None:
    """Writes a tokenizer that has a token for each byte, adds none by itself, and has no chat template."""
    pieces = [*SPECIAL_TOKENS.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": False, **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def build(model_type: str, folder: Path | str) -> transformers.PreTrainedModel:
    """Saves a tiny model of that type and its tokenizer in `folder`, and returns the model, the same every time."""
    config = tiny_config(model_type)
    with torch.device("meta"):  # a size that no rule knows would otherwise fill the memory
        if (size := _create(config).num_parameters()) > 30e6:
            raise ValueError(f"{model_type} still has {size:,} parameters. Give its sizes in OVERRIDES.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        model = _create(config)
        _randomize(model)
    model.save_pretrained(folder)
    if _runnable(config) is not config:  # the text tower goes under the names that it has in the whole model
        file = Path(folder) / "model.safetensors"
        tensors = {name.replace("model.", _TOWER, 1): tensor for name, tensor in load_file(file).items()}
        save_file(tensors, file, metadata={"format": "pt"})
        config.save_pretrained(folder)
    write_tokenizer(Path(folder))
    return model.eval()


def load(folder: Path | str) -> tuple[transformers.PreTrainedModel, dict[str, Any]]:
    """Loads a folder with transformers alone, in fp32 with eager attention. Also returns its report of the keys."""
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if _runnable(config) is not config:
        tensors = load_file(Path(folder) / "model.safetensors")
        options["state_dict"] = {name.replace(_TOWER, "model."): tensor for name, tensor in tensors.items()}
        return transformers.Gemma3nForCausalLM.from_pretrained(None, config=config.text_config, **options)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if report["missing_keys"]:  # Emu3's causal class finds none of its weights in a whole checkpoint
        model, report = _model_class(config).from_pretrained(folder, **options)
    if config.model_type == "recurrent_gemma":  # transformers 5.3 loads it with uninitialized rotary frequencies
        for name, buffer in _create(config).named_buffers():
            model.get_buffer(name).copy_(buffer)
    if config.model_type in ("marian", "pegasus"):  # loading unfreezes the table of sines that their classes freeze
        model.model.decoder.embed_positions.requires_grad_(False)
    return model, report


def forward(model: transformers.PreTrainedModel, ids: list[int], **options: Any) -> Any:
    """Runs one unpadded sequence without a cache. Some families are causal only if they are given a mask."""
    inputs = torch.tensor([ids])
    if model.config.model_type == "gemma3":  # it trains only if it is told that no token is an image's
        options["token_type_ids"] = torch.zeros_like(inputs)
    return model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False, **options)


def token_losses(
    model: transformers.PreTrainedModel, prompt: list[int], reply: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the loss of each token of the reply, and the routers' load-balancing loss times its coefficient."""
    config = model.config.get_text_config()
    weights = [getattr(config, name, None) for name in ("router_aux_loss_coef", "aux_loss_coef")]
    weights.append(getattr(getattr(config, "ffn_config", None), "moe_loss_weight", None))
    weight = next(filter(None, weights), 0.0)
    balancing_loss = getattr(inspect.getmodule(type(model)), "load_balancing_loss_func", None) if weight else None
    routed: list[torch.Tensor] = []  # transformers does not collect the router logits of DBRX and Granite

    def route(router: Any, inputs: tuple[torch.Tensor]) -> None:
        routed.append(inputs[0].flatten(0, -2) @ next(router.parameters()).T)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("ffn.router", "block_sparse_moe.router")):
                hooks.enter_context(module.register_forward_pre_hook(route))
        output = forward(model, (prompt + reply)[:-1], **({"output_router_logits": True} if balancing_loss else {}))
    losses = torch.nn.functional.cross_entropy(output.logits[0, -len(reply) :], torch.tensor(reply), reduction="none")
    aux_loss = output.aux_loss if balancing_loss else 0.0
    if balancing_loss and routed and not aux_loss:
        aux_loss = balancing_loss(tuple(routed), routed[0].shape[-1], SHRUNK["num_experts_per_tok"])
    return losses, torch.as_tensor(0.0 if aux_loss is None else weight * aux_loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_type", choices=MODEL_TYPES, metavar="MODEL_TYPE")
    parser.add_argument("folder", type=Path)
    build(**vars(parser.parse_args()))
