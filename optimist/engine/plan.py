"""What a run will do at each step: its batch, its rate, and where it ends. Pure arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from args import OptimArgs, TrainArgs, UsageError, ceil_div
from optim.schedules import Schedule


@dataclass
class Progress:
    """How far a run has come, over all ranks."""

    step: int = 0
    samples: int = 0
    """Consumed so far. It drives the schedule and the ramp."""
    cursor: int = 0
    """The position of the next sample in the stream."""
    tokens: int = 0
    grad_evals: int = 0
    skipped_in_a_row: int = 0


class Plan:
    def __init__(
        self, train: TrainArgs, optim: OptimArgs, length: int, epoch_samples: int | None, start: Progress | None = None
    ) -> None:
        """`length` is a sample's targets. `start` matters only where the batch was another before a resume."""
        self.train, self.length, self.epoch_samples = train, length, epoch_samples
        self._origin = (0, 0)
        if start is not None and self.samples_after(start.step) != start.samples:
            self._origin = (start.step, start.samples)
        self.total_steps = self._first_limit()
        self.total_samples = self.samples_after(self.total_steps)

        self.first_full_batch_step = list(self._stretches())[-1][0] + 1

        if train.lr_warmup_samples is not None:
            self.warmup_steps = self.first_step_reaching(train.lr_warmup_samples)
        elif train.lr_warmup_fraction is not None:
            self.warmup_steps = math.ceil(Fraction(str(train.lr_warmup_fraction)) * self.total_steps)
        else:
            self.warmup_steps = train.lr_warmup_steps or 0
        if train.lr_decay_samples is not None:
            self.decay_steps = self.first_step_reaching(train.lr_decay_samples)
        else:
            self.decay_steps = train.lr_decay_steps or self.total_steps

        self._counts_samples = train.lr_warmup_samples is not None or train.lr_decay_samples is not None
        warmup, horizon = self.warmup_steps, self.decay_steps
        if self._counts_samples:
            warmup = train.lr_warmup_samples or self.samples_after(warmup)
            horizon = train.lr_decay_samples or self.samples_after(horizon)
        peak, floor = optim.rates(train.global_batch_size)
        power, fraction = optim.decay_power or Schedule.power, optim.decay_fraction or Schedule.decay_fraction
        self.schedule = Schedule(peak, floor, warmup, horizon, optim.schedule, power, fraction)

    def rate(self, step: int, samples: int) -> float:
        """The rate of a step, after which `samples` have been consumed."""
        return self.schedule(samples if self._counts_samples else step)

    def samples_after(self, step: int) -> int:
        if step < self._origin[0]:
            return self._origin[1] * step // self._origin[0]
        for first_step, samples, size, steps in self._stretches():
            if step - first_step <= steps:
                return samples + (step - first_step) * size
        raise AssertionError("the last stretch has no end")

    def last_step_within(self, limit: int) -> int:
        if limit < self._origin[1]:
            return self._origin[0] * limit // self._origin[1]
        for first_step, samples, size, steps in self._stretches():
            if (limit - samples) // size < steps:
                return first_step + (limit - samples) // size
        raise AssertionError("the last stretch has no end")

    def first_step_reaching(self, samples: int) -> int:
        return self.last_step_within(samples - 1) + 1 if samples else 0

    def _stretches(self) -> Iterator[tuple[int, int, int, float]]:
        """For each stretch of one batch size: the steps and samples before it, that size, and its steps."""
        step, samples = self._origin
        full = self.train.global_batch_size
        while self.train.batch_ramp and (size := self.train.global_batch_size_after(samples)) < full:
            start, increment, ramp_samples = self.train.batch_ramp
            grows_at = ceil_div((size + increment - start) * ramp_samples, full - start)
            steps = ceil_div(grows_at - samples, size)
            yield step, samples, size, steps
            step, samples = step + steps, samples + steps * size
        yield step, samples, full, math.inf

    def _first_limit(self) -> int:
        train = self.train
        unlimited = not (train.max_steps or train.max_samples or train.max_tokens)
        epochs = train.epochs or (1 if unlimited else None)
        sample_limits = {
            "train.max_samples": train.max_samples,
            "train.max_tokens": train.max_tokens and train.max_tokens // self.length,
            "train.epochs": epochs and epochs * (self.epoch_samples or 0),
        }
        steps = [train.max_steps] if train.max_steps else []
        for option, samples in sample_limits.items():
            if samples is None:
                continue
            steps.append(self.last_step_within(samples))
            if steps[-1] == 0 and self._origin == (0, 0):
                raise UsageError(
                    f"{option} allows {samples:,} samples of {self.length:,} tokens, and one step takes "
                    f"{train.global_batch_size_after(0):,}. Raise it, or lower train.global_batch_size.",
                    option,
                )
        return min(steps)
