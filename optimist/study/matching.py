"""Finds how few steps of a complete schedule reach a given loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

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
