"""The order of the samples. It depends only on the seed and the data, so the sampler has no state."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from optimist.interfaces import Batch, Dataset


def concatenate(batches: Sequence[Batch]) -> Batch:
    inputs, targets, tokens, packs = zip(*batches, strict=True)
    if packs[0] is None:
        return Batch(np.concatenate(inputs), np.concatenate(targets), sum(tokens))
    starts = itertools.accumulate((row.size for row in inputs), initial=0)
    sequences = [start + columns for start, pack in zip(starts, packs, strict=False) for columns in pack]
    return Batch(np.concatenate(inputs, axis=1), np.concatenate(targets, axis=1), sum(tokens), sequences)


@dataclass(frozen=True)
class Mixture:
    """Several data sets, interleaved so that every range of positions has them in proportion to their weights."""

    sources: dict[str, Dataset]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def locate(self, position: int) -> tuple[str, int]:
        """The source of a position, and how many of that source's samples come before it."""
        for name, share in zip(self.sources, self._shares_of_remainder, strict=True):
            taken = math.floor(position * share + Fraction(1, 2))
            if math.floor((position + 1) * share + Fraction(1, 2)) > taken:
                return name, taken
            position -= taken
        raise AssertionError("the last source takes all that is left")

    def epochs(self, samples: int) -> dict[str, float]:
        pairs = zip(self.sources.items(), self.weights, strict=True)
        return {name: samples * weight / sum(self.weights) / len(source) for (name, source), weight in pairs}

    @cached_property
    def _shares_of_remainder(self) -> list[Fraction]:
        weights = [Fraction(str(weight)) for weight in self.weights]
        return [weight / sum(weights[index:]) for index, weight in enumerate(weights)]


@dataclass(frozen=True)
class Sampler:
    """Epoch after epoch of `samples`, each in a new order. Samplers with different names are independent."""

    samples: Dataset | Mixture
    seed: int
    name: str = "train"
    shuffled: bool = True

    def batch(self, positions: Sequence[int]) -> Batch:
        if not isinstance(self.samples, Mixture):
            return self.samples.batch([self.index(position) for position in positions])
        # A source is shuffled by its index in the list, not by its name, which is a path and may change.
        samplers = {
            name: Sampler(source, self.seed, f"{self.name} {place}", self.shuffled)
            for place, (name, source) in enumerate(self.samples.sources.items())
        }
        return concatenate([samplers[name].batch([taken]) for name, taken in map(self.samples.locate, positions)])

    def index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.samples))
        return permute(offset, len(self.samples), f"{self.name} {self.seed} {epoch}") if self.shuffled else offset


def permute(index: int, size: int, key: str) -> int:
    """Where a shuffle of range(size) sends `index`, in constant time and memory.

    A Feistel network shuffles the next power of four, and is applied again until the result is in range.
    Checkpoints store only a position, so this order is part of their format.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half_bits | right
        if index < size:
            return index


def select_subset(dataset: Dataset, max_samples: int, shuffled: bool = True) -> tuple[Sampler, range]:
    """The samples to validate on. They are the same for every seed."""
    return Sampler(dataset, seed=0, name="validation", shuffled=shuffled), range(min(max_samples, len(dataset)))
