"""Next-token prediction."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from optimist.causal_lm import to_device
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.interfaces import Batch, Head, Metrics, Objective
from optimist.kernels.loss import cross_entropy, target_rows, with_z_loss


class CrossEntropy(Objective):
    """The mean cross-entropy over the target tokens, fused with the head. It is the default."""

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> tuple[Tensor, Metrics]:
        if batch.sequences is None:
            targets = to_device(batch.targets, hidden.device)
        else:  # prompts are long enough to repay the copy
            hidden, targets = target_rows(hidden, batch.targets)
        loss, z_loss = with_z_loss(hidden, head, targets, grad_scale)
        return loss, {"z_loss": z_loss} if head.z_loss else {}


def summed_loss(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    return CrossEntropy().loss(hidden, head, batch)[0]


def loss_per_target(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    rows, targets = target_rows(hidden, batch.targets)
    return cross_entropy(rows, head, targets, summed=False)


def validate_cross_entropy(
    strategy: Strategy, read: ReadBatch, positions: range, token_bytes: np.ndarray | None = None
) -> dict[str, tuple[float, float]]:
    """Like `Objective.validate`. With the bytes that each token stands for, it also gives the bits per byte."""
    if token_bytes is None:
        return {"val_loss": strategy.evaluate_sum(read, positions, summed_loss)}
    results = strategy.evaluate(read, positions, partial(_loss_and_bytes, token_bytes))
    own = sum((values.cpu().double() for values, _ in results), torch.zeros(3, dtype=torch.float64))
    loss, text_loss, size, targets = strategy.sum(*own.tolist(), sum(count for _, count in results))
    return {"val_loss": (loss, targets), "val_bpb": (text_loss / math.log(2), size)}


def _loss_and_bytes(token_bytes: np.ndarray, hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    """The summed loss, the part of it on tokens that stand for text, and their bytes."""
    losses, targets = loss_per_target(hidden, head, batch), batch.targets[batch.targets >= 0]
    sizes = to_device(token_bytes.take(targets, mode="clip") * (targets < len(token_bytes)), losses.device)
    return torch.stack([losses.sum(), losses[sizes > 0].sum(), sizes.sum()])
