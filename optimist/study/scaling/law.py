"""What a ladder's runs give: a law of each form, with intervals, a best size, and its error on the largest runs."""

import math
from typing import Any

import numpy as np

from args import UsageError
from optimist.study.scaling.forms import EXPONENTS, AdditiveFit, CoupledFit, Fit, Law

RESAMPLES = 200
LEFT_OUT_SHARE = 0.2  # of the runs, with the most compute
FEWEST_VALUES, FEWEST_RUNS, SMALLEST_SPAN = 3, 9, 3.5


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
    return {**_analyze(AdditiveFit, runs, flops), "coupled": _analyze(CoupledFit, runs, flops)}


def _analyze(form: type[Fit], runs: np.ndarray, flops: float) -> dict[str, Any]:
    fit = form(runs)
    best = fit.best()
    law = fit.as_law(best)

    # The lengths of one size branch off one run and share its noise, so they share their weight.
    sizes = np.unique(runs[:, 0], return_inverse=True)[1]
    random = np.random.default_rng(0)
    weights = (
        random.exponential(size=sizes.max() + 1)[sizes] * random.exponential(size=len(runs)) for _ in range(RESAMPLES)
    )
    laws = [fit.as_law(fit.refined(best, each).x) for each in weights]
    intervals = dict(zip(law._fields, _interval(laws).T.tolist(), strict=True))

    optimum = _best_run(law, flops)
    bounds = _interval([list(_best_run(each, flops).values()) for each in laws]).T.tolist()
    return {
        **law._asdict(),
        **{f"{name}_interval": bounds for name, bounds in intervals.items()},
        "budget": {
            "flops": flops,
            **optimum,
            **{f"{name}_interval": each for name, each in zip(optimum, bounds, strict=True)},
        },
        "left_out": _left_out(form, runs),
        "doubt": _doubt(intervals),
    }


def _best_run(law: Law, flops: float) -> dict[str, float]:
    parameters = law.best_size(flops)
    tokens = flops / 6 / parameters
    return {"parameters": parameters, "tokens": tokens, "loss": law.loss(parameters, tokens)}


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


def _left_out(form: type[Fit], runs: np.ndarray) -> list[dict[str, float]]:
    """The largest runs, each with the loss that a fit to the others predicts. Empty if those are too few."""
    by_compute = runs[np.argsort(runs[:, 0] * runs[:, 1], kind="stable")]
    kept, largest = np.split(by_compute, [len(runs) - math.ceil(LEFT_OUT_SHARE * len(runs))])
    if why_too_small(kept[:, 0], kept[:, 1]):
        return []
    fit = form(kept)
    law = fit.as_law(fit.best())
    return [
        dict(parameters=size, tokens=length, loss=loss, predicted=law.loss(size, length))
        for size, length, loss in largest.tolist()
    ]
