"""Carries out a study: estimate, tune, confirm, match, report."""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from args import UsageError
from optimist import console, files
from optimist.engine.layout import count_gpus
from optimist.study.design import Study, changed, rescaled
from optimist.study.entrants import Entrant, Field
from optimist.study.matching import Match, steps_to_reach
from optimist.study.pool import Pool
from optimist.study.report import write_report
from optimist.study.results import RESULTS_FILE, collect_results
from optimist.study.search import FIRST_GRID
from optimist.study.tables import as_text

PROBE_STEPS = 7


def compare(
    study: Study, out_dir: Path, runs_dir: Path, workers: int | None = None, estimate_only: bool = False
) -> dict[str, Any] | None:
    """Returns what it writes to results.json. Raises `StoppedError` on a signal; the same call then resumes."""
    try:
        for folder in (out_dir, runs_dir):
            folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out_dir / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"another study is writing {out_dir}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}.") from error
    with lock:
        field = Field(study)
        gpus = 0 if study.arms[study.baseline].args.accelerator == "cpu" else count_gpus()
        with Pool(runs_dir, field.inputs, workers, gpus) as pool:
            estimate(field, pool)
            if estimate_only:
                return None
            tune(field, pool)
            confirmed = confirm(field, pool)
            matches = match_baseline(field, pool, confirmed) if study.match_baseline else {}
        results = collect_results(field, confirmed, matches, pool.workers, pool.threads, gpus)
        files.write_whole(out_dir / RESULTS_FILE, json.dumps(results, indent=1, allow_nan=False))
        report = write_report(results, out_dir)
    console.say(f"\n{as_text(results)}\n\nThe report is {report}, and the numbers are in {out_dir / RESULTS_FILE}.")
    return results


def estimate(field: Field, pool: Pool) -> None:
    """Times a few steps of each arm, which also finds an arm that cannot run before hours are spent."""
    study, entrants = field.study, field.entrants
    probes = {
        name: changed(rescaled(entrant.args, PROBE_STEPS), {"eval.max_samples": 1, "eval.interval": None})
        for name, entrant in field.at_equal_steps.items()
    }
    timed = pool.run("Timing each arm", list(probes.items()), field.cost)
    step_seconds = {name: result.median_step_seconds for name, result in zip(probes, timed, strict=True)}
    seconds = [step_seconds[entrant.arm.name] * field.plan(entrant.args).total_steps for entrant in entrants]
    confirmed = len(entrants) if study.confirm_best is None else min(len(entrants), study.confirm_best + 1)
    tuned_values = max(sum(map(len, entrant.search.fields.values())) for entrant in entrants)
    fewest = min(study.max_trials, max(study.min_trials, len(FIRST_GRID) + tuned_values))
    runs = [trials * len(entrants) + study.seeds * confirmed for trials in (fewest, study.max_trials)]
    times = [tqdm.format_interval(count * statistics.fmean(seconds) / pool.workers) for count in runs]
    console.say(
        f"Estimate: {runs[0]} to {runs[1]} runs, as the rate grids extend, or {times[0]} to {times[1]} of steps on "
        f"{console.plural(pool.workers, 'worker')}. Reused runs take nothing; validation"
        f"{' and matching the baseline are' if study.match_baseline else ' is'} extra."
    )


def tune(field: Field, pool: Pool) -> None:
    """In rounds of one trial for every entrant, for as long as any needs another. So all get the same number."""
    study, entrants = field.study, field.entrants
    for number in range(1, study.max_trials + 1):
        trials = [entrant.search.next_trial() for entrant in entrants]
        jobs = [
            (f"{entrant.label} at {field.rate(entrant, trial):g}", field.trial_args(entrant, trial))
            for entrant, trial in zip(entrants, trials, strict=True)
        ]
        for entrant, trial, result in zip(entrants, trials, pool.run(f"Trial {number}", jobs, field.cost), strict=True):
            entrant.search.results.append((trial, result.score))
            entrant.trials.append(result)
        if number >= study.min_trials and all(entrant.search.is_settled for entrant in entrants):
            return


def confirm(field: Field, pool: Pool) -> list[str]:
    """Reruns the winners on fresh seeds, and returns the names of the arms that it took."""
    study = field.study
    losses = {name: min(result.score for result in entrant.trials) for name, entrant in field.at_equal_steps.items()}
    if field.at_equal_steps[study.baseline].search.all_diverged:
        console.warn(f"the baseline {study.baseline} diverged in every trial, so nothing can be compared with it.")
    ranked = sorted((name for name in losses if name != study.baseline), key=losses.__getitem__)
    taken = {study.baseline, *ranked[: study.confirm_best], *(name for pair in study.primary or () for name in pair)}
    entrants = [entrant for entrant in field.entrants if entrant.arm.name in taken and not entrant.search.all_diverged]
    jobs = [
        (f"{entrant.label}, seed {args.seed}", args)
        for entrant in entrants
        for args in field.confirmation_args(entrant)
    ]
    results = iter(pool.run("Fresh seeds", jobs, field.cost))
    for entrant in entrants:
        entrant.seeds = [next(results) for _ in range(study.seeds)]
    return [name for name in study.arms if name in taken]


def match_baseline(field: Field, pool: Pool, confirmed: list[str]) -> dict[str, Match | None]:
    def mean_loss(entrant: Entrant, steps: int) -> float:
        jobs = [
            (f"{entrant.label}, seed {args.seed}", rescaled(args, steps)) for args in field.confirmation_args(entrant)
        ]
        return statistics.fmean(
            result.score for result in pool.run(f"{entrant.label} in {steps:,} steps", jobs, field.cost)
        )

    baseline = field.at_equal_steps[field.study.baseline]
    if not baseline.seeds or any(result.diverged for result in baseline.seeds):
        return {}
    target = statistics.fmean(result.score for result in baseline.seeds)
    if field.study.match_baseline == "primary" and field.study.primary:
        confirmed = [name for name in confirmed if name in dict(field.study.primary)]
    entrants = [field.at_equal_steps[name] for name in confirmed]
    return {
        entrant.arm.name: steps_to_reach(target, field.steps, functools.partial(mean_loss, entrant))
        for entrant in entrants
        if entrant.seeds and entrant is not baseline
    }
