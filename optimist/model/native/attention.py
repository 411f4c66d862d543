"""litgpt's attention, extended with dropout and with packed sequences that do not attend to each other."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

import litgpt.model
import torch
from torch import Tensor

from optimist.model.attention import attend, plain_attention
from optimist.model.cached_attention import CachedPass, Pattern, additive_mask, causal, grouped_attention
from optimist.model.packing import Packing


class Attention(litgpt.model.CausalSelfAttention):
    apply_sliding_window_attention: bool
    packing: Packing | CachedPass | None = None
    tensor_rank: int | None = None
    """Tensor-parallel ranks share a random state, but each needs a different dropout mask for its heads."""
    longest_in_fp32 = 0
    """Sequences up to this length are attended in fp32 even under autocast."""

    def __init__(self, config: litgpt.Config, block_idx: int) -> None:
        super().__init__(config, block_idx)
        self.window = config.sliding_window_size if self.apply_sliding_window_attention else None
        # litgpt builds a window's mask one row at a time, and its cache refuses prompts longer than the window.
        self.apply_sliding_window_attention = False

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor | Packing | CachedPass | None = None,
        input_pos: Tensor | None = None,
        input_pos_maxp1: int | None = None,
    ) -> Tensor:
        """litgpt's blocks forward only a mask, so a `Packing` or a `CachedPass` is passed as `mask`."""
        self.packing = mask if isinstance(mask, Packing | CachedPass) else None
        cache_mask = None if input_pos is None else self._cache_mask(input_pos, cast(Tensor, mask).size(-1), x.dtype)
        return super().forward(x, cos, sin, cache_mask, input_pos, input_pos_maxp1)

    def scaled_dot_product_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if isinstance(self.packing, CachedPass):
            cached, self.packing = self.packing, None  # or the layer would keep the cache alive
            group = self.config.n_head // self.config.n_query_groups  # litgpt has repeated the keys and values
            return cached.attend(q, k[:, ::group], v[:, ::group], self._attend_cached, _pattern(self.window))
        if mask is not None:  # litgpt's own cache
            return super().scaled_dot_product_attention(q, k, v, mask)
        config = self.config
        is_usual = not (config.attention_logit_softcapping or self.dropout or self.longest_in_fp32)
        return attend(q, k, v, self.packing, self.window, self.scale, None if is_usual else self._attend)

    @property
    def dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0

    @property
    def scale(self) -> float:
        return self.mscale**2 / math.sqrt(self.config.attention_scores_scalar or self.config.head_size)

    def _attend_cached(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        if self.config.attention_logit_softcapping is None:
            return grouped_attention(q, k, v, allowed, self.scale)
        k, v = (heads.repeat_interleave(q.size(1) // k.size(1), dim=1) for heads in (k, v))
        return super().scaled_dot_product_attention(q, k, v, additive_mask(allowed, q))

    def _cache_mask(self, positions: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """An additive mask, because litgpt's soft-capped attention adds any mask to the scores."""
        distances = positions[..., None] - torch.arange(length, device=positions.device)
        masked = (distances < 0) | (distances >= (self.window or length))
        return torch.zeros_like(masked, dtype=dtype).masked_fill(masked, -math.inf).unsqueeze(-3)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        if q.size(2) <= self.longest_in_fp32 and allowed is None and torch.is_autocast_enabled(q.device.type):
            with torch.autocast(q.device.type, enabled=False):
                return self._attend(q.float(), k.float(), v.float(), None)
        if self.config.attention_logit_softcapping and not self.dropout:
            return super().scaled_dot_product_attention(q, k, v, additive_mask(allowed, q))
        shares_state = self.dropout and self.tensor_rank is not None
        with _fork_rng_for_rank(q.device, self.tensor_rank or 0) if shares_state else nullcontext():
            return plain_attention(q, k, v, allowed, self.scale, self.dropout)


@functools.cache
def _pattern(window: int | None) -> Pattern:
    return causal if window is None else lambda queries, keys: causal(queries, keys) & (queries - keys < window)


@contextmanager
def _fork_rng_for_rank(device: torch.device, rank: int) -> Iterator[None]:
    seed = int(torch.randint(2**62, ())) + rank
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        generator.manual_seed(seed)
        yield
