"""Context parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank has a slice of the tokens. For attention it trades that for all the tokens of a slice of the heads, so any
mask and any kernel work. The last hidden states are gathered, so an objective sees the whole batch on every rank. Each
rank then has the same loss, and the mean of their gradients is that loss's gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from args import UsageError, ceil_div
from optimist.kernels.exchange import all_gather, all_to_all
from optimist.model.attention import repeat_heads
from optimist.model.native.config import Config
from optimist.model.packing import Packing


def check_has_slices(config: Config, ranks: int, tensor_parallel: int) -> None:
    if config.latent_attention:
        raise UsageError("context_parallel cannot split latent attention.", "context_parallel")
    if config.n_head % (ranks * tensor_parallel):
        divisor = f"context_parallel{' x tensor_parallel' if tensor_parallel > 1 else ''}"
        message = f"{divisor} is {ranks * tensor_parallel}, but must divide the model's {config.n_head} heads."
        raise UsageError(message, "context_parallel")


@dataclass(frozen=True)
class Slices:
    """Rows of `length` tokens, cut into equal slices for the ranks of `group`. The last may have padding."""

    group: dist.ProcessGroup
    length: int
    packing: Packing | None
    device: torch.device

    @property
    def positions(self) -> Tensor:
        """Of this rank's tokens, in their samples."""
        whole = self.packing.positions if self.packing else torch.arange(self.length, device=self.device)
        return self.own(whole[None])[0]

    def own(self, rows: Tensor) -> Tensor:
        return self._by_rank(rows)[self.group.rank()]

    def whole(self, own: Tensor) -> Tensor:
        """From (rows, slice, ...) to (rows, length, ...)."""
        return self._joined(all_gather(own, self.group))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attend: Callable[[Tensor, Tensor, Tensor, Packing | None], Tensor]
    ) -> Tensor:
        """From (rows, heads, slice, size) to (rows, slice, heads, size)."""
        ranks = self.group.size()
        groups = math.lcm(k.size(1), ranks)
        # As (ranks, rows, slice, heads, size), so that all three travel in one call.
        sent = [
            heads.to(v.dtype).unflatten(1, (ranks, -1)).permute(1, 0, 3, 2, 4)
            for heads in (q, repeat_heads(k, groups), repeat_heads(v, groups))
        ]
        received = self._joined(all_to_all(torch.cat(sent, dim=3), self.group)).transpose(1, 2)
        q, k, v = received.split([each.size(3) for each in sent], dim=1)
        returned = all_to_all(self._by_rank(attend(q, k, v, self.packing)), self.group)
        return returned.permute(1, 2, 0, 3, 4).flatten(2, 3)

    def _by_rank(self, rows: Tensor) -> Tensor:
        """From (rows, length, ...) to (ranks, rows, slice, ...)."""
        ranks = self.group.size()
        padding = ranks * ceil_div(self.length, ranks) - self.length
        padded = F.pad(rows, (0, 0) * (rows.ndim - 2) + (0, padding)) if padding else rows
        return padded.unflatten(1, (ranks, -1)).transpose(0, 1)

    def _joined(self, by_rank: Tensor) -> Tensor:
        return by_rank.transpose(0, 1).flatten(1, 2)[:, : self.length]
