"""Validation: on a fixed choice of samples, the same for every seed and layout."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from optimist.data.examples import Quiz
from optimist.data.stream import Samples, Stream
from optimist.engine.passes import Passes
from optimist.engine.ranks import from_all_ranks


def validate(passes: Passes, sets: Mapping[str, Samples], quizzes: Mapping[str, Quiz], most: int) -> dict[str, float]:
    """The token-weighted loss and the accuracy on up to `most` samples of each set, over all sets and by name."""
    sums = [("val_loss", name, *passes.loss(*chosen(samples, most))) for name, samples in sets.items()]
    for name, quiz in quizzes.items():
        counts = confusion(passes, quiz, most)
        sums.append(("val_accuracy", name, counts.trace(), counts.sum()))
    if passes.parallel.is_alone:  # participants have sets of their own, or none
        sums = [row for rows in from_all_ranks(passes.parallel.fabric, sums) for row in rows]

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for metric, name, total, count in sums:
        for key in [metric, f"{metric}/{name}"] if name else [metric]:
            totals[key] += total, count
    return {key: float(total / count) for key, (total, count) in totals.items()}


def chosen(samples: Samples, most: int) -> tuple[Stream, range]:
    return Stream(samples, seed=0, name="validation"), range(min(most, len(samples)))


def confusion(passes: Passes, quiz: Quiz, most: int) -> np.ndarray:
    """How often each option was chosen (columns) when each was right (rows)."""
    stream, positions = chosen(quiz, most)
    size = quiz.most_options()
    counts = np.zeros((size, size))
    for part, losses in passes.target_losses(stream, positions):
        counts += quiz.confusion([stream.index(position) for position in part], losses, size)
    return np.reshape(passes.parallel.total(*counts.flat), counts.shape)
