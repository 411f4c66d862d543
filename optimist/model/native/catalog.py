"""The models that have a name: litgpt's, and ours."""

import difflib
from typing import Any

import litgpt.config
import litgpt.model

from args import UsageError

_GPT2 = dict(
    block_size=1024,
    vocab_size=50257,
    padding_multiple=64,
    rotary_percentage=0.0,
    parallel_residual=False,
    gelu_approximate="tanh",
    learned_positions=True,
    tie_embeddings=True,
    init_std=0.02,
    dropout=0.1,
    attention_dropout=0.1,
    embedding_dropout=0.1,
)
_OPT = dict(_GPT2, block_size=2048, vocab_size=50272, padding_multiple=16, position_offset=2, init_std=0.006)
_OPT |= dict(mlp_class_name="ReLUMLP", embedding_dropout=0.0)
OUR_MODELS: dict[str, dict[str, Any]] = {
    "gpt2": dict(_GPT2, n_layer=12, n_head=12, n_embd=768),
    "gpt2-medium": dict(_GPT2, n_layer=24, n_head=16, n_embd=1024),
    "gpt2-large": dict(_GPT2, n_layer=36, n_head=20, n_embd=1280),
    "gpt2-xl": dict(_GPT2, n_layer=48, n_head=25, n_embd=1600),
    "opt-125m": dict(_OPT, n_layer=12, n_head=12, n_embd=768),
    "opt-1.3b": dict(_OPT, n_layer=24, n_head=32, n_embd=2048),
    "opt-6.7b": dict(_OPT, n_layer=32, n_head=32, n_embd=4096),
    "opt-175b": dict(_OPT, n_layer=96, n_head=96, n_embd=12288),
    # It names no vocabulary, so it takes any tokenizer's.
    "optimist-tiny": dict(
        block_size=256,
        n_layer=3,
        n_head=4,
        n_embd=128,
        intermediate_size=352,
        padding_multiple=64,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    ),
}


def named_fields(name: str) -> dict[str, Any]:
    if (ours := name.removeprefix("openai-community/").removeprefix("facebook/")) in OUR_MODELS:
        return {"name": ours, **OUR_MODELS[ours]}
    known = dict(litgpt.config.name_to_config)
    for fields in litgpt.config.configs:
        hub = fields["hf_config"]
        known.setdefault(hub["name"], fields)
        known.setdefault(f"{hub['org']}/{hub['name']}", fields)
    if name not in known:
        nearest = difflib.get_close_matches(name, [*OUR_MODELS, *known], n=3, cutoff=0.4)
        advice = f"The nearest are: {', '.join(nearest)}." if nearest else "`litgpt pretrain list` lists litgpt's."
        raise UsageError(f"model_name: there is no model {name!r}. {advice}", "model_name")
    return {"vocab_size": litgpt.Config.vocab_size, **known[name]}
