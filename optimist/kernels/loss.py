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

from optim.products import onednn_matmul, repeated_linear
from optimist.causal_lm import to_device
from optimist.interfaces import Head

# Logits per chunk, and the fewest and most rows. A GPU wants few, large kernels.
CHUNK_SIZES = {"cpu": (1 << 25, 128, 1024), "cuda": (1 << 28, 512, 1 << 15), "mps": (1 << 26, 512, 1 << 15)}
LOGITS_PER_TILE = 1 << 20
LARGEST_NORMALIZER = 1e30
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
    product = as_linear(hidden, head)
    if product is None:
        terms = unfused_losses(hidden, head, targets)
        return terms.sum() if summed else terms.detach()
    options = dict(softcap=head.softcap, gradient_scale=gradient_scale, compiled=head.compiled and summed)
    total, terms = head_losses(*product, targets, kernel=head.kernel, **options)  # type: ignore[arg-type]
    return total if summed else terms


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


def unfused_losses(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """For a head that is not a plain linear layer. Each chunk's logits are computed again in the backward pass."""

    def chunk_losses(rows: Tensor, row_targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(rows).float(), row_targets, reduction="none")

    chunks = zip(hidden.flatten(0, -2).split(UNFUSED_ROWS), targets.flatten().split(UNFUSED_ROWS), strict=True)
    return torch.cat([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks])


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
) -> tuple[Tensor, Tensor]:
    """The summed loss, and each target's.

    Args:
        softcap: Applies softcap · tanh(logits / softcap) first.
        gradient_scale: The factor by which the caller will multiply the result. It changes no value, but lets fp16
            gradients be formed at their final size, where they do not underflow.
        compiled: Compiles the softmax, which pays on a GPU.
        kernel: As the option of that name.
        row_weights: Each row's factor in the gradients, where all rows have targets. They change no value.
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
    softmax = _compiled_softmax() if compiled else _softmax_loss
    is_plain = softcap is None and group is None
    if kernel == "triton" and is_plain and row_weights is None:
        from optimist.kernels.softmax_kernel import softmax_loss as softmax  # only torch's GPU builds have Triton
    options = _Options(
        dtype=dtype,
        rows=chunk_rows or chunk_rows_for(len(head.weight), device, compiled or (kernel == "triton" and is_plain)),
        softcap=softcap,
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
    scale: float
    softmax: Callable[..., tuple[Tensor, Tensor | None]]
    group: dist.ProcessGroup | None
    tiled: bool
    kernel: str
    grad_enabled: bool


@dataclass(frozen=True)
class _Head:
    """The head, and its gradients so far where they are wanted."""

    weight: Tensor
    bias: Tensor | None
    weight_grad: Tensor | None
    bias_grad: Tensor | None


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
        head = _Head(
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
            torch.zeros_like(weight, dtype=wide) if wanted[1] else None,
            torch.zeros_like(bias, dtype=wide) if wanted[2] and bias is not None else None,
        )
        terms = hidden.new_empty(len(hidden), dtype=wide)
        for start in range(0, len(hidden), options.rows):
            rows = slice(start, start + options.rows)
            grad, factors = (None if each is None else each[rows] for each in (hidden_grad, row_weights))
            chunk = (hidden[rows].to(dtype), targets[rows], head, grad, factors)
            tiled_chunk = _onednn_chunk if options.kernel == "onednn" else _tiled_chunk
            losses = tiled_chunk(*chunk) if options.tiled else None
            terms[rows] = _full_chunk(*chunk, options) if losses is None else losses
        if options.group and hidden_grad is not None:
            dist.all_reduce(hidden_grad, group=options.group)
        ctx.scale = options.scale
        ctx.save_for_backward(hidden_grad, head.weight_grad, head.bias_grad)
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        factor = output_grad / ctx.scale
        return *(None if grad is None else grad * factor for grad in ctx.saved_tensors), None, None, None


def _full_chunk(
    inputs: Tensor, targets: Tensor, head: _Head, inputs_grad: Tensor | None, factors: Tensor | None, options: _Options
) -> Tensor:
    """Returns each row's loss, writes `inputs_grad`, and adds to the head's gradients."""
    wanted = any(grad is not None for grad in (inputs_grad, head.weight_grad, head.bias_grad))
    scale = torch.full((), options.scale, device=inputs.device) if wanted else None
    scale = scale if scale is None or factors is None else scale * factors
    logits = nn.functional.linear(inputs, head.weight, head.bias)
    losses, logits_grad = options.softmax(logits, targets, options.softcap, scale)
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
    group: dist.ProcessGroup | None = None,
    first_id: int = 0,
) -> tuple[Tensor, Tensor | None]:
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
    losses = (normalizer - target_logits)[:, 0] * counted
    if scale is None:
        return losses, None
    is_target = torch.arange(logits.size(1), device=logits.device) == columns
    gradient = ((wide - normalizer).exp() - is_target.to(wide.dtype)) * (counted * scale)[:, None]
    if softcap is not None:
        gradient = gradient * (1 - (wide / softcap) ** 2)
    return losses, gradient.to(logits.dtype)


@functools.cache
def _compiled_softmax() -> Callable[..., tuple[Tensor, Tensor | None]]:
    return torch.compile(_softmax_loss)


def _tiled_chunk(
    inputs: Tensor, targets: Tensor, head: _Head, inputs_grad: Tensor | None, factors: Tensor | None
) -> Tensor | None:
    """`_full_chunk` for a CPU: it works on a tile of the vocabulary while that is in the cache.

    Logits are measured from the target's instead of the largest, which is known before the first tile. The loss is
    then the log of the sum of their exponentials. Where that overflows, it adds nothing and returns None.
    """
    weight = head.weight
    bias = head.bias
    to_bits = math.log2(math.e)  # exp2 is the cheaper exponential
    target_weights = weight[targets]
    shift = (inputs * target_weights).sum(1) + (0 if bias is None else bias[targets])
    shift = -to_bits * shift
    scaled_inputs = (to_bits * inputs).T

    width = max(1, LOGITS_PER_TILE // len(inputs))
    tiles = [slice(start, start + width) for start in range(0, len(weight), width)]
    keeps_tiles = head.weight_grad is not None or head.bias_grad is not None
    odds = inputs.new_empty(len(weight) if keeps_tiles else min(width, len(weight)), len(inputs))
    normalizer, expected_weights = torch.zeros_like(shift), torch.zeros_like(inputs)
    for tile in tiles:
        tile_odds = odds[tile] if keeps_tiles else odds[: len(weight[tile])]
        torch.addmm(shift, weight[tile], scaled_inputs, out=tile_odds)
        if bias is not None:
            tile_odds.add_(bias[tile, None], alpha=to_bits)
        normalizer += tile_odds.exp2_().sum(0)
        if inputs_grad is not None:
            expected_weights.addmm_(tile_odds.T, weight[tile])
    if not (normalizer < LARGEST_NORMALIZER).all():
        return None

    factors = torch.ones_like(normalizer) if factors is None else factors.to(normalizer.dtype)
    if inputs_grad is not None:
        inputs_grad.copy_((expected_weights / normalizer[:, None] - target_weights) * factors[:, None])
    if head.weight_grad is not None:
        inputs = inputs * factors[:, None]
        normalized_inputs = inputs / normalizer[:, None]
        for tile in reversed(tiles):
            head.weight_grad[tile].addmm_(odds[tile], normalized_inputs)
        head.weight_grad.index_add_(0, targets, inputs, alpha=-1)
    if head.bias_grad is not None:
        head.bias_grad.addmv_(odds, factors / normalizer).index_add_(0, targets, factors, alpha=-1)
    return normalizer.log()


def _onednn_chunk(
    inputs: Tensor, targets: Tensor, head: _Head, inputs_grad: Tensor | None, factors: Tensor | None
) -> Tensor | None:
    """`_tiled_chunk` with oneDNN's products, which cannot accumulate. In bf16, tiles are added up in fp32."""
    weight = head.weight
    bias = head.bias
    wide = torch.promote_types(inputs.dtype, torch.float32)
    target_weights = weight[targets].to(wide)
    to_bits = math.log2(math.e)
    scaled_inputs = to_bits * inputs
    target_bits = (scaled_inputs * target_weights).sum(1) + (0 if bias is None else to_bits * bias[targets].to(wide))
    shift = -target_bits.to(inputs.dtype)  # the product adds it as a bias, before it rounds to bf16
    shifted_logits = repeated_linear(scaled_inputs, shift)

    width = max(1, 2 * LOGITS_PER_TILE // len(inputs))  # oneDNN has a larger cost per call
    tiles = [slice(start, start + width) for start in range(0, len(weight), width)]
    kept = []
    normalizer = torch.zeros_like(target_bits)
    expected_weights = torch.zeros_like(target_weights)
    for tile in tiles:
        odds = shifted_logits(weight[tile])
        if bias is not None:
            odds.add_(bias[tile, None], alpha=to_bits)
        normalizer += odds.exp2_().sum(0)
        if inputs_grad is not None:
            expected_weights += onednn_matmul(weight[tile].T, odds).T if weight.dtype == wide else odds.T @ weight[tile]
        if head.weight_grad is not None or head.bias_grad is not None:
            kept.append((tile, odds))
    if not (normalizer < LARGEST_NORMALIZER).all():
        return None

    factors = torch.ones_like(normalizer) if factors is None else factors.to(normalizer.dtype)
    if inputs_grad is not None:
        inputs_grad.copy_((expected_weights / normalizer[:, None] - target_weights) * factors[:, None])
    if head.weight_grad is not None:
        weighted = inputs * factors[:, None]
        expected_inputs = repeated_linear((weighted / normalizer[:, None]).to(inputs.dtype).T)
        for tile, odds in reversed(kept):
            head.weight_grad[tile] += expected_inputs(odds)
        head.weight_grad.index_add_(0, targets, weighted, alpha=-1)
    if head.bias_grad is not None:
        for tile, odds in kept:
            head.bias_grad[tile].addmv_(odds.to(wide), factors / normalizer)
        head.bias_grad.index_add_(0, targets, factors, alpha=-1)
    return normalizer.log() - (target_bits + shift) / to_bits
