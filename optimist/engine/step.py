"""One optimizer step."""

import dataclasses
import hashlib
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch

from args import PretrainArgs
from optim import HintOverflowError, Optimistic, random_scale
from optimist.data.stream import Stream
from optimist.engine.diagnostics import Diagnostics
from optimist.engine.errors import DivergedError
from optimist.engine.launch import together
from optimist.engine.loss_scale import LossScale
from optimist.engine.optimizer import RunOptimizer
from optimist.engine.passes import Passes
from optimist.engine.plan import Plan, Progress


@dataclass
class Stepper:
    args: PretrainArgs
    plan: Plan
    stream: Stream
    passes: Passes
    optimizer: RunOptimizer
    progress: Progress
    loss_scale: LossScale | None = None
    diagnostics: Diagnostics | None = None

    def step(self) -> dict[str, Any]:
        """Trains on the next global batch, advances `progress`, and returns the step's metrics."""
        progress, optimizer = self.progress, self.optimizer
        size = self.args.train.global_batch_size_after(progress.samples)
        positions = range(progress.cursor, progress.cursor + size)
        progress.step += 1
        progress.cursor += size
        progress.samples += size
        rate = self.plan.rate(progress.step, progress.samples)
        optimizer.set_rate(rate)
        self._seed_dropout()

        loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        gradient = self.passes.gradient(self.stream, positions, loss_scale)
        progress.tokens += gradient.tokens
        progress.grad_evals += size
        finite = gradient.is_finite
        too_large = self.args.optim.skip_above_max_norm and gradient.norm > (self.args.optim.max_norm or math.inf)
        if finite and not too_large and optimizer.cheats:
            second_stream, second_positions = self._second_batch(positions)
            with cast(Optimistic, optimizer.inner).lookahead():
                finite = self.passes.gradient(second_stream, second_positions, loss_scale).is_finite
            progress.grad_evals += len(second_positions)

        outcome = self._update(positions) if finite and not too_large else self._skip(finite)
        optimizer.inner.zero_grad()
        if self.loss_scale:
            self.loss_scale.update(overflowed=not finite)
            outcome["loss_scale"] = loss_scale
        counts = {name: getattr(progress, name) for name in ("step", "samples", "tokens", "grad_evals")}
        return {**counts, "batch_size": size, "lr": rate, "loss": gradient.loss, "grad_norm": gradient.norm, **outcome}

    def _update(self, positions: range) -> dict[str, Any]:
        step = self.progress.step
        self.progress.skipped_in_a_row = 0
        scale = random_scale(self.args.optim.random_scaling, self.args.seed, step)
        report = self.diagnostics.before_update(step, self.stream, positions) if self.diagnostics else {}
        with together(self.passes.parallel.fabric) if self.optimizer.may_fail_alone else nullcontext():
            try:
                self.optimizer.step(scale)
            except HintOverflowError as error:
                advice = "Choose a bounded hint, or a lower optim.beta3."
                raise DivergedError(f"at step {step}, {error}. {advice}") from error
        return report | self.diagnostics.after_update(step, scale) if self.diagnostics else report

    def _skip(self, finite: bool) -> dict[str, Any]:
        if not finite and self.loss_scale and self.loss_scale.value > self.loss_scale.args.floor:
            return {"skipped": "overflow"}
        self.progress.skipped_in_a_row += 1
        return {"skipped": "gradient above max_norm" if finite else "non-finite gradient"}

    def _second_batch(self, positions: range) -> tuple[Stream, range]:
        """The cheating hint's batch. Looking at it moves no cursor."""
        if self.args.optim.cheat_batch == "same":
            return self.stream, positions
        if self.args.optim.cheat_batch == "fresh":
            return dataclasses.replace(self.stream, name="hint"), positions
        next_size = self.args.train.global_batch_size_after(self.progress.samples)
        return self.stream, range(positions.stop, positions.stop + next_size)

    def _seed_dropout(self) -> None:
        """Random draws follow from the seed, the step and the rank, so a checkpoint needs no generator's state."""
        fabric, rank = self.passes.parallel.fabric, self.passes.parallel.data_rank  # a tensor-parallel group agrees
        key = f"dropout {self.args.seed} {self.progress.step} {rank}"
        seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
        torch.default_generator.manual_seed(seed)
        if fabric.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def stateful_parts(self) -> dict[str, Any]:
        """What a checkpoint holds besides the weights and `progress`."""
        parts = {"optimizer": self.optimizer, "loss_scale": self.loss_scale, "diagnostics": self.diagnostics}
        return {name: part for name, part in parts.items() if part is not None}
