"""The loss's softmax as a GPU kernel. It reads a row of logits once from memory, and leaves their gradient there."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from optimist.kernels.tiled_loss import Losses

# Many threads to a row keep few rows in flight, so that the second pass finds them in the cache.
COLUMNS_AT_ONCE = 16384
WARPS = 32


def softmax_loss(
    logits: Tensor, targets: Tensor, softcap: None, scale: Tensor | None, z_loss: float
) -> tuple[Losses, Tensor | None]:
    """Each row's loss and, given a scale, the logits' gradient, which takes their place."""
    rows, width = logits.shape
    losses = Losses(*torch.empty(2, rows, device=logits.device))
    columns = min(COLUMNS_AT_ONCE, triton.next_power_of_2(width))
    warps = max(1, min(WARPS, columns // 256))
    _one_row[(rows,)](logits, targets.contiguous(), *losses, scale, z_loss, width, columns, num_warps=warps)
    return losses, None if scale is None else logits


@triton.jit
def _one_row(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    normalizers: tl.tensor,
    scale: tl.tensor,
    z_loss: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    target_logit = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)

    largest, total = float("-inf"), 0.0
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        some = tl.load(logits + columns, columns < WIDTH, float("-inf")).to(tl.float32)
        now_largest = tl.maximum(largest, tl.max(some))
        total = total * tl.exp(largest - now_largest) + tl.sum(tl.exp(some - now_largest))
        largest = now_largest
    normalizer = largest + tl.log(total)
    tl.store(losses + row, tl.where(target >= 0, normalizer - target_logit, 0.0))
    tl.store(normalizers + row, tl.where(target >= 0, normalizer, 0.0))

    if scale is not None:
        tl.debug_barrier()  # every thread has read the target's logit
        factor = tl.where(target >= 0, tl.load(scale), 0.0)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            some = tl.load(logits + columns, columns < WIDTH, float("-inf")).to(tl.float32)
            gradient = (1 + 2 * z_loss * normalizer) * tl.exp(some - normalizer) - (columns == target).to(tl.float32)
            tl.store(logits + columns, gradient * factor, columns < WIDTH)
