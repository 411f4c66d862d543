"""What a run needs beside a preference objective: DPO's reference, and validation on pairs."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from args import FinetuneArgs, UsageError, ceil_div, split_evenly
from optimist import console
from optimist.callbacks.base import Callback, TrainerView
from optimist.causal_lm import CausalLM
from optimist.data.sampler import Mixture, Sampler
from optimist.data.training_data import TrainingData
from optimist.distributed.collectives import all_gather
from optimist.distributed.strategy import Strategy
from optimist.errors import RankError
from optimist.model.lora import adapter_off, has_new_adapter
from optimist.objectives.preference import Preference, log_probabilities
from optimist.protocols import Batch, Dataset, Head

_VALIDATED = {"val_loss": "loss", "val_accuracy": "reward_accuracy", "val_margin": "reward_margin"}


def preference_tuning(
    args: FinetuneArgs, model: CausalLM, data: TrainingData
) -> tuple[Preference, TrainingData, list[Callback]]:
    reference = None
    if args.objective.name == "dpo":
        reference = AdapterOff() if has_new_adapter(model) else CachedReference(data)
    objective = Preference(args.objective, reference)

    def measure(strategy: Strategy, sampler: Sampler, positions: range) -> dict[str, tuple[float, float]]:
        sums, pairs = dict.fromkeys(_VALIDATED, 0.0), 0.0
        for batch, policy in _score(strategy, sampler, positions):
            with torch.no_grad():
                loss, metrics = objective.loss_from(policy, *objective.prepare(strategy.model, [batch], 0))
            if batch.tokens:
                pairs += objective.count(batch)
                sums = {name: sums[name] + float((metrics | {"loss": loss})[key]) for name, key in _VALIDATED.items()}
        *totals, pairs = strategy.sum(*sums.values(), pairs)
        return {name: (total, pairs) for name, total in zip(sums, totals, strict=True)}

    return objective, dataclasses.replace(data, measure=measure), [reference] if reference else []


class _Reference(Callback):
    strategy: Strategy | None = None

    def on_train_start(self, trainer: TrainerView) -> None:
        self.strategy = trainer.strategy

    def __call__(self, batch: Batch) -> Tensor:
        if self.strategy is None:  # DDP's warmup pass, whose gradients are dropped
            return torch.zeros(len(batch.sequences or batch.inputs))
        return self._log_probabilities(self.strategy, batch)

    def _log_probabilities(self, strategy: Strategy, batch: Batch) -> Tensor:
        raise NotImplementedError


class AdapterOff(_Reference):
    """A new adapter starts at zero, so the model without it is the model as the run began."""

    def _log_probabilities(self, strategy: Strategy, batch: Batch) -> Tensor:
        with adapter_off(strategy.model):
            return strategy.forward(batch, log_probabilities)


class CachedReference(_Reference):
    """Scores every reply before the first step. The scores go into each checkpoint, by a hash of the reply's tokens."""

    state_key = "reference"

    def __init__(self, data: TrainingData) -> None:
        training = data.train.sources.values() if isinstance(data.train, Mixture) else [data.train]
        self.datasets: list[Dataset] = [*training, *data.validation.values()]
        self.keys, self.values = torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.float64)

    def on_train_start(self, trainer: TrainerView) -> None:
        super().on_train_start(trainer)
        if len(self.keys):
            return
        if trainer.state.step and not trainer.run_dir.is_branch:
            raise UsageError("the checkpoint has no reference log-probabilities, so this run cannot go on with DPO.")
        strategy, scores, done = trainer.strategy, dict[int, float](), 0
        console.say("Scoring every pair with the model as it is now, which is DPO's reference")
        with console.ProgressBar("Scoring", sum(map(len, self.datasets)), as_percentage=True) as bar:
            for dataset in self.datasets:
                parts = ceil_div(len(dataset), strategy.micro_batch_size * strategy.data_ranks)
                for positions in split_evenly(range(len(dataset)), parts):
                    for batch, values in _score(strategy, Sampler(dataset, 0, shuffled=False), positions):
                        scores.update(zip(_keys(batch), values.tolist(), strict=True) if batch.tokens else ())
                    bar.show(done := done + len(positions))
        everyones = [scores] if trainer.args.has_data_per_rank() else all_gather(trainer.fabric, scores)
        scores = dict(sorted(item for each in everyones for item in each.items()))
        self.keys, self.values = torch.tensor(list(scores)), torch.tensor(list(scores.values()), dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self.keys, "values": self.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keys, self.values = state["keys"], state["values"]

    def _log_probabilities(self, strategy: Strategy, batch: Batch) -> Tensor:
        keys = torch.tensor(_keys(batch))
        places = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        if batch.tokens and not self.keys[places].equal(keys):
            raise RankError(
                "the data has a pair that DPO's reference did not score when the run began. Restore the data, or "
                "start a new run from these weights with --checkpoint_dir."
            )
        return self.values[places]


def _score(strategy: Strategy, sampler: Sampler, positions: range) -> Iterator[tuple[Batch, Tensor]]:
    """This rank's micro-batches, each with the log-probabilities of its replies."""
    batches = []

    def score(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
        batches.append(batch)
        return log_probabilities(hidden, head, batch)

    results = strategy.evaluate(sampler.batch, positions, score)
    return zip(batches, (values for values, _ in results), strict=True)


def _keys(batch: Batch) -> list[int]:
    """Padding after a reply's last target is left out, so that a key does not depend on the micro-batch."""
    padded, keys = batch.padded(), []
    for inputs, targets in zip(padded.inputs, padded.targets, strict=True):
        end = len(targets) - (targets[::-1] >= 0).argmax()
        digest = hashlib.blake2b(inputs[:end].tobytes() + targets[:end].tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return keys
