"""Dynamic loss scaling for fp16."""

from typing import Any

from args import LossScaleArgs


class LossScaler:
    """The dynamic loss scale that keeps fp16 gradients in range. Without `args` it stays 1."""

    def __init__(self, args: LossScaleArgs | None) -> None:
        self.args = args
        self.scale = args.initial if args else 1.0
        self.steps_without_overflow = 0

    @property
    def can_shrink(self) -> bool:
        return self.args is not None and self.scale > self.args.floor

    def scale_of_mean(self, targets_per_rank: float) -> float:
        """The factor on the mean loss."""
        return self.scale * targets_per_rank if self.args and self.args.applies_to == "sum" else self.scale

    def update(self, overflowed: bool) -> None:
        if self.args is None:
            return
        self.steps_without_overflow += 1
        if overflowed:
            self.scale = max(self.args.floor, self.scale / 2)
            self.steps_without_overflow = 0
        elif self.steps_without_overflow >= self.args.window:
            self.scale = self.scale * 2
            self.steps_without_overflow = 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.scale, "steps_without_overflow": self.steps_without_overflow} if self.args else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.args:
            self.scale = state["value"]
            self.steps_without_overflow = int(state["steps_without_overflow"])
