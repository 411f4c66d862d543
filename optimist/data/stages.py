"""The stages of a mixture: which corpus each position of the sampler takes, and how far each corpus has come.

A corpus goes by a key, which it keeps when others are added, dropped or moved. Its key also seeds its shuffle.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

Weights = Mapping[str, float]


@dataclass(frozen=True)
class Stage:
    """From `start` on, it interleaves its corpora so that every range of positions has them in proportion.

    Attributes:
        weights: Above 0, by key. Their order matters.
        taken: Each corpus's samples before the stage, also of those that it does not use.
        fraction: Of the run, at which it was planned.
    """

    start: int
    weights: Weights
    taken: Mapping[str, int] = field(default_factory=dict)
    fraction: float = 0.0

    def locate(self, position: int) -> tuple[str, int]:
        """The corpus of a position, and how many of its samples come before it."""
        before, after = self.taken_before(position), self.taken_before(position + 1)
        return next((key, before[key]) for key in self.weights if after[key] > before[key])

    def taken_before(self, position: int) -> dict[str, int]:
        left, taken = position - self.start, dict(self.taken)
        for key, (part, whole) in zip(self.weights, self._shares_of_remainder, strict=True):
            own = (2 * left * part + whole) // (2 * whole)  # rounded half up
            taken[key] = taken.get(key, 0) + own
            left -= own
        return taken

    def has_proportions(self, weights: Weights) -> bool:
        total, own_total = sum(weights.values()), sum(self.weights.values())
        return list(weights) == list(self.weights) and all(
            math.isclose(weight / total, self.weights[key] / own_total) for key, weight in weights.items()
        )

    @cached_property
    def _shares_of_remainder(self) -> list[tuple[int, int]]:
        weights = [Fraction(str(weight)) for weight in self.weights.values()]
        return [(weight / sum(weights[index:])).as_integer_ratio() for index, weight in enumerate(weights)]


def first_keys(count: int) -> list[str]:
    """Of the corpora that a run starts with. Stored runs depend on these."""
    return list(map(str, range(count))) if count > 1 else [""]


def by_key(keys: Iterable[str], weights: Iterable[float]) -> dict[str, float]:
    return {key: weight for key, weight in zip(keys, weights, strict=True) if weight}


def continued(begun: Sequence[Stage], planned: Iterable[Stage], position: int) -> list[Stage]:
    """The stages that have begun before `position`, and then the planned ones. One that is overdue starts there."""
    stages = list(begun)
    for stage in planned:
        start = max(stage.start, position)
        if stages and stages[-1].start == start:
            stages.pop()
        if stages and start == position and stages[-1].has_proportions(stage.weights):
            stages[-1] = replace(stages[-1], fraction=stage.fraction)  # so a branch goes on exactly as its parent
        else:
            stages.append(replace(stage, start=start, taken=stages[-1].taken_before(start) if stages else {}))
    return stages
