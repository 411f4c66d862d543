"""The rows of the embedding and the head for tokens that a run adds, and a check for rows that were never trained."""

import dataclasses
import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.utils import console

# Rows that never were a target get the same gradients, so they end far closer to each other than trained rows do.
UNTRAINED_DISTANCE = 0.1
ROWS_PER_CHUNK = 8192


def extended(source: WeightSource, names: Collection[str], rows: int) -> WeightSource:
    """The source with `rows` rows in the tensors `names`, if it has new tokens or its adapter has more rows."""
    if not source.weights:
        return source
    is_short = any(shape[0] < rows for name, shape in source.weights.shapes.items() if name in names)
    if not (source.tokens or (source.adapter and is_short)):
        return source
    return dataclasses.replace(source, weights=with_tokens(source.weights, names, rows, source.tokens))


def with_tokens(
    weights: LazyStateDict, names: Collection[str], rows: int, tokens: Mapping[int, Sequence[int]]
) -> LazyStateDict:
    """A new token starts as the mean of the tokens that used to spell it. Any other new row is the mean of all."""

    def read(name: str) -> Tensor:
        stored = weights.read(name)
        if name not in names:
            return stored
        mean = stored.mean(0, dtype=torch.float32).to(stored.dtype)
        table = torch.cat([stored, mean.expand(max(0, rows - len(stored)), *mean.shape)])
        for token, pieces in tokens.items():
            if known := [piece for piece in pieces if piece < len(stored)]:
                table[token] = stored[known].mean(0, dtype=torch.float32)
        return table

    grown = {name: shape for name, shape in weights.shapes.items() if name in names}
    grown = {name: torch.Size([max(rows, shape[0]), *shape[1:]]) for name, shape in grown.items()}
    return LazyStateDict(weights.folder, weights.shapes | grown, read, (weights,))


def warn_of_untrained_token(model: Any, token: int, text: str) -> None:
    """For the token that ends a reply, in a model on the meta device that has an adapter."""
    head = None if token in model.adapter.tokens else model.frozen_head()
    if head is not None and is_untrained(head, token):
        fix = shlex.quote(json.dumps([text], ensure_ascii=False))
        console.warn(
            f"the end marker {text} has an untrained row in the model's head, which LoRA leaves frozen, so replies may "
            f"never stop. Train that row with --data.special_tokens {fix}, or start from the instruction-tuned model."
        )


def is_untrained(head: Tensor, token: int) -> bool:
    """Whether the token's row is nearly another's. No change to the hidden states can then make it the likeliest."""
    if token >= len(head):
        return False
    row = head[token].float()
    distances = torch.cat([(chunk.float() - row).norm(dim=1) for chunk in head.split(ROWS_PER_CHUNK)])
    distances[token] = torch.inf
    sample = head[:: max(1, len(head) // 1024)].float()
    return bool(distances.min() < UNTRAINED_DISTANCE * (sample - sample.mean(0)).norm(dim=1).median())
