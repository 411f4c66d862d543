"""The searches of a study. They depend only on the results so far, so a study resumes by replaying them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

FIRST_GRID = (0.0, -1.0, 1.0)
MAX_DIVERGED_TRIALS = 5  # an arm whose first trials all diverge no longer prolongs the tuning
BISECTIONS = 2


@dataclass(frozen=True)
class Trial:
    level: float  # the learning rate is the arm's own times rate_factor ** level
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Search:
    """A grid search that extends until the best learning rate is inside it, and tries each listed value once."""

    fields: dict[str, list[Any]]  # other options to try, without the values that the arm starts from
    results: list[tuple[Trial, float]] = field(default_factory=list)  # the loss is infinite if the trial diverged

    @property
    def best(self) -> Trial:
        return min(self.results, key=lambda result: (result[1], result[0].level))[0]

    @property
    def all_diverged(self) -> bool:
        return all(math.isinf(loss) for _, loss in self.results)

    @property
    def best_is_at_an_edge(self) -> bool:
        """A single trial is no grid: the arm runs as it was given."""
        return len(self.results) > 1 and self._extend_grid() is not None

    @property
    def has_untried_values(self) -> bool:
        return self._untried_setting() is not None

    @property
    def is_finished(self) -> bool:
        if self.all_diverged:
            return len(self.results) >= MAX_DIVERGED_TRIALS
        return self._required_trial() is None

    def next_trial(self) -> Trial:
        """A finished search refines its grid for as long as other arms need trials."""
        return self._required_trial() or self._refine_grid()

    def _required_trial(self) -> Trial | None:
        if len(self.results) < len(FIRST_GRID):
            return Trial(FIRST_GRID[len(self.results)])
        if self.all_diverged:
            return Trial(self.best.level - 2)
        return self._extend_grid() or self._untried_setting()

    def _losses_by_level(self) -> dict[float, float]:
        """The losses of the trials that differ from the best one only in the learning rate."""
        return {trial.level: loss for trial, loss in self.results if trial.settings == self.best.settings}

    def _extend_grid(self) -> Trial | None:
        best = self.best
        levels = self._losses_by_level()
        if best.level == min(levels):
            return Trial(best.level - 1, best.settings)
        if best.level == max(levels):
            return Trial(best.level + 1, best.settings)
        return None

    def _untried_setting(self) -> Trial | None:
        for option, values in self.fields.items():
            tried = [trial.settings[option] for trial, _ in self.results if option in trial.settings]
            for value in values:
                if value not in tried:
                    return Trial(self.best.level, self.best.settings | {option: value})
        return None

    def _refine_grid(self) -> Trial:
        """Bisects the wider gap beside the best learning rate. A tie goes to the neighbor with the lower loss."""
        best = self.best
        losses = self._losses_by_level()
        below = max(level for level in losses if level < best.level)
        above = min(level for level in losses if level > best.level)
        neighbor = max(below, above, key=lambda level: (abs(level - best.level), -losses[level]))
        return Trial((best.level + neighbor) / 2, best.settings)


def next_wave(searches: list[Search], min_trials: int, max_trials: int, workers: int) -> list[int]:
    """The indices of the searches whose next trials run together. Those that would leave workers idle go next time."""
    needed = max(min_trials, *(len(search.results) + (not search.is_finished) for search in searches))
    behind = [index for index, search in enumerate(searches) if len(search.results) < min(needed, max_trials)]
    behind.sort(key=lambda index: len(searches[index].results))
    return behind[: len(behind) // workers * workers] or behind


@dataclass(frozen=True)
class Match:
    steps: float  # interpolated between the two below, linearly in log(steps)
    enough: int  # the shortest schedule that reached the loss
    too_few: int | None  # the longest shorter one that did not
    interval: tuple[float, float] | None = None  # of `steps`, at 95%


def steps_to_reach(
    target: float, full_steps: int, mean_loss: Callable[[int], float], doublings: int = 0
) -> Match | None:
    """Halves the schedule until it misses the target loss, then bisects.

    If the full one misses it, that is doubled up to `doublings` times. Returns None if the longest misses it too.
    """
    enough = full_steps
    too_few = 0
    bisections = 0
    losses = {enough: mean_loss(enough)}
    while not losses[enough] <= target:
        if enough >= full_steps << doublings or math.isinf(losses[enough]):
            return None
        too_few, enough = enough, 2 * enough
        losses[enough] = mean_loss(enough)
    while enough - too_few > 1 and bisections < BISECTIONS:
        steps = enough // 2
        if too_few:
            steps = max(too_few + 1, int(math.sqrt(too_few * enough)))
            bisections += 1
        losses[steps] = mean_loss(steps)
        enough, too_few = (steps, too_few) if losses[steps] <= target else (enough, steps)
    if not too_few or math.isinf(losses[too_few]):
        return Match(enough, enough, too_few or None)
    fraction = (losses[too_few] - target) / (losses[too_few] - losses[enough])
    return Match(too_few * (enough / too_few) ** fraction, enough, too_few)
