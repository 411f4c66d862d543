"""Computes a study's statistics and builds results.json, from which the tables and the report are made."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from scipy import optimize, stats

from optimist._version import __version__
from optimist.config.sources import public_options
from optimist.study.candidates import Candidate, StudyContext
from optimist.study.design import Study, rescale_schedule
from optimist.study.runs import COSTS, HINT_METRICS
from optimist.study.search import Match
from optimist.utils.urls import without_credentials

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
EQUAL_STEPS = "equal_steps"
EQUAL_COST = "equal_gradient_evaluations"
ALPHA = 0.05
POWER = 0.8
MAX_LOG_FACTOR = 7.0  # an interval of a thousand times either way says as little as any wider one
NO_DIFFERENCE = "no detectable difference"


def collect_results(
    context: StudyContext, confirmed: list[str], matches: dict[str, Match | None], workers: int, threads: int, gpus: int
) -> dict[str, Any]:
    study = context.study
    views = {EQUAL_STEPS: context.at_equal_steps, EQUAL_COST: context.at_equal_cost}
    base = context.at_equal_steps[study.baseline]
    return {
        "format_version": FORMAT_VERSION,
        "title": study.title,
        "baseline": study.baseline,
        "inputs": context.fingerprint(),
        "confirm_path": study.confirm_path and without_credentials(study.confirm_path),
        "trials_per_arm": len(base.trials),
        "tuning_seed": base.args.seed,
        "seeds": [args.seed for args in context.confirmation_args(base)],
        "software": f"Optimist {__version__}, torch {torch.__version__}",
        "hardware": f"{workers} workers of {threads} threads on " + (torch.cuda.get_device_name() if gpus else "CPU"),
        "arms": {name: {view: _describe(context, views[view][name]) for view in views} for name in study.arms},
        **_comparisons(context, confirmed, views),
        "matches": {name: _describe_match(context, name, match) for name, match in matches.items()},
        "differences": context.differences(is_tuned=True),
    }


def collect_sizes(
    study: Study, by_size: dict[str, Any], parameters: dict[str, int], folders: dict[str, str]
) -> dict[str, Any]:
    sizes = {
        name: {"parameters": parameters[name], "folder": folders[name], "matches": results["matches"]}
        | {"tokens": results["arms"][study.baseline][EQUAL_STEPS]["tokens"]}
        | {"best": {arm: views[EQUAL_STEPS]["best"] for arm, views in results["arms"].items()}}
        for name, results in by_size.items()
    }
    shared = ("format_version", "baseline", "seeds", "longest_match", "software", "hardware")
    first = next(iter(by_size.values()))
    return {key: first[key] for key in shared} | {"title": study.title, "sizes": sizes}


def _describe(context: StudyContext, candidate: Candidate) -> dict[str, Any]:
    search = candidate.search
    schedule = context.schedule(candidate.args)
    trials = [
        {"rate": context.learning_rate(candidate, trial), "settings": trial.settings, "loss": result.loss}
        | {"diverged": result.diverged, "failed": result.failed, "run": result.run}
        for (trial, _), result in zip(search.results, candidate.trials, strict=True)
    ]
    best = [trial for trial, _ in search.results].index(search.best)
    losses = [result.score for result in candidate.seeds if result.diverged is None]
    complete = bool(losses) and len(losses) == len(candidate.seeds)
    return {
        "label": candidate.label,
        "steps": schedule.total_steps,
        "tokens": schedule.total_samples * schedule.length,
        "grad_evals": context.cost(candidate.args),
        "trials": trials,
        "best": None if search.all_diverged else trials[best] | {"at_an_edge": search.best_is_at_an_edge},
        "starting_values": candidate.starting_values,
        "untried_values": search.has_untried_values,
        "hint_quality": {name: candidate.trials[best].curves[name] for name in HINT_METRICS},
        "seeds": [
            {"loss": result.loss, "diverged": result.diverged, "seconds": result.seconds, "run": result.run}
            | {"curve": result.curves["val_loss"], "failed": result.failed}
            | {"costs": {name: [cost for _, cost in result.curves[name]] for name in COSTS if name in result.curves}}
            for result in candidate.seeds
        ],
        # A mean over only the seeds that did not diverge would be biased in the arm's favor.
        "mean": statistics.fmean(losses) if complete else None,
        "deviation": statistics.stdev(losses) if complete else None,
        "seconds": statistics.fmean(result.seconds for result in candidate.seeds) if complete else None,
        "config": public_options(context.confirmation_args(candidate)[0]),
    }


def _comparisons(context: StudyContext, confirmed: list[str], views: dict[str, dict[str, Candidate]]) -> dict[str, Any]:
    study = context.study
    with_baseline = [(name, study.baseline) for name in confirmed if name != study.baseline]
    primary = with_baseline if study.primary is None else study.primary
    # If both arms cost the same, the two views are the same comparison, which is counted once.
    family = {(id(candidates[arm]), id(candidates[other])) for candidates in views.values() for arm, other in primary}
    rows = []
    for view, candidates in views.items():
        for arm, other in dict.fromkeys([*with_baseline, *primary, *study.pairs]):
            is_primary = (arm, other) in primary
            row = {"view": view, "arm": arm, "reference": other, "primary": is_primary}
            rows.append(row | _difference(candidates[arm], candidates[other], len(family) if is_primary else 1))
    return {"primary_comparisons": len(family), "comparisons": rows}


def _difference(candidate: Candidate, reference: Candidate, family_size: int) -> dict[str, Any]:
    for side in (candidate, reference):
        diverged = sum(result.diverged is not None for result in side.seeds)
        if diverged or not side.seeds:
            where = f"on {diverged} of {len(side.seeds)} seeds" if side.seeds else "in every trial"
            what = "failed" if any(result.failed for result in side.seeds or side.trials) else "diverged"
            verdict = f"{what} {where}" if side is candidate else f"{reference.label} {what} {where}"
            return dict.fromkeys(("mean", "low", "high", "detectable")) | {"verdict": verdict}
    losses, others = ([result.score for result in side.seeds] for side in (candidate, reference))
    difference = paired_difference(losses, others, family_size)
    return difference.to_dict() | {"verdict": difference.verdict}


def _describe_match(context: StudyContext, name: str, match: Match | None) -> dict[str, Any] | None:
    if match is None:
        return None

    def tokens(steps: float) -> int:
        """Rounded up, against the arm."""
        args = rescale_schedule(context.at_equal_steps[name].args, max(1, math.ceil(steps - 1e-9)))
        return context.schedule(args).total_samples * context.length

    full = context.schedule(context.at_equal_steps[context.study.baseline].args).total_samples * context.length
    fewest, most = match.interval or (None, None)
    return {
        "tokens": tokens(match.steps),
        "enough": tokens(match.enough),
        "too_few": match.too_few and tokens(match.too_few),
        "multiplier": full / tokens(match.steps),
        "multiplier_low": most and full / tokens(most),
        "multiplier_high": fewest and full / tokens(math.floor(fewest)),
    }


def match_interval(match: Match, losses: dict[int, list[float]], targets: list[float]) -> tuple[float, float] | None:
    """The paired interval of the loss at the crossing, as steps along the line between the two measured lengths."""
    if match.too_few is None or not all(map(math.isfinite, losses[match.too_few])):
        return None
    short, long = losses[match.too_few], losses[match.enough]
    span = math.log(match.enough / match.too_few)
    share = math.log(match.steps / match.too_few) / span
    at_crossing = paired_difference([a + share * (b - a) for a, b in zip(short, long, strict=True)], targets)
    slope = (statistics.fmean(short) - statistics.fmean(long)) / span
    factor = math.exp(min(MAX_LOG_FACTOR, (at_crossing.high - at_crossing.low) / 2 / slope))
    return match.steps / factor, match.steps * factor


@dataclass(frozen=True)
class Difference:
    """A mean difference in loss and its confidence interval."""

    mean: float
    low: float
    high: float
    detectable: float  # the smallest true difference that the test detects with 80% power, at the observed variance

    @property
    def verdict(self) -> str:
        if self.high < 0:
            return "better"
        return "worse" if self.low > 0 else NO_DIFFERENCE

    def to_dict(self) -> dict[str, float]:
        return {"mean": self.mean, "low": self.low, "high": self.high, "detectable": self.detectable}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Difference":
        return cls(stored["mean"], stored["low"], stored["high"], stored["detectable"])


def paired_difference(losses: list[float], reference: list[float], family_size: int = 1) -> Difference:
    """A paired t-test of `losses - reference`: its 95% interval, Bonferroni-corrected for `family_size` comparisons."""
    differences = [loss - other for loss, other in zip(losses, reference, strict=True)]
    dof = len(differences) - 1
    mean = statistics.fmean(differences)
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    critical = float(stats.t.isf(ALPHA / family_size / 2, dof))
    shift = optimize.brentq(lambda shift: stats.nct.sf(critical, dof, shift) - POWER, 0, 2 * critical + 3)
    return Difference(mean, mean - critical * error, mean + critical * error, shift * error)
