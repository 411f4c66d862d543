"""Preference tuning: DPO (Rafailov et al., 2023) and SimPO (Meng et al., 2024). Each pair is one sample."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from args import ObjectiveArgs
from optimist.callbacks.base import TrainerView
from optimist.causal_lm import CausalLM, to_device
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.interfaces import Batch, Head, Metrics, Objective
from optimist.model.adapters.lora import adapter_off, has_new_adapter
from optimist.objectives.reference import CachedScores, log_probabilities, score

REFERENCE = "reference"
TIE = 1e-4  # in log-probability. A tie counts as half right, so DPO starts at chance whatever the rounding
_VALIDATED = {"val_loss": "loss", "val_accuracy": "reward_accuracy", "val_margin": "reward_margin"}


class Preference(Objective):
    """The loss is −log σ(r(chosen) − r(rejected) − γ).

    For DPO, a reply's reward r is β (log π − log π_ref), and γ is 0. For SimPO, r is β log π / its tokens.
    """

    state_key = "reference"
    validates_accuracy = True

    def __init__(self, args: ObjectiveArgs, model: CausalLM) -> None:
        self.name, self.beta = args.name, args.beta_or_default()
        self.gamma = args.gamma if args.name == "simpo" else 0.0
        self.has_reference = args.name == "dpo"
        self.has_new_adapter = has_new_adapter(model)
        self.cached = CachedScores()
        self.strategy: Strategy | None = None

    def setup(self, trainer: TrainerView, data: TrainingData) -> None:
        self.strategy = trainer.strategy
        if self.has_reference and not self.has_new_adapter:
            self.cached.fill(trainer, data)

    def prepare(self, model: nn.Module, batches: list[Batch], step: int) -> list[Batch]:
        model.eval()  # dropout's noise would drown the difference from the reference
        if self.has_reference:
            for batch in batches:
                batch.extras[REFERENCE] = self._reference(batch)
        return batches

    def _reference(self, batch: Batch) -> Tensor:
        if self.strategy is None:  # DDP's warmup pass, whose gradients are dropped
            return torch.zeros(len(batch.sequences or batch.inputs))
        if not self.has_new_adapter:
            return self.cached(batch)
        # A new adapter starts at zero, so the model without it is the model as the run began.
        with adapter_off(self.strategy.model):
            return self.strategy.forward(batch, log_probabilities)

    def count(self, batch: Batch) -> float:
        return len(batch.sequences or batch.inputs) // 2

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> tuple[Tensor, Metrics]:
        return self.loss_from(log_probabilities(hidden, head, batch, grad_scale * self.beta), batch)

    def loss_from(self, policy: Tensor, batch: Batch) -> tuple[Tensor, Metrics]:
        device = policy.device
        if self.has_reference:
            reference = batch.extras[REFERENCE].to(policy.dtype)
            rewards = self.beta * (policy - (to_device(reference.numpy(), device) if reference.is_cpu else reference))
        else:
            rewards = self.beta * policy / to_device(batch.targets_per_sample(), device).clamp(min=1)
        chosen, rejected = rewards[0::2], rewards[1::2]
        margins = chosen - rejected
        metrics = {
            "reward_accuracy": torch.where(margins.abs() > TIE * self.beta, margins > 0, 0.5).sum(),
            "reward_margin": margins.sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
        }
        return -F.logsigmoid(margins - self.gamma).sum().float(), metrics

    @torch.no_grad()
    def validate(self, strategy: Strategy, read: ReadBatch, positions: range) -> dict[str, tuple[float, float]]:
        sums, pairs = dict.fromkeys(_VALIDATED, 0.0), 0.0
        for batch, policy in score(strategy, read, positions):
            loss, metrics = self.loss_from(policy, *self.prepare(strategy.model, [batch], 0))
            if not batch.tokens:  # a filler, which keeps this rank in step with the others
                continue
            pairs += self.count(batch)
            for name, key in _VALIDATED.items():
                sums[name] += float((metrics | {"loss": loss})[key])
        *totals, pairs = strategy.sum(*sums.values(), pairs)
        return {name: (total, pairs) for name, total in zip(sums, totals, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return self.cached.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cached.load_state_dict(state)

    def identity(self) -> Any:
        return {"name": self.name, "beta": self.beta, "gamma": self.gamma}
