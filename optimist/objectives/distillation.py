"""Distillation: on fixed text (Hinton et al., 2015), or on the student's own replies (Agarwal et al., 2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from args import RunArgs
from optimist.callbacks.base import TrainerView
from optimist.data.finetune.prompt_sets import ROWS
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.interfaces import Batch, Head, Metrics, Objective
from optimist.kernels.divergence import kl_divergence
from optimist.kernels.loss import target_rows
from optimist.model.loading.backends import LoadOptions
from optimist.objectives.cross_entropy import CrossEntropy, validate_cross_entropy
from optimist.objectives.frozen_model import FrozenModel
from optimist.objectives.rollouts import Rollouts, count_tokens, pack
from optimist.utils import files


class Distillation(Objective):
    """The loss is (1 − w) t² KL + w × cross-entropy, for a temperature t and the weight w of the text."""

    def __init__(self, args: RunArgs, data: TrainingData) -> None:
        self.args = args.objective
        options = LoadOptions(trust_remote_code=args.trust_remote_code, cache=files.cache_root(args.data.cache_dir))
        self.teacher = FrozenModel(str(self.args.teacher), options)
        self.teacher.check_vocabulary(data.tokenizer)
        self.token_bytes = data.token_bytes
        self.rollouts: Rollouts | None = None
        self.is_set_up = False

    def setup(self, trainer: TrainerView, data: TrainingData) -> None:
        self.teacher.setup(trainer)
        self.rollouts = Rollouts(self.args, trainer.strategy, data) if self.args.on_policy else None
        self.is_set_up = True

    def prepare(self, model: nn.Module, batches: list[Batch], step: int) -> list[Batch]:
        if self.rollouts is None:
            return batches
        model.eval()  # the model that wrote the replies had no dropout
        groups = iter(self.rollouts.sample([row for batch in batches for row in batch.extras[ROWS]], step, 1))
        prepared = []
        for rows in (batch.extras[ROWS] for batch in batches):
            own = [next(groups) for _ in rows]
            prepared.append(
                pack([(row, group) for (_, row), group in zip(rows, own, strict=True)], count_tokens(rows, own))
            )
        return prepared

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> tuple[Tensor, Metrics]:
        if not self.is_set_up:  # DDP's warmup pass, whose gradients are dropped
            return CrossEntropy().loss(hidden, head, batch)
        weight = self.args.text_weight
        factor = (1 - weight) * self.args.temperature**2
        kl = self._divergence(hidden, head, batch, grad_scale * factor)
        text = weight * CrossEntropy().loss(hidden, head, batch, grad_scale * weight)[0] if weight else 0
        return factor * kl + text, {"kl": kl}

    @torch.no_grad()
    def validate(self, strategy: Strategy, read: ReadBatch, positions: range) -> dict[str, tuple[float, float]]:
        """On text, `val_loss` is the usual cross-entropy. On policy there is none, so it is the divergence too."""
        if self.rollouts is None:
            metrics = validate_cross_entropy(strategy, read, positions, self.token_bytes)
            return metrics | {"val_kl": strategy.evaluate_sum(read, positions, self._divergence)}
        batches = strategy.micro_batches(read, positions)
        total, count = 0.0, 0
        for before, batch in zip(batches, self.prepare(strategy.model, batches, 0), strict=True):
            total += float(strategy.forward(batch, self._divergence)) * bool(before.tokens)
            count += batch.target_count() * bool(before.tokens)
        total, targets = strategy.sum(total, count)
        return dict.fromkeys(("val_loss", "val_kl"), (total, targets))

    def identity(self) -> Any:
        settings = {name: getattr(self.args, name) for name in ("name", "on_policy", "temperature", "text_weight")}
        return settings | {"teacher": self.teacher.fingerprint()}

    def _divergence(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> Tensor:
        def against(teacher_hidden: Tensor, teacher_head: Head) -> Tensor:
            rows, teacher_rows = (target_rows(each, batch.targets)[0] for each in (hidden, teacher_hidden))
            settings = self.args.temperature, self.args.on_policy, grad_scale
            return kl_divergence((rows, head), (teacher_rows, teacher_head), *settings)

        return self.teacher.run(batch, against)
