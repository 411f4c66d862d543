"""The KL divergence between two models' next-token distributions, from their hidden states, a few rows at a time."""

from typing import Any

import torch
from torch import Tensor

from optimist.interfaces import Head

LOGITS_PER_CHUNK = 1 << 23


def kl_divergence(
    student: tuple[Tensor, Head],
    teacher: tuple[Tensor, Head],
    temperature: float,
    reverse: bool,
    grad_scale: float = 1.0,
) -> Tensor:
    """KL(teacher ‖ student) or its reverse, summed over the rows. As in the fused loss, gradients are formed at once.

    Where one head has more rows than the other, those are padding, and are left out.
    """
    (hidden, head), (teacher_hidden, teacher_head) = student, teacher
    with torch.no_grad():
        words = min(head(hidden[:1]).size(-1), teacher_head(teacher_hidden[:1]).size(-1))
    is_training = torch.is_grad_enabled()
    params = [param for param in head.linear.parameters() if param.requires_grad and is_training]
    hidden_grads, param_grads = [], [torch.zeros_like(param, dtype=torch.float32) for param in params]
    total, rows = hidden.new_zeros((), dtype=torch.float32), max(1, LOGITS_PER_CHUNK // words)
    for own, others in zip(hidden.detach().split(rows), teacher_hidden.split(rows), strict=True):
        own.requires_grad_(is_training)
        log_p, log_q = (
            (each[:, :words].float() / temperature).log_softmax(-1) for each in (teacher_head(others), head(own))
        )
        log_p, log_q = (log_q, log_p) if reverse else (log_p, log_q)
        divergence = (log_p.exp() * (log_p - log_q)).sum()
        total += divergence.detach()
        if is_training:
            own_grad, *grads = torch.autograd.grad(divergence * grad_scale, [own, *params])
            hidden_grads.append(own_grad)
            for param_grad, grad in zip(param_grads, grads, strict=True):
                param_grad += grad
    if not is_training:
        return total
    return _WithGradients.apply(total, [torch.cat(hidden_grads), *param_grads], grad_scale, hidden, *params)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], scale: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.scale = scale
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(grad * (factor / ctx.scale) for grad in ctx.saved_tensors)
