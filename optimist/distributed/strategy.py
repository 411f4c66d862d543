"""Forward and backward passes over a global batch, on any layout."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from args import ceil_div, micro_batches
from optimist.data.sampler import IGNORE_INDEX, Batch, Sampler
from optimist.distributed.data_parallel import Parallel
from optimist.engine.out_of_memory import is_out_of_memory


class Gradient(NamedTuple):
    loss: float
    norm: float
    """Before clipping."""
    targets: int
    tokens: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


@dataclass
class Passes:
    parallel: Parallel
    params: list[torch.nn.Parameter]
    micro_batch_size: int
    max_norm: float | None
    scales_the_sum: bool = False
    """Whether a loss scale multiplies a rank's summed loss, rather than its mean."""
    may_shrink: bool = False
    """Whether running out of memory halves the micro-batch. It cannot where other ranks wait in a collective."""
    count: int = 0
    """Forward passes so far, as a sign of life."""
    fetched: tuple[Sampler, range, int, list[Batch]] | None = None

    def gradient(
        self, stream: Sampler, positions: range, loss_scale: float = 1.0, upcoming: range | None = None
    ) -> Gradient:
        """Leaves in `.grad` the clipped gradient of the mean loss over the targets of all ranks.

        The `upcoming` samples are read while a GPU is still at work on these.
        """
        while True:
            try:
                return self._gradient(stream, positions, loss_scale, upcoming or range(0))
            except (RuntimeError, MemoryError) as error:
                largest = min(self.micro_batch_size, len(positions))
                if not (self.may_shrink and largest > 1 and is_out_of_memory(error)):
                    raise
            self.micro_batch_size = largest // 2
            self.parallel.module.zero_grad()
            gc.collect()  # the failed pass's tensors
            torch.cuda.empty_cache()

    def count_only(self, stream: Sampler, positions: range) -> Gradient:
        """For a step that is passed over."""
        return Gradient(math.nan, math.nan, *self._counts(self._fetch(stream, positions)))

    def _gradient(self, stream: Sampler, positions: range, loss_scale: float, upcoming: range) -> Gradient:
        parallel = self.parallel
        batches = self._fetch(stream, positions)
        targets, tokens = self._counts(batches)
        if self.scales_the_sum:
            loss_scale *= max(1, targets) / parallel.data_ranks
        weight = loss_scale * parallel.data_ranks / max(1, targets)

        loss = self._zero()
        for batch in batches:
            with parallel.accumulating(more_to_come=batch is not batches[-1]):
                summed = self._forward(batch, gradient_scale=weight)
                parallel.fabric.backward(summed * weight)
            loss += summed.detach()
        if parallel.shards:
            parallel.shards.take_gradients()
        self._fetch(stream, upcoming)

        norm = self._unscale_and_clip(loss_scale * parallel.reduction_gain)
        return Gradient(parallel.total(loss)[0] / max(1, targets), norm, targets, tokens)

    def loss(self, stream: Sampler, positions: range) -> tuple[float, float]:
        """The summed loss and the number of targets, over all ranks, without dropout."""
        loss, targets = self._zero(), 0
        with self._evaluating():
            for batch in self._own_batches(stream, positions):
                loss += self._forward(batch)
                targets += batch.target_count()
        total_loss, total_targets = self.parallel.total(loss, targets)
        return total_loss, total_targets

    def target_losses(self, stream: Sampler, positions: range) -> list[tuple[range, np.ndarray]]:
        """Each of this rank's micro-batches of packed samples, and the loss of each of its targets."""
        parts = micro_batches(positions, self.parallel.data_rank, self.parallel.data_ranks, self.micro_batch_size)
        with self._evaluating():
            losses = [self._forward(batch, summed=False) for batch in self._own_batches(stream, positions)]
        return [(part, each.float().cpu().numpy()) for part, each in zip(parts, losses, strict=False)]

    def accuracy(self, stream: Sampler, positions: range) -> float:
        """The share of targets that are the model's first choice. It forms the logits of one sample at a time."""
        hits, targets = self._zero(), 0
        with self._evaluating():
            for batch in self._own_batches(stream, positions, size=1):
                choices = self.parallel(self._on_device(batch.inputs), sequences=batch.sequences).argmax(-1)
                hits += (choices == self._on_device(batch.targets)).sum()
                targets += batch.target_count()
        total_hits, total_targets = self.parallel.total(hits, targets)
        return total_hits / max(1, total_targets)

    def _fetch(self, stream: Sampler, positions: range) -> list[Batch]:
        fetched, size = self.fetched, self.micro_batch_size
        if not (fetched and fetched[0] is stream and fetched[1:3] == (positions, size)):
            fetched = self.fetched = stream, positions, size, list(self._own_batches(stream, positions))
        return fetched[3]

    def _own_batches(self, stream: Sampler, positions: range, size: int | None = None) -> Iterator[Batch]:
        """A rank with too few runs weightless ones, to join the reduction and, under FSDP, every gather."""
        parallel, size = self.parallel, size or self.micro_batch_size
        parts = micro_batches(positions, parallel.data_rank, parallel.data_ranks, size)
        yield from map(stream.batch, parts)
        passes = ceil_div(ceil_div(len(positions), parallel.data_ranks), size)
        for _ in range((passes if parallel.shards else min(1, passes)) - len(parts)):
            batch = stream.batch(positions[:1])
            yield batch._replace(targets=np.full_like(batch.targets, IGNORE_INDEX), tokens=0)

    def _counts(self, batches: list[Batch]) -> tuple[int, int]:
        own = sum(batch.target_count() for batch in batches), sum(batch.tokens for batch in batches)
        targets, tokens = self.parallel.total(*own)
        return int(targets), int(tokens)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.parallel.module.eval()
        with torch.no_grad():
            yield
        self.parallel.module.train()

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.parallel.fabric.device)

    def _forward(self, batch: Batch, **options: Any) -> Tensor:
        self.count += 1
        inputs, targets = self._on_device(batch.inputs), self._on_device(batch.targets)
        return self.parallel(inputs, targets=targets, sequences=batch.sequences, **options)

    def _on_device(self, ids: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(ids), self.parallel.fabric.device
        # A copy from pageable memory would wait for the GPU.
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    def _unscale_and_clip(self, scale: float) -> float:
        grads: dict[Tensor, Tensor] = {param: param.grad for param in self.params if param.grad is not None}
        norm = self.parallel.whole_model.norm(grads) / scale
        clip = min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm and math.isfinite(norm) else 1.0
        if grads and clip != scale:
            torch._foreach_mul_(list(grads.values()), clip / scale)
        return norm
