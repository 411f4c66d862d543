"""Learning-rate schedules, as pure functions of how far a run has come."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `peak`, then a decay that reaches `floor` at `horizon`.

    `warmup`, `horizon` (which includes the warm-up) and the position share one unit: steps or samples.
    """

    peak: float
    floor: float
    warmup: int
    horizon: int
    shape: str = "cosine"
    power: float = 1.0
    decay_fraction: float = 0.2

    def __call__(self, position: int) -> float:
        """The rate of the update that brings the run to `position`. The first update is at 1 or beyond."""
        if position <= self.warmup:
            return self.peak * position / self.warmup
        if position > self.horizon:
            return self.floor
        height = self._height((position - self.warmup) / (self.horizon - self.warmup))
        return self.peak * height + self.floor * (1 - height)

    def _height(self, progress: float) -> float:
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
