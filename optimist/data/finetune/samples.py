"""Samples of unequal length. A batch packs them into one row, so that no time is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optimist.data import goldfish
from optimist.data.sampler import concatenate
from optimist.interfaces import IGNORE_INDEX, Batch


class Sample(NamedTuple):
    """The span of an example's ids from `start` to `stop`. Its inputs are all but the last."""

    ids: np.ndarray
    is_target: np.ndarray
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start - 1


class Choice(NamedTuple):
    prompt: np.ndarray
    options: list[np.ndarray]
    answer: int


@dataclass(frozen=True)
class Examples:
    samples: Sequence[Sample]
    goldfish_k: int | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, indices: Sequence[int]) -> Batch:
        return concatenate([self._as_batch(self.samples[index]) for index in indices])

    def _as_batch(self, sample: Sample) -> Batch:
        ids, is_target, start, stop = sample
        counted = is_target[start + 1 : stop]
        if self.goldfish_k:
            counted = counted & ~goldfish.drop_mask(ids, start + 1, stop, self.goldfish_k)
        span = ids[start:stop].astype(np.int64)
        targets = np.where(counted, span[1:], IGNORE_INDEX)
        return Batch(span[None, :-1], targets[None], sample.length, [np.arange(sample.length)])


@dataclass(frozen=True)
class MultipleChoiceSet:
    """Multiple-choice questions to score. The options branch off one copy of the prompt."""

    questions: Sequence[Choice]

    def __len__(self) -> int:
        return len(self.questions)

    def batch(self, indices: Sequence[int]) -> Batch:
        return concatenate([_branching(self.questions[index]) for index in indices])

    def confusion(self, indices: Sequence[int], losses: np.ndarray, size: int) -> np.ndarray:
        """Counts by correct answer and by prediction, which is the option with the lowest mean loss over its tokens.

        `losses` has one for each target of `batch(indices)`.
        """
        counts = np.zeros((size, size))
        start = 0
        for _, options, answer in (self.questions[index] for index in indices):
            means = []
            for option in options:
                means.append(losses[start : start + len(option)].mean())
                start += len(option)
            counts[answer, np.argmin(means)] += 1
        return counts

    def max_options(self) -> int:
        return max((len(question.options) for question in self.questions), default=0)

    def chance(self) -> float:
        return float(np.mean([1 / len(question.options) for question in self.questions]))


def _branching(question: Choice) -> Batch:
    # Each branch starts with the prompt's last token, whose target is that option's first.
    trunk, last = question.prompt[:-1].astype(np.int64), question.prompt[-1:]
    inputs = [trunk]
    targets = [np.full(len(trunk), IGNORE_INDEX)]
    sequences = []
    for option in question.options:
        start = sum(map(len, inputs))
        sequences.append(np.r_[: len(trunk), start : start + len(option)])
        inputs += [last, option[:-1]]
        targets.append(option)
    return Batch(np.concatenate(inputs)[None], np.concatenate(targets)[None], sum(map(len, inputs)), sequences)
