"""Fits L = E + A / N^α + B / D^β, by the Huber loss of the log residuals, as Besiroglu et al. (2024) do."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from args import UsageError

HUBER_DELTA = 1e-3
RESAMPLES = 200
LEFT_OUT_SHARE = 0.2  # of the runs, with the most compute
FEWEST_VALUES, FEWEST_RUNS, SMALLEST_SPAN = 3, 9, 3.5
EXPONENTS = (0.01, 3.0)


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best_for(self, flops: float) -> dict[str, float]:
        """With 6 FLOPs for each parameter and token."""
        total = self.alpha + self.beta
        log_size = (math.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * math.log(flops / 6)) / total
        parameters = math.exp(min(100, max(0, log_size)))
        tokens = flops / 6 / parameters
        return {"parameters": parameters, "tokens": tokens, "loss": self.loss(parameters, tokens)}


def why_too_small(parameters: np.ndarray, tokens: np.ndarray) -> str | None:
    if len(parameters) < FEWEST_RUNS:
        return f"five numbers need at least {FEWEST_RUNS} runs, and it has {len(parameters)}"
    for name, values in {"sizes": parameters, "lengths in tokens per parameter": tokens / parameters}.items():
        if len(np.unique(np.log(values).round(1))) < FEWEST_VALUES or values.max() < SMALLEST_SPAN * values.min():
            return f"it needs at least {FEWEST_VALUES} {name}, that span a factor of 4 or more"
    return None


def analyze(runs: np.ndarray, flops: float) -> dict[str, Any]:
    """`runs` has the columns parameters, tokens and loss. `flops` is the budget to find the best size for."""
    parameters, tokens, _ = runs.T
    if problem := why_too_small(parameters, tokens):
        raise UsageError(f"the ladder is too small to support a fit: {problem}.")
    fit = _Fit(runs)
    best = fit.best()
    law = fit.as_law(best)

    # The lengths of one size branch off one run and share its noise, so they share their weight.
    sizes = np.unique(parameters, return_inverse=True)[1]
    random = np.random.default_rng(0)
    weights = (
        random.exponential(size=sizes.max() + 1)[sizes] * random.exponential(size=len(runs)) for _ in range(RESAMPLES)
    )
    laws = [fit.as_law(fit.refined(best, each).x) for each in weights]
    intervals = dict(zip(Law._fields, _interval(laws).T.tolist(), strict=True))

    optimum = law.best_for(flops)
    bounds = _interval([list(each.best_for(flops).values()) for each in laws]).T.tolist()
    return {
        **law._asdict(),
        **{f"{name}_interval": bounds for name, bounds in intervals.items()},
        "budget": {
            "flops": flops,
            **optimum,
            **{f"{name}_interval": each for name, each in zip(optimum, bounds, strict=True)},
        },
        "left_out": _left_out(runs),
        "doubt": _doubt(intervals),
    }


def _interval(samples: list[Any]) -> np.ndarray:
    return np.percentile(np.array(samples), (2.5, 97.5), axis=0)


def _doubt(intervals: dict[str, list[float]]) -> str | None:
    loose = [
        name
        for name in ("alpha", "beta")
        if intervals[name][1] > 2 * intervals[name][0]
        or not EXPONENTS[0] * 1.1 < intervals[name][0] < EXPONENTS[1] / 1.1
    ]
    if not loose:
        return None
    return f"These runs do not pin down {' or '.join(loose)}, so the best size is a guess. Add larger and longer runs"


def _left_out(runs: np.ndarray) -> list[dict[str, float]]:
    """The largest runs, each with the loss that a fit to the others predicts. Empty if those are too few."""
    by_compute = runs[np.argsort(runs[:, 0] * runs[:, 1], kind="stable")]
    kept, largest = np.split(by_compute, [len(runs) - math.ceil(LEFT_OUT_SHARE * len(runs))])
    if why_too_small(kept[:, 0], kept[:, 1]):
        return []
    fit = _Fit(kept)
    law = fit.as_law(fit.best())
    return [
        dict(parameters=size, tokens=length, loss=loss, predicted=law.loss(size, length))
        for size, length, loss in largest.tolist()
    ]


class _Fit:
    """Its variables are the logs of the three terms at the runs' mean size and length, and the two exponents."""

    def __init__(self, runs: np.ndarray) -> None:
        logs = np.log(runs)
        self.center = logs[:, :2].mean(0)
        self.offsets, self.log_loss = (logs[:, :2] - self.center).T, logs[:, 2]

    def best(self) -> np.ndarray:
        terms = self.log_loss.mean() + np.log([0.05, 0.3])
        starts = itertools.product(
            [self.log_loss.min() - 0.2, self.log_loss.min() - 1], terms, terms, *[(0.2, 0.5, 1.0)] * 2
        )
        results = [self.refined(np.array(start), np.ones_like(self.log_loss)) for start in starts]
        return min(results, key=lambda result: result.fun).x

    def refined(self, start: np.ndarray, weights: np.ndarray) -> Any:
        bounds = [(-20, 20)] * 3 + [EXPONENTS] * 2
        options = {"ftol": 1e-13, "gtol": 1e-10, "maxiter": 2000}
        return optimize.minimize(
            self._objective, start, (weights,), "L-BFGS-B", jac=True, bounds=bounds, options=options
        )

    def as_law(self, values: np.ndarray) -> Law:
        factors = np.exp(values[1:3] + values[3:] * self.center)
        return Law(math.exp(values[0]), *factors.tolist(), *values[3:].tolist())

    def _objective(self, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        terms = np.exp([np.full_like(self.log_loss, values[0]), *(values[1:3, None] - values[3:, None] * self.offsets)])
        total = terms.sum(0)
        residuals = np.log(total) - self.log_loss
        slopes = terms / total * weights * residuals.clip(-HUBER_DELTA, HUBER_DELTA) / HUBER_DELTA
        gradient = np.concatenate([slopes.sum(1), -(slopes[1:] * self.offsets).sum(1)])
        return float(weights @ special.huber(HUBER_DELTA, residuals)) / HUBER_DELTA, gradient
