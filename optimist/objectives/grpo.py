"""GRPO (Shao et al., 2024), with DAPO's divisor and its masking of truncated completions (Yu et al., 2025)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from args import RunArgs
from optimist.callbacks.base import TrainerView
from optimist.causal_lm import CausalLM, to_device
from optimist.data.finetune.prompt_sets import ROWS, Prompts
from optimist.data.finetune.prompts import PromptRow
from optimist.data.sampler import sources_of
from optimist.data.training_data import TrainingData
from optimist.distributed.collectives import sync_errors
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.errors import DivergedError
from optimist.interfaces import Batch, Head, Metrics, Objective
from optimist.kernels.log_probabilities import sequence_log_probabilities
from optimist.model.adapters.lora import adapter_off, has_new_adapter
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.locating import starting_name
from optimist.objectives.cross_entropy import CrossEntropy
from optimist.objectives.frozen_model import FrozenModel
from optimist.objectives.rewards import Rewards
from optimist.objectives.rollouts import Episode, NumberedRow, Rollouts, count_tokens, pack
from optimist.objectives.tools import Tools
from optimist.utils.ranges import split_evenly

ADVANTAGES, REFERENCE, DIVISOR = "advantages", "reference", "divisor"
SQUARE = "val_reward_square"


class Group(NamedTuple):
    """A prompt's episodes, with their `scores` by function, their `rewards`, and which of them the loss `counts`."""

    row: PromptRow
    episodes: list[Episode]
    scores: np.ndarray
    rewards: np.ndarray
    counts: np.ndarray

    @property
    def advantages(self) -> np.ndarray:
        if np.ptp(self.rewards) == 0:
            return np.zeros_like(self.rewards)
        return (self.rewards - self.rewards.mean()) / (self.rewards.std(ddof=1) + 1e-4) * self.counts


