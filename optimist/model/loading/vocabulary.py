"""The rows of the embedding and the head for tokens that a run adds, and a check for rows that were never trained."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optimist.model.loading.state_dict import LazyStateDict, WeightSource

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


def frozen_untrained_tokens(model: Any, targets: Collection[int]) -> list[int]:
    """Those that an adapter could never teach it to write. The model is on the meta device."""
    targets = [token for token in targets if token not in model.adapter.tokens]
    head = model.frozen_head() if targets else None
    return [] if head is None else [token for token in targets if is_untrained(head, token)]


def is_untrained(head: Tensor, token: int) -> bool:
    """Whether the token's row is nearly another's. No change to the hidden states can then make it the likeliest."""
    if token >= len(head):
        return False
    row = head[token].float()
    distances = torch.cat([(chunk.float() - row).norm(dim=1) for chunk in head.split(ROWS_PER_CHUNK)])
    distances[token] = torch.inf
    sample = head[:: max(1, len(head) // 1024)].float()
    return bool(distances.min() < UNTRAINED_DISTANCE * (sample - sample.mean(0)).norm(dim=1).median())
