"""The best validation so far, for `eval.keep_best` and `eval.patience`."""

import math
from dataclasses import dataclass


@dataclass
class Best:
    metric: str
    value: float | None = None
    step: int = 0
    validations_since: int = 0
    last_judged_step: int = -1

    def judge(self, step: int, value: float | None) -> bool:
        """Whether the value is a new best. A step that is repeated after a resume or a rollback counts once."""
        sign = -1 if self.metric.startswith("val_accuracy") else 1
        is_number = value is not None and math.isfinite(value)
        improves = is_number and (self.value is None or sign * value < sign * self.value)  # type: ignore[operator]
        if improves:
            self.value, self.step, self.validations_since = value, step, 0
        elif step > self.last_judged_step:
            self.validations_since += 1
        self.last_judged_step = max(step, self.last_judged_step)
        return improves
