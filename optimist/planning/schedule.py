"""What a run will do at each step: its batch, its learning rate, and where it ends. Pure arithmetic."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from args import OptimArgs, TrainArgs, UsageError, ceil_div
from optim.schedules import Schedule
from optimist.interfaces import TrainState
from optimist.utils.ranges import split_evenly


@dataclass(frozen=True)
class Epochs:
    """Epochs that end with a step, a short one if need be, so that each sample is used once in each."""

    sizes: Sequence[int]
    """The samples of each data set. There are several where each rank has its own."""

    def positions(self, consumed: int, batch: int) -> list[range]:
        """The positions in each data set of the step that follows `consumed` samples over all.

        One that has run out gives nothing until the others have too.
        """
        epoch, offset = divmod(consumed, sum(self.sizes))
        if len(self.sizes) == 1:
            return [range(consumed, consumed + min(batch, self.sizes[0] - offset))]
        pairs = list(zip(map(len, split_evenly(range(batch), len(self.sizes))), self.sizes, strict=True))
        steps = range(max(ceil_div(size, share) for share, size in pairs))
        step = bisect.bisect(steps, offset, key=lambda step: sum(min(step * share, size) for share, size in pairs)) - 1
        return [range(epoch * size, (epoch + 1) * size)[step * share : (step + 1) * share] for share, size in pairs]

    def segment(self, consumed: int, batch: int) -> tuple[int, int]:
        """The size of that step, and how many steps from it on have that size for certain."""
        parts = self.positions(consumed, batch)
        steps = min(
            (size - part.start % size) // len(part) for part, size in zip(parts, self.sizes, strict=True) if part
        )
        return sum(map(len, parts)), steps


class TrainingSchedule:
    def __init__(
        self,
        train: TrainArgs,
        optim: OptimArgs,
        length: int,
        epoch_samples: int | None,
        start: TrainState | None = None,
        epochs: Epochs | None = None,
        tokens_at: Callable[[int], int] | None = None,
    ) -> None:
        """`length` is a sample's targets. Where that varies, `tokens_at` has it for each position of the sampler.

        `start` matters only where the batch size or the data changed on resuming. Without `epochs` every step takes a
        full batch.
        """
        self.train = train
        self.length = length
        self.epoch_samples = epoch_samples
        self.epochs = epochs
        self.tokens_at = tokens_at
        self._start = start or TrainState()
        self._origin = (0, 0)
        # After a reset or a rollback, epochs end by the data position.
        self._shift = self._start.samples - self._start.data_position if epochs else 0
        if start is not None and (self._shift or self.samples_after(start.step) != start.samples):
            self._origin = (start.step, start.samples)
        self.total_steps = self._first_limit()
        self.total_samples = self.samples_after(self.total_steps)

        self.first_full_batch_step = 1 + next(
            step
            for step, samples, *_ in self._segments()
            if train.global_batch_size_after(samples) == train.global_batch_size
        )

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
        peak, min_lr = optim.rates(train.global_batch_size)
        power = optim.decay_power or Schedule.power
        fraction = optim.decay_fraction or Schedule.decay_fraction
        self.lr_schedule = Schedule(peak, min_lr, warmup, horizon, optim.schedule, power, fraction)
        cooldown, self.steps_by_limits = self._start.cooldown, self.total_steps
        if cooldown:
            self.total_steps = cooldown.start + cooldown.steps
            self.total_samples = self.samples_after(self.total_steps)
        self.cooldown = cooldown

    @property
    def total_tokens(self) -> int:
        """Where samples are of one length. A branch may have had another before."""
        return self._start.tokens + (self.total_samples - self._start.samples) * self.length

    def learning_rate(self, step: int, samples: int) -> float:
        """Of a step after which `samples` have been consumed."""
        if self.cooldown and step > self.cooldown.start:
            return self.cooldown.learning_rate(step, self.lr_schedule.floor)
        return self.lr_schedule(samples if self._counts_samples else step)

    def next_batch(self, state: TrainState, dataset_index: int = 0) -> tuple[int, range]:
        """The next step's size over all ranks, and its positions in the sampler of one data set."""
        size = self.train.global_batch_size_after(state.samples)
        if self.epochs is None:
            return size, range(state.data_position, state.data_position + size)
        parts = self.epochs.positions(state.data_position, size)
        return sum(map(len, parts)), parts[dataset_index]

    def advance(self, state: TrainState, dataset_index: int = 0) -> tuple[int, range]:
        """Returns `next_batch`, and counts it as consumed."""
        size, positions = self.next_batch(state, dataset_index)
        state.step += 1
        state.samples += size
        state.data_position += size
        return size, positions

    def samples_after(self, step: int) -> int:
        if step < self._origin[0]:
            return self._origin[1] * step // self._origin[0]
        for first_step, samples, size, steps in self._segments():
            if step - first_step <= steps:
                return samples + (step - first_step) * size
        raise AssertionError("the last segment has no end")

    def last_step_within(self, limit: int) -> int:
        if limit < self._origin[1]:
            return self._origin[0] * limit // self._origin[1]
        for first_step, samples, size, steps in self._segments():
            if (limit - samples) // size < steps:
                return first_step + (limit - samples) // size
        raise AssertionError("the last segment has no end")

    def first_step_reaching(self, samples: int) -> int:
        return self.last_step_within(samples - 1) + 1 if samples else 0

    def _segments(self) -> Iterator[tuple[int, int, int, float]]:
        """For each run of steps with one batch size: the steps and samples before it, that size, and its steps."""
        step, samples = self._origin
        full = self.train.global_batch_size
        while True:
            nominal = self.train.global_batch_size_after(samples)
            size, steps = self.epochs.segment(samples - self._shift, nominal) if self.epochs else (nominal, math.inf)
            if self.train.batch_ramp and nominal < full:
                start, increment, ramp_samples = self.train.batch_ramp
                grows_at = ceil_div((nominal + increment - start) * ramp_samples, full - start)
                steps = min(steps, ceil_div(grows_at - samples, size))
            yield step, samples, size, steps
            if math.isinf(steps):
                return
            step += int(steps)
            samples += int(steps) * size

    def _first_limit(self) -> int:
        train = self.train
        unlimited = not (train.max_steps or train.max_samples or train.max_tokens)
        epochs = train.epochs or (1 if unlimited else None)
        limits = {"train.max_samples": train.max_samples}
        limits["train.epochs"] = epochs and epochs * (self.epoch_samples or 0) + max(0, self._shift)
        limits["train.max_steps"] = train.max_steps and self.samples_after(train.max_steps)
        if train.max_tokens:
            most = min((samples for samples in limits.values() if samples is not None), default=math.inf)
            limits["train.max_tokens"] = self._samples_within(train.max_tokens, most)
        samples, option = min((samples, option) for option, samples in limits.items() if samples is not None)
        steps = train.max_steps if option == "train.max_steps" else self.last_step_within(samples)
        if not steps and self._origin == (0, 0):
            raise UsageError(
                f"{option} allows {samples:,} samples of {self.length:,} tokens, and one step takes "
                f"{self.samples_after(1):,}. Raise it, or lower train.global_batch_size.",
                option,
            )
        return steps or 0

    def _samples_within(self, tokens: int, most: float) -> int:
        start = self._start
        if self.tokens_at is None:
            return max(0, start.samples + (tokens - start.tokens) // self.length)
        taken = 0
        left = tokens - start.tokens
        while start.samples + taken < most:
            left -= self.tokens_at(start.data_position + taken)
            if left < 0:
                break
            taken += 1
        return start.samples + taken
