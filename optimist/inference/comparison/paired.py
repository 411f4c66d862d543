"""Differences between two models that were scored on the same examples, with 95% intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 200


class Difference(NamedTuple):
    """The model's value minus the baseline's. One example gives no interval."""

    value: float
    baseline: float
    low: float | None = None
    high: float | None = None

    def as_metrics(self, name: str) -> dict[str, float | None]:
        """The loss's difference goes by that word alone."""
        key = "difference" if name == "loss" else f"{name}_difference"
        bounds = {f"{key}_low": self.low, f"{key}_high": self.high}
        return {name: self.value, f"baseline_{name}": self.baseline, key: self.value - self.baseline, **bounds}

    def verdict(self, lower_is_better: bool | None) -> str:
        if self.low is None or self.high is None:
            return "no interval"
        if self.low <= 0 <= self.high:
            return "no clear change"
        if lower_is_better is None:
            return "lower" if self.high < 0 else "higher"
        return "better" if (self.high < 0) == lower_is_better else "worse"


def of_ratios(sums: np.ndarray, counts: np.ndarray, their_sums: np.ndarray, their_counts: np.ndarray) -> Difference:
    """Of means per token. The example is the unit, since its tokens are not independent. This is the delta method."""
    ours, theirs = sums.sum() / counts.sum(), their_sums.sum() / their_counts.sum()
    shares = (sums - ours * counts) / counts.mean() - (their_sums - theirs * their_counts) / their_counts.mean()
    if len(sums) < 2:
        return Difference(float(ours), float(theirs))
    return _around(ours, theirs, stats.t.ppf(0.975, len(sums) - 1) * shares.std(ddof=1) / len(sums) ** 0.5)


def of_means(ours: np.ndarray, theirs: np.ndarray) -> Difference:
    if not np.isin([ours, theirs], (0, 0.5, 1)).all():
        return of_ratios(ours, np.ones(len(ours)), theirs, np.ones(len(ours)))
    # Agresti and Min (2005) add half a case of each kind, so that a few answers which all agree prove nothing.
    count, changes = len(ours) + 2, ours - theirs
    mean = changes.sum() / count
    spread = stats.norm.ppf(0.975) * ((((changes**2).sum() + 1) / count - mean**2) / count) ** 0.5
    return Difference(
        float(ours.mean()), float(theirs.mean()), max(-1, float(mean - spread)), min(1, float(mean + spread))
    )


def by_bootstrap(ours: Sequence[Any], theirs: Sequence[Any], aggregate: Callable[[list[Any]], float]) -> Difference:
    """For a metric of the whole corpus, such as BLEU or perplexity."""
    random = np.random.default_rng(0)
    draws = (random.integers(len(ours), size=len(ours)) for _ in range(RESAMPLES if ours[1:] else 0))
    found = [aggregate([ours[at] for at in draw]) - aggregate([theirs[at] for at in draw]) for draw in draws]
    values = float(aggregate(list(ours))), float(aggregate(list(theirs)))
    return _around(*values, stats.t.ppf(0.975, len(ours) - 1) * np.std(found, ddof=1)) if found else Difference(*values)


def _around(ours: float, theirs: float, spread: float) -> Difference:
    return Difference(float(ours), float(theirs), float(ours - theirs - spread), float(ours - theirs + spread))
