"""Preference tuning: DPO (Rafailov et al., 2023) and SimPO (Meng et al., 2024). Each pair is one sample."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from args import ObjectiveArgs
from optimist.causal_lm import to_device
from optimist.model.log_probabilities import sequence_log_probabilities
from optimist.protocols import Batch, Head, Metrics, Objective

REFERENCE = "reference"
TIE = 1e-4  # in log-probability. Otherwise rounding would decide the first step's accuracy


def log_probabilities(hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> Tensor:
    """Of each reply: the first pair's chosen one, its rejected one, and so on."""
    targets, counts = to_device(batch.targets, hidden.device), batch.targets_per_sample().tolist()
    return sequence_log_probabilities(hidden, head, targets, counts, grad_scale)


class Preference(Objective):
    """The loss is −log σ(r(chosen) − r(rejected) − γ).

    For DPO, a reply's reward r is β (log π − log π_ref), and γ is 0. For SimPO, r is β log π / its tokens.

    Args:
        reference: For DPO, it gives `log_probabilities` under the model as the run began.
    """

    def __init__(self, args: ObjectiveArgs, reference: Callable[[Batch], Tensor] | None) -> None:
        self.name, self.reference, self.beta = args.name, reference, args.beta_or_default()
        self.gamma = args.gamma if args.name == "simpo" else 0.0

    def prepare(self, model: nn.Module, batches: list[Batch], step: int) -> list[Batch]:
        model.eval()  # dropout's noise would drown the difference from the reference
        for batch in batches if self.reference else ():
            batch.extras[REFERENCE] = self.reference(batch)  # type: ignore[misc]
        return batches

    def count(self, batch: Batch) -> float:
        return len(batch.sequences or batch.inputs) // 2

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> tuple[Tensor, Metrics]:
        return self.loss_from(log_probabilities(hidden, head, batch, grad_scale * self.beta), batch)

    def loss_from(self, policy: Tensor, batch: Batch) -> tuple[Tensor, Metrics]:
        if self.reference:
            rewards = self.beta * (policy - batch.extras[REFERENCE].to(policy))
        else:
            rewards = self.beta * policy / policy.new_tensor(batch.targets_per_sample()).clamp(min=1)
        chosen, rejected = rewards[0::2], rewards[1::2]
        margins = chosen - rejected
        metrics = {
            "reward_accuracy": (margins > TIE * self.beta).sum(),
            "reward_margin": margins.sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
        }
        return -F.logsigmoid(margins - self.gamma).sum().float(), metrics

    def identity(self) -> Any:
        return {"name": self.name, "beta": self.beta, "gamma": self.gamma}
