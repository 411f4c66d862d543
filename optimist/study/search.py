"""Chooses an arm's next trial from the results so far. It keeps no other state, so a study resumes by replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

FIRST_GRID = (0.0, -1.0, 1.0)
# An arm that has diverged in this many trials, at ever lower rates, keeps no other arm searching.
HOPELESS_AFTER = 5


@dataclass(frozen=True)
class Trial:
    level: float
    """The rate is the arm's starting rate times the grid's factor to this power."""
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Search:
    fields: dict[str, list[Any]]
    """The options to try besides the rate, without the values that the arm starts from."""
    results: list[tuple[Trial, float]] = field(default_factory=list)
    """Each trial and its loss: infinite where it diverged."""

    @property
    def best(self) -> Trial:
        return min(self.results, key=lambda result: (result[1], result[0].level))[0]

    @property
    def all_diverged(self) -> bool:
        return all(math.isinf(loss) for _, loss in self.results)

    @property
    def best_is_at_an_edge(self) -> bool:
        return self._past_the_edge() is not None

    @property
    def has_untried_values(self) -> bool:
        return self._untried_setting() is not None

    @property
    def is_settled(self) -> bool:
        if self.all_diverged:
            return len(self.results) >= HOPELESS_AFTER
        return self._needed() is None

    def next_trial(self) -> Trial:
        """A settled arm spends the trials that the others still need on a finer grid."""
        return self._needed() or self._finer()

    def _needed(self) -> Trial | None:
        if len(self.results) < len(FIRST_GRID):
            return Trial(FIRST_GRID[len(self.results)])
        if self.all_diverged:
            return Trial(self.best.level - 2)
        return self._past_the_edge() or self._untried_setting()

    def _rates_like_the_best(self) -> dict[float, float]:
        return {trial.level: loss for trial, loss in self.results if trial.settings == self.best.settings}

    def _past_the_edge(self) -> Trial | None:
        best, levels = self.best, self._rates_like_the_best()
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

    def _finer(self) -> Trial:
        """Halves the wider of the gaps beside the best rate, or of equal ones that with the better end."""
        best, losses = self.best, self._rates_like_the_best()
        below = max(level for level in losses if level < best.level)
        above = min(level for level in losses if level > best.level)
        neighbour = max(below, above, key=lambda level: (abs(level - best.level), -losses[level]))
        return Trial((best.level + neighbour) / 2, best.settings)


BISECTIONS = 2


@dataclass(frozen=True)
class Match:
    steps: float
    """Interpolated between the two runs below, linearly in the logarithm of the steps."""
    enough: int
    """The shortest schedule that reached the loss."""
    too_few: int | None
    """The longest one below that which did not."""


def steps_to_reach(target: float, full_steps: int, mean_loss: Callable[[int], float]) -> Match | None:
    """Halves the schedule until it falls short, then bisects. None where the full one falls short already."""
    losses = {full_steps: mean_loss(full_steps)}
    if not losses[full_steps] <= target:
        return None
    enough, too_few, bisections = full_steps, 0, 0
    while enough - too_few > 1 and bisections < BISECTIONS:
        bisections += too_few > 0
        steps = max(too_few + 1, int(math.sqrt(too_few * enough))) if too_few else enough // 2
        losses[steps] = mean_loss(steps)
        enough, too_few = (steps, too_few) if losses[steps] <= target else (enough, steps)
    if not too_few or math.isinf(losses[too_few]):
        return Match(enough, enough, too_few or None)
    share = (losses[too_few] - target) / (losses[too_few] - losses[enough])
    return Match(too_few * (enough / too_few) ** share, enough, too_few)
