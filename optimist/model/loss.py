"""The head and the cross-entropy as one operation, a few rows at a time, so that the full logits never exist.

Each chunk's gradients are formed while its logits are at hand, in the forward pass. Nothing is computed twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Logits per chunk. A CPU wants them near its cache, and a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28}
FEWEST_ROWS = 256

ChunkLoss = Callable[[Tensor, Tensor, float | None, Tensor | None], tuple[Tensor, Tensor | None]]


def head_loss(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    *,
    softcap: float | None = None,
    gradient_scale: float = 1.0,
    compiled: bool = False,
    chunk_rows: int | None = None,
) -> Tensor:
    """The cross-entropy of `head(hidden)`, summed over the targets that are not negative.

    Args:
        softcap: Applies softcap · tanh(logits / softcap) first.
        gradient_scale: The factor by which the caller will multiply the result. It changes no value, but lets fp16
            gradients be formed at their final size, where they do not underflow.
        compiled: Compiles the softmax, which pays on a GPU.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    rows = chunk_rows or max(FEWEST_ROWS, CHUNK_LOGITS.get(device, 0) // head.out_features // 64 * 64)
    if device == "cpu" and dtype.itemsize >= 4 and softcap is None:
        chunk_loss: ChunkLoss = _in_place
    else:
        chunk_loss = _compiled_widened() if compiled else _widened
    scale = gradient_scale if dtype == torch.float16 else 1.0
    options = (dtype, rows, softcap, scale, chunk_loss, torch.is_grad_enabled())
    with torch.autocast(device, enabled=False):
        return _HeadLoss.apply(hidden.flatten(0, -2), head.weight, head.bias, targets.flatten(), options)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: Any) -> Tensor:
        dtype, rows, softcap, ctx.scale, chunk_loss, grad_enabled = options
        wide = torch.promote_types(dtype, torch.float32)
        wanted = [grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        hidden_grad = torch.empty_like(hidden) if wanted[0] else None
        weight_grad = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
        bias_grad = torch.zeros_like(bias, dtype=wide) if wanted[2] and bias is not None else None
        scale = torch.full((), ctx.scale, dtype=wide, device=hidden.device) if any(wanted) else None

        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        buffer = hidden.new_empty(min(rows, len(hidden)), len(weight), dtype=dtype)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs = hidden[chunk].to(dtype)
            logits = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
            if bias is not None:
                logits += bias
            losses[chunk], logits_grad = chunk_loss(logits, targets[chunk], softcap, scale)
            if logits_grad is None:
                continue
            if hidden_grad is not None:
                hidden_grad[chunk] = logits_grad @ weight
            if weight_grad is not None and dtype == wide:
                weight_grad.addmm_(logits_grad.T, inputs)
            elif weight_grad is not None:
                weight_grad += logits_grad.T @ inputs
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=wide)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = output_grad / ctx.scale
        return *(None if grad is None else grad * factor for grad in ctx.saved_tensors), None, None


def _widened(logits: Tensor, targets: Tensor, softcap: float | None, scale: Tensor | None) -> tuple[Tensor, Any]:
    """Each row's loss and, given a scale, the logits' gradient. The softmax is at least fp32."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        wide = softcap * (wide / softcap).tanh()
    counts = targets >= 0
    normalizer = wide.logsumexp(1, keepdim=True)
    losses = (normalizer - wide.gather(1, targets.clamp(min=0)[:, None]))[:, 0] * counts
    if scale is None:
        return losses, None
    is_target = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
    gradient = ((wide - normalizer).exp() - is_target.to(wide.dtype)) * (counts * scale)[:, None]
    if softcap is not None:
        gradient = gradient * (1 - (wide / softcap) ** 2)
    return losses, gradient.to(logits.dtype)


@functools.cache
def _compiled_widened() -> ChunkLoss:
    return torch.compile(_widened)


def _in_place(logits: Tensor, targets: Tensor, softcap: float | None, scale: Tensor | None) -> tuple[Tensor, Any]:
    """`_widened` for fp32 on a CPU, where fresh memory is dear and a look at the values is free."""
    counts, columns = targets >= 0, targets.clamp(min=0)[:, None]
    target_logits = logits.gather(1, columns)
    # The largest probability cannot underflow, and with the largest logit it gives the normalizer.
    largest_logits = logits.amax(1, keepdim=True)
    probabilities = torch.softmax(logits, 1, out=logits)
    chances = probabilities.gather(1, columns)
    if chances.min() > 1e-30:
        losses = -chances.log()
    else:
        losses = largest_logits - target_logits - probabilities.amax(1, keepdim=True).log()
    if scale is None:
        return losses[:, 0] * counts, None
    probabilities.scatter_(1, columns, chances - 1)
    if not counts.all():
        probabilities[~counts] = 0
    return losses[:, 0] * counts, probabilities
