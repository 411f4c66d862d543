"""litgpt's attention, with grouped heads left to the kernel, dropout, packed samples and context parallelism."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import litgpt.model
import torch
from torch import Tensor

from optimist.model.attention import attend, plain_attention, repeat_heads
from optimist.model.cached_attention import CachedPass, Pattern, additive_mask, causal, grouped_attention
from optimist.model.native.context_parallel import Slices
from optimist.model.packing import Packing

Layout = Packing | CachedPass | Slices | None
"""How a pass's tokens are arranged. None is for whole rows."""


class Attention(litgpt.model.CausalSelfAttention):
    apply_sliding_window_attention: bool
    config: Any
    norm_q: Any
    norm_k: Any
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
        mask: Any = None,
        input_pos: Tensor | None = None,
        input_pos_maxp1: int | None = None,
    ) -> Tensor:
        """litgpt's blocks forward only a mask, so the `Layout` is passed as `mask`."""
        if input_pos is not None:  # litgpt's own cache
            mask = self._cache_mask(input_pos, mask.size(-1), x.dtype)
            return super().forward(x, cos, sin, mask, input_pos, input_pos_maxp1)
        q, k, v = self.heads(x, cos, sin)
        attended = self._attend(q, k, v, None) if mask is None else self._attend_in_layout(q, k, v, mask)
        return self.proj(attended.flatten(-2))

    def heads(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """The queries and keys, normalized and rotated, and the values. Each is (rows, heads, length, size)."""
        config = self.config
        q, k, v = self.qkv(x).split(config.qkv_rows(), dim=-1)
        if config.norm_qk and config.norm_qk_type == "olmo2":
            q, k = self.norm_q(q), self.norm_k(k)
        q, k, v = (each.unflatten(-1, (-1, config.head_size)) for each in (q, k, v))
        if config.norm_qk and config.norm_qk_type == "default":
            q, k = self.norm_q(q), self.norm_k(k)
        return self.rotate(q, cos, sin), self.rotate(k, cos, sin), v.transpose(1, 2)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """From (rows, length, heads, size) to (rows, heads, length, size)."""
        x, size = x.transpose(1, 2), self.config.rope_n_elem
        apply = litgpt.model.apply_rope_interleave if self.config.rope_interleave else litgpt.model.apply_rope
        return torch.cat([apply(x[..., :size], cos, sin), x[..., size:]], dim=-1)

    @property
    def dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0

    @property
    def scale(self) -> float:
        return self.mscale**2 / math.sqrt(self.config.attention_scores_scalar or self.config.head_size)

    @torch.compiler.disable  # or each new set of lengths would need a graph of its own
    def _attend_in_layout(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        if isinstance(layout, CachedPass):
            is_capped = self.config.attention_logit_softcapping
            kernel = self._capped if is_capped else functools.partial(grouped_attention, scale=self.scale)
            return layout.attend(q, k, v, kernel, _pattern(self.window))
        if isinstance(layout, Slices):
            return layout.attend(q, k, v, self._attend)
        return self._attend(q, k, v, layout)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None) -> Tensor:
        is_usual = not (self.config.attention_logit_softcapping or self.dropout or self.longest_in_fp32)
        return attend(q, k, v, packing, self.window, self.scale, None if is_usual else self._kernel)

    def _kernel(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        if q.size(2) <= self.longest_in_fp32 and allowed is None and torch.is_autocast_enabled(q.device.type):
            with torch.autocast(q.device.type, enabled=False):
                return self._kernel(q.float(), k.float(), v.float(), None)
        if self.config.attention_logit_softcapping:
            return self._capped(q, k, v, allowed)
        shares_state = self.dropout and self.tensor_rank is not None
        with _fork_rng_for_rank(q.device, self.tensor_rank or 0) if shares_state else nullcontext():
            return plain_attention(q, k, v, allowed, self.scale, self.dropout)

    def _capped(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        return self.scaled_dot_product_attention(q, k, v, additive_mask(allowed, q))

    def _cache_mask(self, positions: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """An additive mask, because litgpt's soft-capped attention adds any mask to the scores."""
        distances = positions[..., None] - torch.arange(length, device=positions.device)
        masked = (distances < 0) | (distances >= (self.window or length))
        return torch.zeros_like(masked, dtype=dtype).masked_fill(masked, -math.inf).unsqueeze(-3)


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
