"""Epochs that end with a step, a short one if need be, so that each sample is used once in each."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from args import ceil_div, split_evenly


@dataclass(frozen=True)
class Epochs:
    sizes: Sequence[int]
    """Each federated participant's samples. Other runs have one."""

    def positions(self, cursor: int, batch: int) -> list[range]:
        """What each participant takes from its own stream in the step that follows `cursor` samples over all.

        One that has run out takes nothing until the others have too.
        """
        epoch, offset = divmod(cursor, sum(self.sizes))
        if len(self.sizes) == 1:
            return [range(cursor, cursor + min(batch, self.sizes[0] - offset))]
        pairs = list(zip(map(len, split_evenly(range(batch), len(self.sizes))), self.sizes, strict=True))
        steps = range(max(ceil_div(size, share) for share, size in pairs))
        step = bisect.bisect(steps, offset, key=lambda step: sum(min(step * share, size) for share, size in pairs)) - 1
        return [range(epoch * size, (epoch + 1) * size)[step * share : (step + 1) * share] for share, size in pairs]

    def stretch(self, cursor: int, batch: int) -> tuple[int, int]:
        """The size of that step, and how many steps from it on have that size for certain."""
        parts = self.positions(cursor, batch)
        steps = min(
            (size - part.start % size) // len(part) for part, size in zip(parts, self.sizes, strict=True) if part
        )
        return sum(map(len, parts)), steps
