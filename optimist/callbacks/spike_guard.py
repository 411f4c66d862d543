"""Skips a step whose loss or gradient norm spikes, and rolls back when several in a row do."""

import math
import statistics
from typing import Any

from args import GuardArgs
from optimist.callbacks.base import Callback, TrainerView
from optimist.errors import DivergedError
from optimist.interfaces import GradStats, Metrics
from optimist.utils import console

LOSS, NORM = "loss", "gradient norm"  # stored in checkpoints and in skip reasons
MIN_HISTORY = 10
MAD_TO_DEVIATION = 1.4826
# Of the logarithms. However steady a run is, at 6 deviations its loss may rise by 13% and its norm 3.3 times.
MIN_DEVIATION = {LOSS: 0.02, NORM: 0.2}


class SpikeGuard(Callback):
    state_key = "guard"

    def __init__(self, args: GuardArgs) -> None:
        self.args = args
        self.last_good_step: int | None = None
        """The checkpoint to roll back to: a step without a spike has followed it."""
        self.unconfirmed_step: int | None = None
        """A later checkpoint, which no such step has followed yet."""
        self.spikes_in_a_row = 0
        self.history: dict[str, list[float]] = {LOSS: [], NORM: []}

    def on_train_start(self, trainer: TrainerView) -> None:
        if trainer.run_dir.is_branch:  # the new directory has nothing to roll back to yet
            self._restart(None)

    def should_skip_step(self, trainer: TrainerView, grads: GradStats) -> str | None:
        if not grads.denominator:
            return None
        logs = {LOSS: math.log(max(grads.loss, 1e-30)), NORM: math.log(max(grads.norm, 1e-30))}
        spikes = [name for name in logs if not grads.is_finite or logs[name] > self._limit(name)]
        if spikes == [NORM] and self.spikes_in_a_row + 1 >= self.args.patience:
            self.history[NORM].clear()  # the loss is as usual, so this is the norm's new level
        elif spikes:
            self.spikes_in_a_row += 1
            return f"spike in the {spikes[0]}"
        self._restart(self.unconfirmed_step or self.last_good_step)
        for name, value in logs.items():
            self.history[name] = [*self.history[name], value][-self.args.window :]
        return None

    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        state = trainer.state
        interval = trainer.args.train.save_interval
        if self.spikes_in_a_row >= self.args.patience:
            reason = f"the loss spiked for {console.plural(self.spikes_in_a_row, 'step')}, up to step {state.step}"
            if state.rollbacks >= self.args.max_rollbacks:
                raise DivergedError(
                    f"{reason}, after {console.plural(state.rollbacks, 'rollback')} (guard.max_rollbacks). "
                    "Try a lower optim.learning_rate or guard.lr_factor, or look at the data."
                )
            trainer.request_rollback(self.last_good_step or 0, reason, self.args.lr_factor)
        # A checkpoint that is saved for a stop never counts, or stopping would change the run.
        elif not self.kept_checkpoints() or (interval and state.step % interval == 0):
            self.unconfirmed_step = state.step
            trainer.request_checkpoint()

    def on_rollback(self, trainer: TrainerView) -> None:
        self._restart(trainer.state.step)

    def kept_checkpoints(self) -> set[int]:
        return {step for step in (self.last_good_step, self.unconfirmed_step) if step}

    def state_dict(self) -> dict[str, Any]:
        return {
            "good_step": self.last_good_step,
            "unproven_step": self.unconfirmed_step,
            "spikes_in_a_row": self.spikes_in_a_row,
            "recent": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_good_step = state["good_step"]
        self.unconfirmed_step = state["unproven_step"]
        self.spikes_in_a_row = state["spikes_in_a_row"]
        self.history = state["recent"]

    def _restart(self, last_good_step: int | None) -> None:
        self.last_good_step = last_good_step
        self.unconfirmed_step = None
        self.spikes_in_a_row = 0

    def _limit(self, name: str) -> float:
        history = self.history[name]
        if len(history) < min(MIN_HISTORY, self.args.window):
            return math.inf
        median = statistics.median(history)
        deviation = MAD_TO_DEVIATION * statistics.median(abs(value - median) for value in history)
        return median + self.args.threshold * max(deviation, MIN_DEVIATION[name])
