"""From transformers 5.17 at the latest, a Qwen2 gets Qwen's way to split text, whatever its tokenizer.json says.

So one that was trained with another tokenizer is exported as a Llama with biases, which computes the same.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from args import UsageError
from optimist.data.tokenizer import Tokenizer
from optimist.export.verification import TEXT
from optimist.model.hf.config import quiet
from optimist.utils import console

_WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")


def would_lose_its_tokenizer(config: dict[str, Any], tokenizer: Tokenizer, folder: Path) -> bool:
    """`folder` has the tokenizer's files."""
    if config["model_type"] != "qwen2":
        return False
    ours = tokenizer.backend
    try:
        with quiet():
            theirs = transformers.Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
        pieces = [[piece for piece, _ in each.pre_tokenizer.pre_tokenize_str(TEXT)] for each in (ours, theirs)]
        has_merges = bool(json.loads(tokenizer.definition)["model"]["merges"])
    except Exception:  # a tokenizer of another kind, for which tokenizers raises nothing narrower
        return True
    return (has_merges and pieces[0] != pieces[1]) or theirs.encode(
        TEXT, add_special_tokens=False
    ).ids != tokenizer.encode(TEXT)


def as_llama(
    config: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]
) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
    if "sliding_attention" in transformers.Qwen2Config.from_dict(dict(config)).layer_types:
        raise UsageError(
            "a recent transformers would give a Qwen2 other token ids than this tokenizer's, and no other class has "
            "its biases and its sliding window. Export it with --format litgpt."
        )
    console.say("It is written as a Llama with biases, since transformers would replace a Qwen2's tokenizer.")

    def with_biases() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            yield name, tensor
            if name.endswith("o_proj.weight"):
                yield name.removesuffix("weight") + "bias", tensor.new_zeros(len(tensor))

    llama = {key: value for key, value in config.items() if key not in _WINDOW_KEYS}
    return llama | dict(model_type="llama", architectures=["LlamaForCausalLM"], attention_bias=True), with_biases()
