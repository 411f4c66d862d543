"""The head and the cross-entropy as one operation, a few rows at a time, so that the full logits never exist.

Each chunk's gradients are formed while its logits are at hand, in the forward pass. Nothing is computed twice.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from optimist.causal_lm import to_device
from optimist.interfaces import Head
from optimist.kernels.avx2_loss import avx2_chunk
from optimist.kernels.exchange import all_gather
from optimist.kernels.tiled_loss import HeadState, Losses, onednn_chunk, tiled_chunk

# Logits per chunk, and the fewest and most rows. A GPU wants few, large kernels.
CHUNK_SIZES = {"cpu": (1 << 25, 128, 1024), "cuda": (1 << 28, 512, 1 << 15), "mps": (1 << 26, 512, 1 << 15)}
UNFUSED_ROWS = 512


class LinearWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def target_rows(hidden: Tensor, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """The rows that have a target, and those targets. They are found on the host, which then need not wait."""
    rows = np.flatnonzero(targets >= 0)
    device = hidden.device
    return hidden.flatten(0, -2).index_select(0, to_device(rows, device)), to_device(targets.ravel()[rows], device)


def cross_entropy(
    hidden: Tensor, head: Head, targets: Tensor, *, summed: bool = True, gradient_scale: float = 1.0
) -> Tensor:
    """Summed over the targets that are not negative, or else each one's loss, which has no gradient."""
    if summed:
        return with_z_loss(hidden, head, targets, gradient_scale)[0]
    return _losses(hidden, head, targets, gradient_scale, compiled=False)[1]


def with_z_loss(hidden: Tensor, head: Head, targets: Tensor, gradient_scale: float) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy and the summed z-loss. The first has the gradient of both."""
    group = head.context_group
    if group:  # its ranks have the same rows, and each takes a part
        parts = (each.tensor_split(group.size()) for each in (hidden.flatten(0, -2), targets.flatten()))
        hidden, targets = (each[group.rank()] for each in parts)
    total, terms = _losses(hidden, head, targets, gradient_scale, head.compiled)
    z_loss = total.detach() - terms.sum()
    if group:
        total, z_loss = all_gather(torch.stack([total, z_loss]), group).sum(0)
    return total - z_loss.detach() if head.z_loss else total, z_loss.detach()


def _losses(hidden: Tensor, head: Head, targets: Tensor, scale: float, compiled: bool) -> tuple[Tensor, Tensor]:
    product = as_linear(hidden, head)
    if product is None:
        terms, normalizers = unfused_losses(hidden, head, targets)
        return (terms + head.z_loss * normalizers.square()).sum(), terms.detach()
    options: Any = dict(softcap=head.softcap, kernel=head.kernel, z_loss=head.z_loss)
    return head_losses(*product, targets, gradient_scale=scale, compiled=compiled, **options)


def as_linear(hidden: Tensor, head: Head) -> tuple[Tensor, LinearWeights] | None:
    """Inputs and weights whose product is the logits before any soft cap. None if the head is no linear layer."""
    linear: Any = head.linear
    if hasattr(linear, "as_one_product"):  # a head with an adapter
        hidden, linear = linear.as_one_product(hidden)
    elif type(linear).forward is not nn.Linear.forward:
        return None
    if head.scale == 1:
        return hidden, LinearWeights(linear.weight, linear.bias)
    return hidden * head.scale, LinearWeights(linear.weight, None if linear.bias is None else linear.bias * head.scale)


def unfused_losses(hidden: Tensor, head: Head, targets: Tensor) -> Losses:
    """For a head that is not a plain linear layer. Each chunk's logits are computed again in the backward pass."""

    def chunk_losses(rows: Tensor, row_targets: Tensor) -> Tensor:
        logits = head(rows).float()
        losses = nn.functional.cross_entropy(logits, row_targets, reduction="none")
        return torch.stack([losses, logits.logsumexp(1) * (row_targets >= 0)])

    chunks = zip(hidden.flatten(0, -2).split(UNFUSED_ROWS), targets.flatten().split(UNFUSED_ROWS), strict=True)
    return Losses(*torch.cat([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks], dim=1))


