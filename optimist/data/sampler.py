"""The order of the samples. It depends only on the seed and the data, so the sampler has no state."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optimist.data.stages import Stage, by_key, first_keys
from optimist.interfaces import Batch, Dataset


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    joined = _joined(batches)
    for name in batches[0].extras:  # lists with an entry for each sample
        joined.extras[name] = [each for batch in batches for each in batch.extras[name]]
    return joined


def _joined(batches: Sequence[Batch]) -> Batch:
    inputs, targets, tokens, packs = zip(*batches, strict=True)
    if packs[0] is None:
        return Batch(np.concatenate(inputs), np.concatenate(targets), sum(tokens))
    starts = itertools.accumulate((row.size for row in inputs), initial=0)
    sequences = [start + columns for start, pack in zip(starts, packs, strict=False) for columns in pack]
    return Batch(np.concatenate(inputs, axis=1), np.concatenate(targets, axis=1), sum(tokens), sequences)


@dataclass(frozen=True)
class Mixture:
    """Several data sets. Where their weights change during the run, `weights` are the means."""

    sources: dict[str, Dataset]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def epochs(self, samples: int) -> dict[str, float]:
        pairs = zip(self.sources.items(), self.weights, strict=True)
        return {name: samples * weight / sum(self.weights) / len(source) for (name, source), weight in pairs}


def sources_of(samples: Dataset | Mixture) -> list[Dataset]:
    return list(samples.sources.values()) if isinstance(samples, Mixture) else [samples]


@dataclass(frozen=True)
class Sampler:
    """Epoch after epoch of `samples`, each in a new order. Samplers with different names are independent.

    Attributes:
        keys: Of the data sets, as `stages` call them. Without both, a mixture keeps its weights from position 0 on.
    """

    samples: Dataset | Mixture
    seed: int
    name: str = "train"
    shuffled: bool = True
    keys: Sequence[str] = ()
    stages: Sequence[Stage] = ()

    def batch(self, positions: Sequence[int]) -> Batch:
        if not isinstance(self.samples, Mixture) and not self.stages:
            return self.samples.batch([self.index(position) for position in positions])
        by_source = itertools.groupby(map(self.locate, positions), key=lambda place: place[0])
        return concatenate([self._samplers[key].batch([taken for _, taken in places]) for key, places in by_source])

    def locate(self, position: int) -> tuple[str, int]:
        """The key of a position's data set, and how many of that set's samples come before it."""
        return self._stages[bisect.bisect(self._stages, position, key=lambda stage: stage.start) - 1].locate(position)

    @cached_property
    def _samplers(self) -> dict[str, "Sampler"]:
        sources = sources_of(self.samples)
        pairs = zip(self.keys or first_keys(len(sources)), sources, strict=True)
        return {key: Sampler(source, self.seed, f"{self.name} {key}".rstrip(), self.shuffled) for key, source in pairs}

    @cached_property
    def _stages(self) -> Sequence[Stage]:
        return self.stages or [Stage(0, by_key(self._samplers, getattr(self.samples, "weights", [1])))]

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