class GRPO(Objective):
    """Each completion is trained on once, by the weights that sampled it, so the ratio is 1 and nothing is clipped.

    Attributes:
        groups: This rank's, in the latest step.
    """

    def __init__(self, args: RunArgs, model: CausalLM, data: TrainingData, tools: Tools | None) -> None:
        self.args, self.tools, self.beta = args.objective, tools, args.objective.beta_or_default()
        sets = [each for each in (*sources_of(data.train), *data.validation.values()) if isinstance(each, Prompts)]
        rows = [row for each in sets for row in each.rows]
        self.rewards = Rewards(self.args, rows, lambda: self.trainer.total_steps)
        if tools and rows[0].template:
            tools.check_template(rows[0].template)
        self.reference = None
        if self.beta and not has_new_adapter(model):
            self.reference = FrozenModel(starting_name(args)[0], LoadOptions.from_args(args))
            self.reference.check_vocabulary(data.tokenizer)
        self.rollouts: Rollouts | None = None
        self.groups: list[Group] = []

    def setup(self, trainer: TrainerView, data: TrainingData) -> None:
        self.trainer = trainer
        self.rollouts = Rollouts(self.args, trainer.strategy, data, self.tools)
        if self.reference:
            self.reference.setup(trainer)

    def prepare(self, model: nn.Module, batches: list[Batch], step: int) -> list[Batch]:
        if self.rollouts is None:  # DDP's warmup pass, whose gradients are dropped
            return batches
        model.eval()  # the model that wrote the replies had no dropout
        rows: list[list[NumberedRow]] = [batch.extras[ROWS] if batch.tokens else [] for batch in batches]
        self.groups = self._sample([row for own in rows for row in own], step, self.args.group_size)
        groups = iter(self.groups)
        return [
            self._as_batch(batch, own, [next(groups) for _ in own]) for batch, own in zip(batches, rows, strict=True)
        ]

    def count(self, batch: Batch) -> float:
        return batch.extras.get(DIVISOR, 1)

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> tuple[Tensor, Metrics]:
        if self.rollouts is None:
            return CrossEntropy().loss(hidden, head, batch)
        log_probs = self._log_probabilities(hidden, head, batch, grad_scale)
        ratio = (log_probs - log_probs.detach()).exp()
        loss = -(ratio * to_device(batch.extras[ADVANTAGES], hidden.device)).sum()
        if not self.beta:
            return loss.float(), {}
        log_odds = batch.extras[REFERENCE] - log_probs
        kl = (ratio * (log_odds.exp() - log_odds - 1)).sum() * bool(batch.extras[DIVISOR])  # Schulman's estimate
        return (loss + self.beta * kl).float(), {"kl": kl}

    def validate(self, strategy: Strategy, read: ReadBatch, positions: range) -> dict[str, tuple[float, float]]:
        """One greedy reply to each prompt."""
        own = split_evenly(positions, strategy.data_ranks)[strategy.data_rank]
        rewards = np.array([group.rewards[0] for group in self._sample(read(own).extras[ROWS] if own else [], None, 1)])
        total, squares, count = strategy.sum(float(rewards.sum()), float(np.square(rewards).sum()), len(rewards))
        return {"val_reward": (total, count), SQUARE: (squares, count)}

    def identity(self) -> Any:
        reference = self.reference.fingerprint() if self.reference else None
        return {"name": "grpo", "beta": self.beta, "temperature": self.args.temperature, "reference": reference}

    def _sample(self, rows: Sequence[NumberedRow], step: int | None, count: int) -> list[Group]:
        assert self.rollouts is not None
        self.rewards.logged.clear()
        with sync_errors(self.trainer.fabric):
            try:
                episodes = self.rollouts.sample(rows, step, count)
            except FloatingPointError as error:
                raise DivergedError(str(error)) from error
            steps_done = self.trainer.state.step if step is None else step - 1
            scores = self.rewards.score([row for _, row in rows], episodes, steps_done)
        return [
            Group(
                row,
                group,
                own,
                self.rewards.total(own),
                np.array([not (each.is_truncated and self.args.mask_truncated) for each in group]),
            )
            for (_, row), group, own in zip(rows, episodes, scores, strict=True)
        ]

    def _as_batch(self, prompts: Batch, rows: Sequence[NumberedRow], groups: list[Group]) -> Batch:
        """A completion without a gradient counts in the divisor, but is not computed."""
        kept, advantages = [], []
        for group in groups:
            places = np.flatnonzero(group.counts if self.beta else group.advantages)
            kept += [(group.row, [group.episodes[place] for place in places])] if len(places) else []
            advantages += [np.full(group.episodes[place].sampled, group.advantages[place]) for place in places]
        tokens = count_tokens(rows, [group.episodes for group in groups])
        if kept:
            batch = pack(kept, tokens)
        else:  # the ranks still run their passes together
            batch = Batch(prompts.inputs[:, :1], prompts.inputs[:, :1], tokens, [np.arange(1)])
        batch = batch if self.trainer.model.supports_packing else batch.padded()
        batch.extras[ADVANTAGES] = np.concatenate(advantages or [np.zeros(1)]).astype(np.float32)
        batch.extras[DIVISOR] = sum(
            each.sampled * int(counts)
            for group in groups
            for each, counts in zip(group.episodes, group.counts, strict=True)
        )
        if self.reference:
            batch.extras[REFERENCE] = self.reference.run(
                batch, lambda hidden, head: self._log_probabilities(hidden, head, batch)
            )
        elif self.beta:  # a new adapter starts at zero, so the model without it is the model as the run began
            with adapter_off(self.trainer.model):
                batch.extras[REFERENCE] = self.trainer.strategy.forward(batch, self._log_probabilities)
        return batch

    def _log_probabilities(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> Tensor:
        """Of each target, at the temperature at which it was sampled."""
        temperature = self.args.temperature
        head = dataclasses.replace(
            head, scale=head.scale / temperature, softcap=head.softcap and head.softcap / temperature
        )
        return sequence_log_probabilities(hidden, head, batch.targets, [1] * batch.target_count(), grad_scale)