def head_losses(
    hidden: Tensor,
    head: nn.Linear | LinearWeights,
    targets: Tensor,
    *,
    softcap: float | None = None,
    gradient_scale: float = 1.0,
    compiled: bool = False,
    chunk_rows: int | None = None,
    kernel: str = "torch",
    row_weights: Tensor | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The summed loss, and each target's cross-entropy.

    Args:
        softcap: Applies softcap · tanh(logits / softcap) first.
        gradient_scale: The factor by which the caller will multiply the result. It changes no value, but lets fp16
            gradients be formed at their final size, where they do not underflow.
        compiled: Compiles the softmax, which pays on a GPU.
        kernel: As the option of that name.
        row_weights: Each row's factor in the gradients, where all rows have targets. They change no value.
        z_loss: Adds this times the square of each row's log Z to the sum (Chowdhery et al., 2022).
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    # A GPU would have to stop for the count. A simulation takes `all()` to be true, so it skips no rows either.
    if device == "cpu" and not (targets >= 0).all():
        hidden, targets = hidden[targets >= 0], targets[targets >= 0]
    weight: Tensor = head.weight
    bias: Tensor | None = head.bias
    group = None
    if isinstance(weight, DTensor):  # the vocabulary is split over tensor-parallel ranks
        group = weight.device_mesh.get_group()
        weight = weight.to_local()
        bias = bias.to_local() if isinstance(bias, DTensor) else None
    softmax: Any = _compiled_softmax() if compiled else _softmax_loss
    is_plain = softcap is None and group is None
    if kernel == "triton" and is_plain and row_weights is None:
        from optimist.kernels.softmax_kernel import softmax_loss as softmax  # only torch's GPU builds have Triton
    options = _Options(
        dtype=dtype,
        rows=chunk_rows or chunk_rows_for(len(head.weight), device, compiled or (kernel == "triton" and is_plain)),
        softcap=softcap,
        z_loss=z_loss,
        scale=gradient_scale if dtype == torch.float16 else 1.0,
        softmax=functools.partial(softmax, group=group, first_id=group.rank() * len(weight)) if group else softmax,
        group=group,
        tiled=device == "cpu" and is_plain and (dtype.itemsize >= 4 or (kernel, dtype) == ("onednn", torch.bfloat16)),
        kernel=kernel,
        grad_enabled=torch.is_grad_enabled(),
    )
    with torch.autocast(device, enabled=False):
        return _HeadLoss.apply(hidden, weight, bias, targets, row_weights, options)


def chunk_rows_for(vocabulary: int, device: str, compiled: bool = False) -> int:
    logits, fewest, most = CHUNK_SIZES[device]
    if device == "cuda" and not compiled:  # then the softmax holds several fp32 copies
        logits //= 4
    return min(most, max(fewest, 2 ** int(math.log2(logits / vocabulary))))


@dataclass(frozen=True)
class _Options:
    dtype: torch.dtype
    rows: int
    softcap: float | None
    z_loss: float
    scale: float
    softmax: Callable[..., tuple[Losses, Tensor | None]]
    group: dist.ProcessGroup | None
    tiled: bool
    kernel: str
    grad_enabled: bool


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        row_weights: Tensor | None,
        options: _Options,
    ) -> tuple[Tensor, Tensor]:
        dtype, wide = options.dtype, torch.promote_types(options.dtype, torch.float32)
        wanted = [options.grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        hidden_grad = torch.empty_like(hidden) if wanted[0] else None
        head = HeadState(
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
            torch.zeros_like(weight, dtype=wide) if wanted[1] else None,
            torch.zeros_like(bias, dtype=wide) if wanted[2] and bias is not None else None,
        )
        terms, normalizers = (hidden.new_empty(len(hidden), dtype=wide) for _ in Losses._fields)
        for start in range(0, len(hidden), options.rows):
            rows = slice(start, start + options.rows)
            grad, factors = (None if each is None else each[rows] for each in (hidden_grad, row_weights))
            chunk = (hidden[rows].to(dtype), targets[rows], head, grad, factors)
            in_tiles = {"onednn": onednn_chunk, "avx2": avx2_chunk}.get(options.kernel, tiled_chunk)
            losses = in_tiles(*chunk, options.z_loss) if options.tiled else None
            terms[rows], normalizers[rows] = losses or _full_chunk(*chunk, options)
        if options.group and hidden_grad is not None:
            dist.all_reduce(hidden_grad, group=options.group)
        ctx.scale = options.scale
        ctx.save_for_backward(hidden_grad, head.weight_grad, head.bias_grad)
        ctx.mark_non_differentiable(terms)
        return (terms + options.z_loss * normalizers.square() if options.z_loss else terms).sum(), terms

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        factor = output_grad / ctx.scale
        return *(None if grad is None else grad * factor for grad in ctx.saved_tensors), None, None, None


def _full_chunk(
    inputs: Tensor,
    targets: Tensor,
    head: HeadState,
    inputs_grad: Tensor | None,
    factors: Tensor | None,
    options: _Options,
) -> Losses:
    """Writes `inputs_grad`, and adds to the head's gradients."""
    wanted = any(grad is not None for grad in (inputs_grad, head.weight_grad, head.bias_grad))
    scale = torch.full((), options.scale, device=inputs.device) if wanted else None
    scale = scale if scale is None or factors is None else scale * factors
    logits = nn.functional.linear(inputs, head.weight, head.bias)
    losses, logits_grad = options.softmax(logits, targets, options.softcap, scale, options.z_loss)
    if logits_grad is not None:
        if inputs_grad is not None:
            inputs_grad.copy_(logits_grad @ head.weight)
        if head.weight_grad is not None and options.kernel == "triton" and inputs.dtype != head.weight_grad.dtype:
            torch.addmm(head.weight_grad, logits_grad.T, inputs, out_dtype=torch.float32, out=head.weight_grad)
        elif head.weight_grad is not None:
            head.weight_grad.add_(logits_grad.T @ inputs)
        if head.bias_grad is not None:
            head.bias_grad.add_(logits_grad.sum(0, dtype=head.bias_grad.dtype))
    return losses


def _softmax_loss(
    logits: Tensor,
    targets: Tensor,
    softcap: float | None,
    scale: Tensor | None,
    z_loss: float,
    group: dist.ProcessGroup | None = None,
    first_id: int = 0,
) -> tuple[Losses, Tensor | None]:
    """Each row's loss and, given a scale, the logits' gradient. The softmax is at least fp32.

    With a `group`, these are the logits from `first_id` on, and its other ranks have the rest.
    """
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        wide = softcap * (wide / softcap).tanh()
    counted = targets >= 0
    columns = (targets - first_id)[:, None]
    clamped = columns.clamp(0, logits.size(1) - 1)
    normalizer, target_logits = wide.logsumexp(1, keepdim=True), wide.gather(1, clamped) * (clamped == columns)
    if group is not None:
        own = torch.stack([normalizer, target_logits])
        everyone = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(everyone, own, group)
        normalizers, parts = torch.stack(everyone).unbind(1)
        normalizer, target_logits = normalizers.logsumexp(0), parts.sum(0)
    losses = Losses((normalizer - target_logits)[:, 0] * counted, normalizer[:, 0] * counted)
    if scale is None:
        return losses, None
    is_target = torch.arange(logits.size(1), device=logits.device) == columns
    softmax = (wide - normalizer).exp()
    softmax = softmax * (1 + 2 * z_loss * normalizer) if z_loss else softmax
    gradient = (softmax - is_target.to(wide.dtype)) * (counted * scale)[:, None]
    if softcap is not None:
        gradient = gradient * (1 - (wide / softcap) ** 2)
    return losses, gradient.to(logits.dtype)


@functools.cache
def _compiled_softmax() -> Callable[..., tuple[Losses, Tensor | None]]:
    compiled = torch.compile(_softmax_loss, dynamic=False)

    def for_any_rows(logits: Tensor, targets: Tensor, *others: Any, **options: Any) -> tuple[Losses, Tensor | None]:
        for tensor in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(logits, targets, *others, **options)

    return for_any_rows
