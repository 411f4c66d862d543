"""Validation: on a fixed choice of samples, the same for every seed and layout."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from optimist.data.examples import MultipleChoiceSet
from optimist.data.sampler import Dataset, Sampler
from optimist.distributed.collectives import all_gather
from optimist.distributed.strategy import Passes


def validate(
    passes: Passes, sets: Mapping[str, Dataset], multiple_choice_sets: Mapping[str, MultipleChoiceSet], most: int
) -> dict[str, float]:
    """The token-weighted loss and the accuracy on up to `most` samples of each set, over all sets and by name."""
    sums = [("val_loss", name, *passes.loss(*chosen(samples, most))) for name, samples in sets.items()]
    for name, quiz in multiple_choice_sets.items():
        counts = confusion(passes, quiz, most)
        sums.append(("val_accuracy", name, counts.trace(), counts.sum()))
    if passes.parallel.is_alone:  # participants have sets of their own, or none
        sums = [row for rows in all_gather(passes.parallel.fabric, sums) for row in rows]

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for metric, name, total, count in sums:
        for key in [metric, f"{metric}/{name}"] if name else [metric]:
            totals[key] += total, count
    return {key: float(total / count) for key, (total, count) in totals.items()}


def chosen(samples: Dataset, most: int) -> tuple[Sampler, range]:
    return Sampler(samples, seed=0, name="validation"), range(min(most, len(samples)))


def confusion(passes: Passes, quiz: MultipleChoiceSet, most: int) -> np.ndarray:
    """How often each option was chosen (columns) when each was right (rows)."""
    stream, positions = chosen(quiz, most)
    size = quiz.most_options()
    counts = np.zeros((size, size))
    for part, losses in passes.target_losses(stream, positions):
        counts += quiz.confusion([stream.index(position) for position in part], losses, size)
    return np.reshape(passes.parallel.total(*counts.flat), counts.shape)
