"""A finished study as plain data: results.json. The tables and the report are made from it alone."""

import dataclasses
import statistics
from typing import Any

import torch

from optimist import __version__
from optimist.study.design import rescaled
from optimist.study.entrants import Entrant, Field
from optimist.study.matching import Match
from optimist.study.runs import HINT_METRICS
from optimist.study.statistics import paired_difference

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
EQUAL_STEPS, EQUAL_COST = "equal_steps", "equal_gradient_evaluations"


def collect_results(
    field: Field, confirmed: list[str], matches: dict[str, Match | None], workers: int, threads: int, gpus: int
) -> dict[str, Any]:
    study = field.study
    views = {EQUAL_STEPS: field.at_equal_steps, EQUAL_COST: field.at_equal_cost}
    base = field.at_equal_steps[study.baseline]
    return {
        "format_version": FORMAT_VERSION,
        "title": study.title,
        "baseline": study.baseline,
        "trials_per_arm": len(base.trials),
        "tuning_seed": base.args.seed,
        "seeds": [args.seed for args in field.confirmation_args(base)],
        "software": f"Optimist {__version__}, torch {torch.__version__}",
        "hardware": f"{workers} workers of {threads} threads on " + (torch.cuda.get_device_name() if gpus else "CPU"),
        "arms": {
            name: {view: _describe(field, entrants[name]) for view, entrants in views.items()} for name in study.arms
        },
        **_comparisons(field, confirmed, views),
        "matches": {name: _describe_match(field, name, match) for name, match in matches.items()},
    }


def _describe(field: Field, entrant: Entrant) -> dict[str, Any]:
    search, plan = entrant.search, field.plan(entrant.args)
    trials = [
        {"rate": field.rate(entrant, trial), "settings": trial.settings, "loss": result.loss}
        | {"diverged": result.diverged, "run": result.run}
        for (trial, _), result in zip(search.results, entrant.trials, strict=True)
    ]
    best = [trial for trial, _ in search.results].index(search.best)
    losses = [result.score for result in entrant.seeds if result.diverged is None]
    complete = bool(losses) and len(losses) == len(entrant.seeds)
    return {
        "label": entrant.label,
        "steps": plan.total_steps,
        "tokens": plan.total_samples * plan.length,
        "grad_evals": field.cost(entrant.args),
        "trials": trials,
        "best": None if search.all_diverged else trials[best] | {"at_an_edge": search.best_is_at_an_edge},
        "untried_values": search.has_untried_values,
        "hint_quality": {name: entrant.trials[best].curves[name] for name in HINT_METRICS},
        "seeds": [
            {"loss": result.loss, "diverged": result.diverged, "seconds": result.seconds, "run": result.run}
            | {"curve": result.curves["val_loss"]}
            for result in entrant.seeds
        ],
        # The mean of the seeds that survived would flatter an arm that sometimes diverges.
        "mean": statistics.fmean(losses) if complete else None,
        "deviation": statistics.stdev(losses) if complete else None,
        "seconds": statistics.fmean(result.seconds for result in entrant.seeds) if complete else None,
        "config": dataclasses.asdict(field.confirmation_args(entrant)[0]),
    }


def _comparisons(field: Field, confirmed: list[str], views: dict[str, dict[str, Entrant]]) -> dict[str, Any]:
    study = field.study
    with_baseline = [(name, study.baseline) for name in confirmed if name != study.baseline]
    primary = with_baseline if study.primary is None else study.primary
    # Where both arms cost the same, the two views hold one comparison, and it counts once.
    family = {(id(entrants[arm]), id(entrants[other])) for entrants in views.values() for arm, other in primary}
    rows = []
    for view, entrants in views.items():
        for arm, other in dict.fromkeys([*with_baseline, *primary]):
            is_primary = (arm, other) in primary
            row = {"view": view, "arm": arm, "reference": other, "primary": is_primary}
            rows.append(row | _difference(entrants[arm], entrants[other], len(family) if is_primary else 1))
    return {"primary_comparisons": len(family), "comparisons": rows}


def _difference(entrant: Entrant, reference: Entrant, family_size: int) -> dict[str, Any]:
    for side in (entrant, reference):
        diverged = sum(result.diverged is not None for result in side.seeds)
        if diverged or not side.seeds:
            where = f"on {diverged} of {len(side.seeds)} seeds" if side.seeds else "in every trial"
            verdict = f"{'diverged' if side is entrant else reference.label + ' diverged'} {where}"
            return dict.fromkeys(("mean", "low", "high", "detectable")) | {"verdict": verdict}
    losses, others = ([result.score for result in side.seeds] for side in (entrant, reference))
    difference = paired_difference(losses, others, family_size)
    return dataclasses.asdict(difference) | {"verdict": difference.verdict}


def _describe_match(field: Field, name: str, match: Match | None) -> dict[str, Any] | None:
    if match is None:
        return None

    def tokens(steps: float | None) -> int | None:
        args = field.at_equal_steps[name].args
        return field.plan(rescaled(args, round(steps))).total_samples * field.length if steps else None

    return {"tokens": tokens(match.steps), "enough": tokens(match.enough), "too_few": tokens(match.too_few)}
