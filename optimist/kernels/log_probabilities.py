"""Each sequence's log-probability, with a gradient, and without the full logits.

The fused loss forms its gradients in the forward pass, as those of a plain sum. Here each sequence gets a weight that
is known only later.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimist.causal_lm import to_device
from optimist.interfaces import Head
from optimist.kernels.loss import LinearWeights, as_linear, head_losses, target_rows, unfused_losses

HeadLosses = Callable[..., tuple[Tensor, Tensor]]


def sequence_log_probabilities(
    hidden: Tensor, head: Head, all_targets: np.ndarray, counts: list[int], gradient_scale: float = 1.0
) -> Tensor:
    """In float64, or float32 on MPS. `counts` has each sequence's number of targets, in the order of `all_targets`."""
    hidden, targets = target_rows(hidden, all_targets)
    product = as_linear(hidden, head)
    if product is None:
        return -_sums(unfused_losses(hidden, head, targets).terms, counts)
    hidden, linear = product
    device = hidden.device.type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def losses(
        rows: Tensor, weights: LinearWeights, row_targets: Tensor, row_weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scale = gradient_scale if row_weights is None else 1.0  # those have the final size already
        with torch.autocast(device, *autocast):  # also in the backward pass
            options: Any = dict(softcap=head.softcap, gradient_scale=scale, kernel=head.kernel, row_weights=row_weights)
            return head_losses(rows, weights, row_targets, **options)

    if not torch.is_grad_enabled():
        return -_sums(losses(hidden, linear, targets)[1], counts)
    return -_SequenceLosses.apply(hidden, linear.weight, linear.bias, targets, counts, losses)


class _SequenceLosses(torch.autograd.Function):
    """A frozen head's gradients are formed at once, and weighted later. A trained one's logits are computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        counts: list[int],
        losses: HeadLosses,
    ) -> Tensor:
        ctx.counts = counts
        ctx.losses = losses
        ctx.trains_head = any(ctx.needs_input_grad[1:3])
        if ctx.trains_head:
            ctx.save_for_backward(hidden, weight, bias, targets)
            return _sums(losses(hidden, LinearWeights(weight, bias), targets)[1], counts)
        with torch.enable_grad():
            rows = hidden.detach().requires_grad_()
            total, terms = losses(rows, LinearWeights(weight, bias), targets)
            ctx.save_for_backward(*torch.autograd.grad(total, rows))
        return _sums(terms, counts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        by_row = weights.float()[to_device(np.repeat(np.arange(len(ctx.counts)), ctx.counts), weights.device)]
        if not ctx.trains_head:
            (grad,) = ctx.saved_tensors
            return (grad * by_row[:, None]).to(grad.dtype), *[None] * 5
        *saved, targets = ctx.saved_tensors
        inputs: list[Any] = [None if each is None else each.detach().requires_grad_() for each in saved]
        with torch.enable_grad():
            ctx.losses(inputs[0], LinearWeights(*inputs[1:]), targets, by_row)[0].backward()
        return *(None if each is None else each.grad for each in inputs), *[None] * 3


def _sums(terms: Tensor, counts: list[int]) -> Tensor:
    """Sums of hundreds are subtracted from each other later, so fp32 would round away small margins."""
    wide = terms if terms.is_mps else terms.double()
    return wide if set(counts) <= {1} else torch.stack([part.sum() for part in wide.split(counts)])
