"""A chunk of the fused loss on a CPU, which works on a tile of the vocabulary while that is in the cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optim.products import onednn_matmul, repeated_linear

LOGITS_PER_TILE = 1 << 20
LARGEST_NORMALIZER = 1e30


class Losses(NamedTuple):
    """Each row's cross-entropy, and the log of its softmax's normalizer. Both are 0 for a row without a target."""

    terms: Tensor
    normalizers: Tensor


@dataclass(frozen=True)
class HeadState:
    """The head, and its gradients so far where they are wanted."""

    weight: Tensor
    bias: Tensor | None
    weight_grad: Tensor | None
    bias_grad: Tensor | None


def tiled_chunk(
    inputs: Tensor, targets: Tensor, head: HeadState, inputs_grad: Tensor | None, factors: Tensor | None, z_loss: float
) -> Losses | None:
    """Writes `inputs_grad`, and adds to the head's gradients.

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
    losses = Losses(normalizer.log(), normalizer.log() - shift / to_bits)
    normalizer = gradient_normalizer(normalizer, losses, z_loss)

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
    return losses


def onednn_chunk(
    inputs: Tensor, targets: Tensor, head: HeadState, inputs_grad: Tensor | None, factors: Tensor | None, z_loss: float
) -> Losses | None:
    """`tiled_chunk` with oneDNN's products, which cannot accumulate. In bf16, tiles are added up in fp32."""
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
    losses = Losses(normalizer.log() - (target_bits + shift) / to_bits, normalizer.log() - shift.to(wide) / to_bits)
    normalizer = gradient_normalizer(normalizer, losses, z_loss)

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
    return losses


def gradient_normalizer(normalizer: Tensor, losses: Losses, z_loss: float) -> Tensor:
    """The z-loss multiplies the softmax in the logits' gradient by 1 + 2 z log Z."""
    return normalizer / (1 + 2 * z_loss * losses.normalizers) if z_loss else normalizer
