"""What the attention layers see during one pass of batched generation.

Like a `Packing`, a pass has all its tokens in one row, so nothing is padded outside attention. Keys and values are
told apart by the order in which a pass attends, which also suits a model that runs a layer twice.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Layers = list[tuple[Tensor, Tensor]]
"""The keys and the values of each layer, as (rows, heads, length, size)."""
Pattern = Callable[[Tensor, Tensor], Tensor]
"""Whether a query's position may attend to a key's."""
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From queries, keys, values and what is allowed, to (rows, length, heads, size). None allows what is causal."""

PADDING_WORTH_A_CALL = 512  # keys. With more padding than this for each row, the rows attend one by one


def causal(queries: Tensor, keys: Tensor) -> Tensor:
    return queries >= keys


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, scale: float | None) -> Tensor:
    """The usual `Kernel`, given its scale."""
    rows, heads, length, size = q.shape
    if length == 1:  # a group's heads become the queries of one head, so its keys are read once and never repeated
        attended = F.scaled_dot_product_attention(q.reshape(rows, k.size(1), -1, size), k, v, allowed, scale=scale)
        return attended.reshape(rows, 1, heads, -1)
    options: dict[str, Any] = dict(is_causal=allowed is None, scale=scale, enable_gqa=heads != k.size(1))
    return F.scaled_dot_product_attention(q, k, v, allowed, **options).transpose(1, 2)


def additive_mask(allowed: Tensor | None, q: Tensor) -> Tensor:
    """For a kernel that adds its mask to the scores."""
    if allowed is None:
        allowed = q.new_ones(1, 1, q.size(2), q.size(2), dtype=torch.bool).tril()
    return torch.zeros_like(allowed, dtype=q.dtype).masked_fill(~allowed, torch.finfo(q.dtype).min)


class CachedPass(ABC):
    """`positions` has each token's position in its own sequence."""

    def __init__(self, positions: Sequence[int], device: torch.device) -> None:
        self.positions = torch.tensor(positions, device=device)
        self._layer_numbers = itertools.count()
        self._masks: dict[Any, Tensor | None] = {}

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, pattern: Pattern) -> Tensor:
        """From (1, heads, tokens, size) to (1, tokens, heads, size)."""


class Prefill(CachedPass):
    """Some prompts, each without the first `known` tokens, which it has in common with `past`.

    Attributes:
        layers: Each whole prompt's, once the pass has run.
    """

    def __init__(self, lengths: list[int], known: list[int], past: Layers, device: torch.device) -> None:
        self.spans = [range(start, stop) for start, stop in zip(known, lengths, strict=True)]
        super().__init__(list(itertools.chain(*self.spans)), device)
        self.past = past
        self.layers: list[Layers] = [[] for _ in lengths]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, pattern: Pattern) -> Tensor:
        layer = next(self._layer_numbers)
        parts = (heads.split(list(map(len, self.spans)), dim=2) for heads in (q, k, v))
        outputs = []
        for span, layers, query, *new in zip(self.spans, self.layers, *parts, strict=True):
            past = self.past[layer] if span.start else new
            key, value = (torch.cat([old[:, :, : span.start], own], dim=2) for old, own in zip(past, new, strict=True))
            layers.append((key, value))
            outputs.append(kernel(query, key, value, self._allowed(pattern, span)))
        return torch.cat(outputs, dim=1)

    def _allowed(self, pattern: Pattern, span: range) -> Tensor | None:
        if pattern is causal and not span.start:
            return None
        if (pattern, span) not in self._masks:
            keys = torch.arange(span.stop, device=self.positions.device)
            allowed = pattern(keys[span.start :, None], keys).expand(1, 1, len(span), span.stop)
            is_causal = not span.start and allowed[0, 0].equal(causal(keys[:, None], keys))
            self._masks[pattern, span] = None if is_causal else allowed  # the fastest kernels take no mask
        return self._masks[pattern, span]


class Step(CachedPass):
    """One more token for each of the first rows of `layers`, which hold sequences of those `lengths`."""

    def __init__(self, lengths: list[int], layers: Layers, device: torch.device) -> None:
        super().__init__(lengths, device)
        self.layers = layers
        self.rows = torch.arange(len(lengths), device=device)
        self.groups = [(0, len(lengths), max(lengths) + 1)]
        if max(lengths) - sum(lengths) / len(lengths) > PADDING_WORTH_A_CALL:
            self.groups = [(row, row + 1, length + 1) for row, length in enumerate(lengths)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, pattern: Pattern) -> Tensor:
        keys, values = self.layers[next(self._layer_numbers)]
        for stored, new in ((keys, k), (values, v)):
            stored[self.rows, :, self.positions] = new[0].transpose(0, 1)
        queries, allowed = q.transpose(0, 2), self._allowed(pattern)
        outputs = [
            kernel(queries[at], keys[at, :, :length], values[at, :, :length], allowed[at, ..., :length])
            for at, length in ((slice(start, stop), length) for start, stop, length in self.groups)
        ]
        return torch.cat(outputs).transpose(0, 1)

    def _allowed(self, pattern: Pattern) -> Any:
        if pattern not in self._masks:
            keys = torch.arange(max(length for _, _, length in self.groups), device=self.positions.device)
            self._masks[pattern] = pattern(self.positions[:, None], keys)[:, None, None]
        return self._masks[pattern]
