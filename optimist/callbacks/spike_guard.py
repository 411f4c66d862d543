"""The spike guard: tells a step that is far out of line, and when so many follow that the run should roll back."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from args import GuardArgs
from optimist.distributed.strategy import Gradient

FEWEST_STEPS = 10  # to judge by
MAD_TO_DEVIATION = 1.4826
# Of the logarithms. However steady a run is, at 6 deviations its loss may rise by 13% and its norm 3.3 times.
LEAST_DEVIATION = {"loss": 0.02, "gradient norm": 0.2}


@dataclass
class SpikeGuard:
    args: GuardArgs
    good_step: int | None = None
    """The checkpoint to roll back to: a step with a usual loss has followed it."""
    unproven_step: int | None = None
    """A later one, which no such step has followed yet."""
    spikes_in_a_row: int = 0
    recent: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in LEAST_DEVIATION})

    @property
    def wants_rollback(self) -> bool:
        return self.spikes_in_a_row >= self.args.patience

    def objection(self, gradient: Gradient) -> str | None:
        """Why the step should be skipped. A step without an objection joins the usual range."""
        if not gradient.targets:
            return None
        values = {"loss": gradient.loss, "gradient norm": gradient.norm}
        logs = {name: math.log(max(value, 1e-30)) for name, value in values.items()}
        high = [name for name in logs if not gradient.is_finite or logs[name] > self._limit(name)]
        if high == ["gradient norm"] and self.spikes_in_a_row + 1 >= self.args.patience:
            self.recent[high.pop()].clear()  # the loss is as usual, so this is the norm's new level
        if high:
            self.spikes_in_a_row += 1
            return f"spike in the {high[0]}"
        self.spikes_in_a_row, self.good_step, self.unproven_step = 0, self.unproven_step or self.good_step, None
        for name, value in logs.items():
            self.recent[name] = [*self.recent[name], value][-self.args.window :]
        return None

    def takes_checkpoint(self, step: int, is_due: bool) -> bool:
        """It notes each regular checkpoint, and asks for one while it has none. A stop's never counts, or stopping
        would change the run."""
        if is_due or not self.kept_steps():
            self.unproven_step = step
            return True
        return False

    def kept_steps(self) -> set[int]:
        return {step for step in (self.good_step, self.unproven_step) if step}

    def restart(self, good_step: int | None) -> None:
        self.good_step, self.unproven_step, self.spikes_in_a_row = good_step, None, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "args"}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)

    def _limit(self, name: str) -> float:
        recent = self.recent[name]
        if len(recent) < min(FEWEST_STEPS, self.args.window):
            return math.inf
        median = statistics.median(recent)
        deviation = MAD_TO_DEVIATION * statistics.median(abs(value - median) for value in recent)
        return median + self.args.threshold * max(deviation, LEAST_DEVIATION[name])
