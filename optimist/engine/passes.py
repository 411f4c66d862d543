"""Forward and backward passes over a global batch, on any layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from args import micro_batches
from optimist.data.stream import NO_TARGET, Batch, Stream
from optimist.engine.launch import sum_over_ranks


class Gradient(NamedTuple):
    loss: float
    norm: float
    """Before clipping."""
    tokens: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


@dataclass
class Passes:
    fabric: Fabric
    model: Any
    """Set up by Fabric. `model(inputs, targets=...)` is the loss summed over the targets."""
    params: list[torch.nn.Parameter]
    micro_batch_size: int
    max_norm: float | None

    def gradient(self, stream: Stream, positions: range, loss_scale: float = 1.0) -> Gradient:
        """Leaves in `.grad` the clipped gradient of the mean loss over the targets of all ranks."""
        fabric = self.fabric
        batches = list(self._own_batches(stream, positions)) or [_weightless(stream.batch(positions[:1]))]
        counts = sum(batch.target_count() for batch in batches), sum(batch.tokens for batch in batches)
        targets, tokens = sum_over_ranks(fabric, *counts)
        weight = loss_scale * fabric.world_size / max(1, targets)  # DDP takes the mean over ranks

        loss = torch.zeros((), dtype=torch.float64, device=fabric.device)
        for batch in batches:
            with fabric.no_backward_sync(self.model, enabled=batch is not batches[-1]):
                summed = self._loss(batch, weight)
                fabric.backward(summed * weight)
            loss += summed.detach()

        norm = self._unscale_and_clip(loss_scale)
        return Gradient(sum_over_ranks(fabric, loss)[0] / max(1, targets), norm, int(tokens))

    @torch.no_grad()
    def loss(self, stream: Stream, positions: range) -> tuple[float, float]:
        """The summed loss and the number of targets, over all ranks, without dropout."""
        loss, targets = torch.zeros((), dtype=torch.float64, device=self.fabric.device), 0
        self.model.eval()
        for batch in self._own_batches(stream, positions):
            loss += self._loss(batch)
            targets += batch.target_count()
        self.model.train()
        total_loss, total_targets = sum_over_ranks(self.fabric, loss, targets)
        return total_loss, total_targets

    @torch.no_grad()
    def accuracy(self, stream: Stream, positions: range) -> float:
        """The share of targets that are the model's first choice. It forms the logits of one sample at a time."""
        hits, targets = torch.zeros((), device=self.fabric.device), 0
        self.model.eval()
        for batch in self._own_batches(stream, positions, size=1):
            hits += (self.model(self._on_device(batch.inputs)).argmax(-1) == self._on_device(batch.targets)).sum()
            targets += batch.target_count()
        self.model.train()
        total_hits, total_targets = sum_over_ranks(self.fabric, hits, targets)
        return total_hits / max(1, total_targets)

    def _own_batches(self, stream: Stream, positions: range, size: int | None = None) -> Iterator[Batch]:
        rank, ranks = self.fabric.global_rank, self.fabric.world_size
        return map(stream.batch, micro_batches(positions, rank, ranks, size or self.micro_batch_size))

    def _loss(self, batch: Batch, weight: float = 1.0) -> Tensor:
        return self.model(self._on_device(batch.inputs), targets=self._on_device(batch.targets), gradient_scale=weight)

    def _on_device(self, ids: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(ids)
        # A copy from pageable memory would wait for the GPU.
        return (
            tensor.pin_memory().to(self.fabric.device, non_blocking=True)
            if self.fabric.device.type == "cuda"
            else tensor
        )

    def _unscale_and_clip(self, loss_scale: float) -> float:
        grads = [param.grad for param in self.params if param.grad is not None]
        norm = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).norm().item() / loss_scale
        clip = min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm and math.isfinite(norm) else 1.0
        if clip != loss_scale:
            torch._foreach_mul_(grads, clip / loss_scale)
        return norm


def _weightless(batch: Batch) -> Batch:
    """What an idle rank runs, to join the reduction."""
    return Batch(batch.inputs, np.full_like(batch.targets, NO_TARGET), tokens=0)
