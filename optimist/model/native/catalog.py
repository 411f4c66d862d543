"""The named model configs: litgpt's, plus GPT-2, OPT and optimist-tiny."""

import difflib
import re
from typing import Any

import litgpt.config

from args import UsageError

DEFAULT_MODEL = "optimist-tiny"
ROUTER_AUX_LOSS = 0.01  # the Switch Transformer's

_GPT2: dict[str, Any] = dict(block_size=1024, vocab_size=50257, padding_multiple=64, tie_embeddings=True)
_GPT2 |= dict(learned_positions=True, rotary_percentage=0.0, parallel_residual=False, gelu_approximate="tanh")
_GPT2 |= dict(dropout=0.1, attention_dropout=0.1, embedding_dropout=0.1, init_std=0.02)
_OPT = dict(_GPT2, block_size=2048, vocab_size=50272, padding_multiple=16, position_offset=2, init_std=0.006)
_OPT |= dict(mlp_class_name="ReLUMLP", embedding_dropout=0.0)
LLAMA: dict[str, Any] = dict(norm_class_name="RMSNorm", mlp_class_name="LLaMAMLP", bias=False)
LLAMA |= dict(rotary_percentage=1.0, parallel_residual=False, padding_multiple=64)
EXTRA_MODELS: dict[str, dict[str, Any]] = {
    "gpt2": dict(_GPT2, n_layer=12, n_head=12, n_embd=768),
    "gpt2-medium": dict(_GPT2, n_layer=24, n_head=16, n_embd=1024),
    "gpt2-large": dict(_GPT2, n_layer=36, n_head=20, n_embd=1280),
    "gpt2-xl": dict(_GPT2, n_layer=48, n_head=25, n_embd=1600),
    "opt-125m": dict(_OPT, n_layer=12, n_head=12, n_embd=768),
    "opt-1.3b": dict(_OPT, n_layer=24, n_head=32, n_embd=2048),
    "opt-6.7b": dict(_OPT, n_layer=32, n_head=32, n_embd=4096),
    "opt-175b": dict(_OPT, n_layer=96, n_head=96, n_embd=12288),
    # It sets no vocab_size, so it takes the tokenizer's.
    DEFAULT_MODEL: dict(LLAMA, n_layer=3, n_head=4, n_embd=128, intermediate_size=352, block_size=256),
}


# litgpt's configs do not say which models tie their head to their embedding.
_PUBLISHED_TIED = r"(code)?gemma|Llama-3\.2-[13]B|Qwen2\.5-(Coder-|Math-)?(0\.5|1\.5|3)B|Qwen3-(0\.6|1\.7|4)B|SmolLM2"


def expert_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """What `n_expert` implies for a new model."""
    if not fields.get("n_expert"):
        return {}
    defaults = {
        "mlp_class_name": "LLaMAMoE",
        "n_expert_per_token": fields.get("n_expert_per_token") or min(2, fields["n_expert"]),
    }
    if fields.get("n_expert_groups"):  # its router is litgpt's, with sigmoid scores
        return defaults
    return defaults | {"router_aux_loss_coef": ROUTER_AUX_LOSS, "balance_each_layer": True}


def is_published_tied(name: str) -> bool:
    return bool(re.match(_PUBLISHED_TIED, name, re.IGNORECASE))


def is_known(name: str) -> bool:
    try:
        named_fields(name)
    except UsageError:
        return False
    return True


def named_fields(name: str) -> dict[str, Any]:
    short_name = name.removeprefix("openai-community/").removeprefix("facebook/")
    if short_name in EXTRA_MODELS:
        return {"name": short_name, **EXTRA_MODELS[short_name]}
    known = dict(litgpt.config.name_to_config)
    for fields in litgpt.config.configs:
        hub = fields["hf_config"]
        known.setdefault(hub["name"], fields)
        known.setdefault(f"{hub['org']}/{hub['name']}", fields)
    if name not in known:
        nearest = difflib.get_close_matches(name, [*EXTRA_MODELS, *known], n=3, cutoff=0.4)
        advice = f"The nearest are: {', '.join(nearest)}." if nearest else "`litgpt pretrain list` lists litgpt's."
        raise UsageError(f"model_name: there is no model {name!r}. {advice}", "model_name")
    return {"vocab_size": litgpt.Config.vocab_size, **known[name]}
