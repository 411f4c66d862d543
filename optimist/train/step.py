"""One optimizer step. `Trainer` builds the parts that it uses, and runs the loop around it."""

import dataclasses
import gc
import math
from contextlib import nullcontext
from typing import cast

import torch
from lightning.fabric import Fabric
from torch.optim import Optimizer

from args import RunArgs, UsageError
from optim import HintOverflowError, random_scale
from optimist.callbacks.base import Callback, TrainerView
from optimist.callbacks.divergence import DivergenceWatch
from optimist.causal_lm import CausalLM
from optimist.data.sampler import Sampler
from optimist.distributed.collectives import sync_errors
from optimist.distributed.launch import is_out_of_memory
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.errors import ObjectiveError
from optimist.interfaces import GradStats, Metrics, Objective, TrainState
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.planning.schedule import TrainingSchedule
from optimist.train import checks
from optimist.train.counting import BatchCounter
from optimist.train.loss_scale import LossScaler
from optimist.train.skipping import (
    LISTED,
    NOT_FINITE,
    OVERFLOW,
    select_skip_reason,
)
from optimist.utils import console
from optimist.utils.seeds import derive_seed

COUNTS = ("step", "samples", "tokens", "grad_evals")


class Stepper:
    args: RunArgs
    fabric: Fabric
    strategy: Strategy
    model: CausalLM
    objective: Objective
    optimizer: Optimizer
    train_optimizer: TrainOptimizer
    loss_scaler: LossScaler
    callbacks: list[Callback]
    state: TrainState
    schedule: TrainingSchedule
    sampler: Sampler
    step_flops: float
    _positions: range
    _dataset_index: int
    _counter: BatchCounter
    _watch: DivergenceWatch
    _ranks_may_disagree: bool

    @property
    def _view(self) -> TrainerView:
        return cast(TrainerView, self)

    def train_step(self) -> Metrics:
        """Trains on the next global batch, advances `state`, and returns the step's metrics."""
        args, state = self.args, self.state
        before = dataclasses.replace(state)
        batch_size, self._positions = self.schedule.advance(state, self._dataset_index)
        learning_rate = self.schedule.learning_rate(state.step, state.samples) * state.lr_factor
        self.train_optimizer.set_learning_rate(learning_rate)
        seed_step(args.seed, state.step, self.strategy.dims.tensor_group(self.fabric.global_rank), self.fabric.device)
        if args.train.skips(state.step):
            return self._consume_without_training(batch_size, learning_rate)

        try:
            grads = self.compute_gradients(self.sampler, self._positions, batch_size)
        except ObjectiveError:
            self.state = before
            raise
        state.tokens += grads.tokens
        self._watch.check_last_update(self._view)  # on a lone GPU it is still open, and by now its result has arrived
        skip_reason = self._skip_reason(grads)
        if self.train_optimizer.needs_lookahead and not skip_reason:
            skip_reason = self._compute_lookahead_gradients(batch_size)

        metrics = self._step_metrics(batch_size, learning_rate, grads, skip_reason)
        if not skip_reason:
            for callback in self.callbacks:
                callback.on_before_optimizer_step(self._view, metrics)
            self._optimizer_step(random_scale(args.optim.random_scaling, args.seed, state.step))
        self.optimizer.zero_grad()
        self.loss_scaler.update(overflowed=skip_reason in (OVERFLOW, NOT_FINITE))
        self.strategy.after_step(
            state.step, state.step >= self.schedule.total_steps, applied=None if skip_reason else grads
        )
        return metrics

    def compute_gradients(self, sampler: Sampler, positions: range, batch_size: int) -> GradStats:
        """Leaves in `.grad` the clipped gradient of the mean loss over a global batch, however it is divided."""
        while True:
            try:
                grads = self._accumulate_gradients(positions, sampler)
                break
            except (RuntimeError, MemoryError) as error:
                # No other rank can be told, since it would be waiting in a collective.
                is_alone = self.strategy.data_ranks * self.strategy.dims.model == 1
                largest = min(self.strategy.micro_batch_size, len(positions))
                may_shrink = self.args.train.micro_batch_size == "auto" and is_alone and largest > 1
                if not (may_shrink and is_out_of_memory(error)):
                    raise
            self.model.zero_grad()
            gc.collect()  # the failed pass's tensors
            torch.cuda.empty_cache()
            size = self.strategy.micro_batch_size = largest // 2
            self._view.record_event("out_of_memory", micro_batch_size=size)
            console.warn(f"out of memory at step {self.state.step}, so the micro-batch size is now {size}.")
        self.state.grad_evals += batch_size
        self.step_flops += grads.flops
        return grads

    def _accumulate_gradients(self, positions: range, sampler: Sampler | None = None) -> GradStats:
        results = self._forward_backward((sampler or self.sampler).batch, positions)
        self.strategy.micro_batches(self.sampler.batch, self._next_batch()[1])  # read ahead while a GPU is working
        return self.strategy.finish_gradients(*results)

    def _forward_backward(self, read: ReadBatch, positions: range) -> tuple[Metrics, GradStats, float]:
        """Returns the arguments of `finish_gradients`."""
        strategy, objective = self.strategy, self.objective
        batches = strategy.micro_batches(read, positions)
        with torch.no_grad(), self.fabric.autocast():
            batches = checks.prepare_batches(objective, self.model, batches, self.state.step)
        totals = self._counter.totals(read, positions, batches)
        count = totals.denominator or 1
        loss_scale = self.loss_scaler.scale_of_mean(count / strategy.data_ranks)
        sums = strategy.forward_backward(batches, objective, weight=loss_scale * strategy.data_ranks / count)
        return sums, totals, loss_scale

    def _compute_lookahead_gradients(self, batch_size: int) -> str | None:
        """The cheating hint: a second gradient, at the provisional weights. Its batch is not consumed."""
        sampler, positions = self.sampler, self._positions
        if self.args.optim.cheat_batch == "fresh":
            sampler = dataclasses.replace(sampler, name="hint", shuffled=True)
        elif self.args.optim.cheat_batch != "same":
            batch_size, upcoming = self._next_batch()
            positions = upcoming or positions  # this rank's own data may be about to run out
        with self.optimizer.lookahead():  # type: ignore[attr-defined]
            hint = self.compute_gradients(sampler, positions, batch_size)
        return None if hint.is_finite else self._skip_reason(hint)

    def _skip_reason(self, grads: GradStats) -> str | None:
        if not grads.is_finite and self.loss_scaler.can_shrink:
            return OVERFLOW
        vetoes = [callback.should_skip_step(self._view, grads) for callback in self.callbacks]
        return select_skip_reason(self.fabric, self.args.optim, grads, vetoes, self._ranks_may_disagree)

    def _optimizer_step(self, scale: float) -> None:
        with sync_errors(self.fabric) if self.args.has_data_per_rank() else nullcontext():
            try:
                self.train_optimizer.step(scale)
            except HintOverflowError as error:  # it may be in one rank's shard alone
                self._watch.overflow = error

    def _consume_without_training(self, batch_size: int, learning_rate: float) -> Metrics:
        batches = self.strategy.micro_batches(self.sampler.batch, self._positions)
        (tokens,) = self.strategy.sum(sum(batch.tokens for batch in batches))
        self.state.tokens += int(sum(self.strategy.gather_datasets(tokens)))
        self.strategy.after_step(self.state.step, self.state.step >= self.schedule.total_steps, applied=None)
        return self._step_metrics(batch_size, learning_rate, GradStats(math.nan, math.nan, 0, 0), LISTED)

    def _step_metrics(
        self, batch_size: int, learning_rate: float, grads: GradStats, skip_reason: str | None
    ) -> Metrics:
        metrics: Metrics = {name: getattr(self.state, name) for name in COUNTS}
        metrics |= {"batch_size": batch_size, "lr": learning_rate, "loss": grads.loss, "grad_norm": grads.norm}
        if skip_reason:
            metrics["skipped"] = skip_reason
        if self.loss_scaler.args and skip_reason != LISTED:
            metrics["loss_scale"] = self.loss_scaler.scale
        if taken := metrics.keys() & grads.metrics.keys():
            raise UsageError(f"the objective's metric {min(taken)!r} has the name of one of the trainer's. Rename it.")
        return metrics | grads.metrics

    def _next_batch(self) -> tuple[int, range]:
        return self.schedule.next_batch(self.state, self._dataset_index)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Random draws follow from the seed, the step and the rank, so a checkpoint needs no generator's state."""
    derived = derive_seed(f"dropout {seed} {step} {rank}")
    torch.default_generator.manual_seed(derived)
    if device.type == "cuda":
        torch.cuda.manual_seed(derived)
    elif device.type == "mps":
        torch.mps.manual_seed(derived)
