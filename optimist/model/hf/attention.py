"""An attention implementation for transformers that keeps packed samples apart, at the cost of each sample alone.

transformers' own way is one dense mask over the packed row, whose cost grows with the square of that row's length.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from optimist.model.cached_attention import CachedPass, additive_mask, grouped_attention
from optimist.model.packing import Packing

PACKED = "optimist_packed"

_current: ContextVar[tuple[Packing | CachedPass, str]] = ContextVar("packing")


@dataclass(eq=False)
class _PackedMask:
    """Stands in for the mask, so it also reaches a block that activation checkpointing runs again."""

    packing: Packing | CachedPass
    kernel: str
    allows: Callable[..., Tensor]
    """The layer's pattern, such as a sliding window, as a function of batch, head, query and key indices."""
    _by_length: dict[int, Tensor | None] = field(default_factory=dict)

    def pattern(self, queries: Tensor, keys: Tensor) -> Tensor:
        zero = queries.new_zeros(())
        return self.allows(zero, zero, queries, keys)

    def for_sample(self, query: Tensor) -> Tensor | None:
        length = query.size(2)
        if length not in self._by_length:
            positions = torch.arange(length, device=query.device)
            allowed = self.pattern(positions[:, None], positions).expand(1, 1, length, length)
            mask: Tensor | None
            if self.kernel == "eager":
                mask = additive_mask(allowed, query)
            else:  # the fastest kernels take no mask
                mask = None if allowed[0, 0].equal(positions[:, None] >= positions) else allowed
            self._by_length[length] = mask
        return self._by_length[length]


@contextmanager
def packed(packing: Packing | CachedPass, kernel: str) -> Iterator[None]:
    """Wraps a forward pass of a model whose attention implementation is `PACKED`. `kernel` is sdpa or eager."""
    token = _current.set((packing, kernel))
    try:
        yield
    finally:
        _current.reset(token)


def _make_mask(mask_function: Callable[..., Tensor], **_: Any) -> _PackedMask:
    return _PackedMask(*_current.get(), mask_function)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _PackedMask, **options: Any
) -> tuple[Tensor, None]:
    kernel = sdpa_attention_forward
    packing = attention_mask.packing
    if attention_mask.kernel == "eager":
        kernel = sys.modules[type(module).__module__].eager_attention_forward
    if isinstance(packing, CachedPass):

        def attend(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
            if attention_mask.kernel == "eager":
                return kernel(module, q, k, v, additive_mask(allowed, q), **options)[0]
            return grouped_attention(q, k, v, allowed, options.get("scaling"))

        return packing.attend(query, key, value, attend, attention_mask.pattern).contiguous(), None
    batches = zip(*map(packing.unpack, (query, key, value)), strict=True)
    outputs = [kernel(module, q, k, v, attention_mask.for_sample(q), **options)[0] for q, k, v in batches]
    return packing.pack(outputs), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _make_mask)
