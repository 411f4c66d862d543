"""Collectives with gradients. Each backward pass is the exact transpose, so the ranks' gradients add up."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sends `parts[i]` to rank i. Entry i of the result is what rank i has sent here."""
    return _AllToAll.apply(parts, group)


def all_gather(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's tensor, stacked."""
    return all_to_all(own.expand(group.size(), *own.shape), group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        sent = parts.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_to_all(grad, ctx.group), None
