"""Learning-rate schedules, as pure functions of a run's progress."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warmup to the learning rate `peak`, then a decay to the minimum learning rate `floor` at `horizon`.

    `warmup`, `horizon` (which includes the warmup) and the position share one unit: steps or samples.
    """

    peak: float
    floor: float
    warmup: int
    horizon: int
    shape: str = "cosine"
    power: float = 1.0
    decay_fraction: float = 0.2

    def __call__(self, position: int) -> float:
        """The learning rate of the step that ends at `position`, which is at least 1."""
        if position <= self.warmup:
            return self.peak * position / self.warmup
        if position > self.horizon:
            return self.floor
        factor = self._decay_factor((position - self.warmup) / (self.horizon - self.warmup))
        return self.peak * factor + self.floor * (1 - factor)

    def _decay_factor(self, progress: float) -> float:
        match self.shape:
            case "cosine":
                return (1 + math.cos(math.pi * progress)) / 2
            case "linear" | "polynomial":
                return (1 - progress) ** self.power
            case "wsd":
                return min(1.0, (1 - progress) / self.decay_fraction)
            case "constant":
                return 1.0
        raise ValueError(f"unknown schedule {self.shape!r}")
