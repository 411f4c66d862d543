"""One optimizer step."""

import dataclasses
import hashlib
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch

from args import RunArgs
from optim import HintOverflowError, Optimistic, random_scale
from optimist.callbacks.diagnostics import Diagnostics
from optimist.callbacks.spike_guard import SpikeGuard
from optimist.data.sampler import Sampler
from optimist.distributed.collectives import sync_errors
from optimist.distributed.federated import Rounds
from optimist.distributed.strategy import Gradient, Passes
from optimist.errors import DivergedError
from optimist.planning.schedule import TrainingSchedule, TrainState
from optimist.train.optimizer import LossScaler, TrainOptimizer

NOT_FINITE, ABOVE_MAX_NORM, OVERFLOW = "non-finite gradient", "gradient above max_norm", "overflow"
NAMED = "train.skip_steps"


@dataclass
class Stepper:
    args: RunArgs
    plan: TrainingSchedule
    stream: Sampler
    passes: Passes
    optimizer: TrainOptimizer
    progress: TrainState
    loss_scale: LossScaler | None = None
    diagnostics: Diagnostics | None = None
    guard: SpikeGuard | None = None
    rounds: Rounds | None = None

    def step(self) -> dict[str, Any]:
        """Trains on the next global batch, advances `progress`, and returns the step's metrics."""
        progress = self.progress
        size, positions = self._next_batch()
        progress.step += 1
        progress.cursor += size
        progress.samples += size
        rate = self.plan.rate(progress.step, progress.samples) * progress.rate_factor
        self.optimizer.set_rate(rate)
        self._seed_dropout()

        if self.args.train.skips(progress.step):
            gradient, outcome = self._pooled(self.passes.count_only(self.stream, positions)), {"skipped": NAMED}
        else:
            gradient, outcome = self._train(size, positions)
        progress.tokens += gradient.tokens
        if self.rounds and self.ends_a_round():
            self.rounds.average()
        counts = {name: getattr(progress, name) for name in ("step", "samples", "tokens", "grad_evals")}
        return {**counts, "batch_size": size, "lr": rate, "loss": gradient.loss, "grad_norm": gradient.norm, **outcome}

    def _train(self, size: int, positions: range) -> tuple[Gradient, dict[str, Any]]:
        progress, optimizer = self.progress, self.optimizer
        loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        own = self.passes.gradient(self.stream, positions, loss_scale, upcoming=self._next_batch()[1])
        gradient = self._pooled(own)
        progress.grad_evals += size
        objection = self._objection(gradient)
        if optimizer.cheats and not objection:
            second_stream, second_size, second_positions = self._second_batch(size, positions)
            with cast(Optimistic, optimizer.inner).lookahead():
                hint = self._pooled(self.passes.gradient(second_stream, second_positions, loss_scale))
            progress.grad_evals += second_size
            objection = None if hint.is_finite else self._objection(hint)

        outcome: dict[str, Any] = {"skipped": objection} if objection else self._update(positions, own)
        progress.skipped_in_a_row += objection in (NOT_FINITE, ABOVE_MAX_NORM)
        optimizer.inner.zero_grad()
        if self.loss_scale:
            self.loss_scale.update(overflowed=objection in (OVERFLOW, NOT_FINITE))
            outcome["loss_scale"] = loss_scale
        return gradient, outcome

    def _objection(self, gradient: Gradient) -> str | None:
        """Why the step must be skipped."""
        if not gradient.is_finite and self.loss_scale and self.loss_scale.value > self.loss_scale.args.floor:
            return OVERFLOW
        spike = self.guard.objection(gradient) if self.guard else None
        too_large = self.args.optim.skip_above_max_norm and gradient.norm > (self.args.optim.max_norm or math.inf)
        return NOT_FINITE if not gradient.is_finite else spike or (ABOVE_MAX_NORM if too_large else None)

    def _update(self, positions: range, own: Gradient) -> dict[str, Any]:
        step = self.progress.step
        self.progress.skipped_in_a_row = 0
        if self.rounds:
            self.rounds.targets += own.targets
        scale = random_scale(self.args.optim.random_scaling, self.args.seed, step)
        report = self.diagnostics.before_update(step, self.stream, positions) if self.diagnostics else {}
        with sync_errors(self.passes.parallel.fabric) if self.optimizer.may_fail_alone else nullcontext():
            try:
                self.optimizer.step(scale)
            except HintOverflowError as error:
                advice = "Choose a bounded hint, or a lower optim.beta3."
                raise DivergedError(f"at step {step}, {error}. {advice}") from error
        return report | self.diagnostics.after_update(step, scale) if self.diagnostics else report

    def ends_a_round(self) -> bool:
        """Whether all ranks have the same weights after this step."""
        step = self.progress.step
        return self.rounds is None or step % self.rounds.steps == 0 or step >= self.plan.total_steps

    def stateful_parts(self) -> dict[str, Any]:
        """What a checkpoint holds besides the weights and `progress`."""
        names = ("optimizer", "loss_scale", "diagnostics", "guard", "rounds")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _next_batch(self) -> tuple[int, range]:
        """Its size over all ranks, and its positions in this rank's stream."""
        cursor = self.progress.cursor
        if self.rounds and self.plan.epochs:
            parts = self.plan.epochs.positions(cursor, self.args.train.global_batch_size_after(0))
            return sum(map(len, parts)), parts[self.rounds.fabric.global_rank]
        size = self.plan.batch_after(self.progress.samples)
        return size, range(cursor, cursor + size)

    def _second_batch(self, size: int, positions: range) -> tuple[Sampler, int, range]:
        """The cheating hint's batch. Looking at it moves no cursor."""
        if self.args.optim.cheat_batch == "same":
            return self.stream, size, positions
        if self.args.optim.cheat_batch == "fresh":
            return dataclasses.replace(self.stream, name="hint", shuffled=True), size, positions
        next_size, next_positions = self._next_batch()
        return self.stream, next_size, next_positions or positions  # a participant may be about to run out

    def _pooled(self, gradient: Gradient) -> Gradient:
        return self.rounds.pooled(gradient) if self.rounds else gradient

    def _seed_dropout(self) -> None:
        """Random draws follow from the seed, the step and the rank, so a checkpoint needs no generator's state."""
        fabric = self.passes.parallel.fabric
        key = f"dropout {self.args.seed} {self.progress.step} {fabric.global_rank // self.args.tensor_parallel}"
        seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
        torch.default_generator.manual_seed(seed)
        if fabric.device.type == "cuda":
            torch.cuda.manual_seed(seed)
