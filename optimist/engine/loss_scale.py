"""The dynamic loss scale that keeps fp16 gradients in range."""

from dataclasses import dataclass

from args import LossScaleArgs


@dataclass
class LossScale:
    args: LossScaleArgs
    value: float
    steps_without_overflow: int = 0

    def update(self, overflowed: bool) -> None:
        self.steps_without_overflow += 1
        if overflowed:
            self.value, self.steps_without_overflow = max(self.args.floor, self.value / 2), 0
        elif self.steps_without_overflow >= self.args.window:
            self.value, self.steps_without_overflow = self.value * 2, 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "steps_without_overflow": self.steps_without_overflow}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value, self.steps_without_overflow = state["value"], int(state["steps_without_overflow"])
