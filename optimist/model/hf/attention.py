"""An attention implementation for transformers that keeps packed samples apart, at the cost of each sample alone.

transformers' own way is one dense mask over the packed row, whose cost grows with the square of that row's length.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from optimist.model.attention import attend, plain_attention
from optimist.model.cached_attention import CachedPass, Kernel, additive_mask, grouped_attention
from optimist.model.packing import Packing

PACKED = "optimist_packed"

Layout = Packing | CachedPass | None
"""None is for whole rows."""
_current: ContextVar[tuple[Layout, str, int]] = ContextVar("packing")


class _PackedMask:
    """Stands in for the mask, so it also reaches a block that activation checkpointing runs again.

    Attributes:
        allows: The layer's pattern, as a function of batch, head, query and key indices.
        window: How many tokens a query sees in a sample of `length`, or None for another pattern, such as chunks.
    """

    def __init__(self, packing: Layout, kernel: str, length: int, allows: Callable[..., Tensor]) -> None:
        self.packing, self.kernel, self.allows = packing, kernel, allows
        self.window = None if isinstance(packing, CachedPass) else self._find_window(length)

    def pattern(self, queries: Tensor, keys: Tensor) -> Tensor:
        zero = queries.new_zeros(())
        return self.allows(zero, zero, queries, keys)

    def _find_window(self, length: int) -> int | None:
        """On the CPU, from the last row and the diagonals at a window's edges."""
        positions = torch.arange(length)
        try:
            window = int(self.pattern(positions[-1:], positions).sum())
        except RuntimeError:  # the pattern holds tensors on a GPU
            return None
        inside = [self.pattern(positions[back:], positions[: length - back]) for back in (0, max(0, window - 1))]
        outside = [
            self.pattern(positions[window:], positions[: length - window]),
            self.pattern(positions[:-1], positions[1:]),
        ]
        return window if torch.cat(inside).all() and not torch.cat(outside).any() else None


@contextmanager
def packed(packing: Layout, kernel: str, length: int = 0) -> Iterator[None]:
    """Wraps a forward pass of a model whose attention implementation is `PACKED`.

    `kernel` is sdpa or eager, and `length` that of the longest sample.
    """
    token = _current.set((packing, kernel, length))
    try:
        yield
    finally:
        _current.reset(token)


def _make_mask(mask_function: Callable[..., Tensor], **_: Any) -> _PackedMask:
    return _PackedMask(*_current.get(), mask_function)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _PackedMask, **options: Any
) -> tuple[Tensor, None]:
    function = _attend_in_layout if attention_mask.packing is None else _outside_the_graph
    return function(module, query, key, value, attention_mask, options).contiguous(), None


def _attend_in_layout(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: _PackedMask, options: dict[str, Any]
) -> Tensor:
    scale = options.get("scaling")
    kernel: Kernel | None = None
    if mask.kernel == "eager":
        kernel = partial(_eager_attention, module, options)
    elif options.get("dropout"):
        kernel = partial(plain_attention, scale=scale, dropout=options["dropout"])
    if isinstance(mask.packing, CachedPass):
        kernel = kernel or partial(grouped_attention, scale=scale)
        return mask.packing.attend(query, key, value, kernel, mask.pattern)
    if mask.window is None:
        kernel = partial(_with_dense_mask, kernel or partial(plain_attention, scale=scale), mask)
    return attend(query, key, value, mask.packing, mask.window, scale, kernel)


_outside_the_graph = torch.compiler.disable(_attend_in_layout)  # or each set of lengths would need a graph of its own


def _eager_attention(
    module: nn.Module, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None
) -> Tensor:
    """The family's own, which knows its soft caps and attention sinks."""
    function = sys.modules[type(module).__module__].eager_attention_forward
    return function(module, q, k, v, additive_mask(allowed, q), **options)[0]


def _with_dense_mask(kernel: Kernel, mask: _PackedMask, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
    positions = torch.arange(q.size(2), device=q.device)
    return kernel(q, k, v, mask.pattern(positions[:, None], positions).expand(1, 1, q.size(2), q.size(2)))


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _make_mask)
