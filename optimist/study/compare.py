"""Runs a study: estimates its cost, tunes each arm, confirms on fresh seeds, matches the baseline, and reports."""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from args import UsageError
from optimist import console, files
from optimist.distributed.topology import count_gpus
from optimist.study.candidates import Candidate, StudyContext
from optimist.study.design import Study, rescale_schedule, with_options
from optimist.study.pool import Job, Pool
from optimist.study.report import write_report
from optimist.study.results import RESULTS_FILE, collect_results
from optimist.study.search import FIRST_GRID, Match, steps_to_reach
from optimist.study.tables import format_tables

PROBE_STEPS = 7


def compare(
    study: Study, out_dir: Path, runs_dir: Path, workers: int | None = None, estimate_only: bool = False
) -> dict[str, Any] | None:
    """Returns the contents of results.json. A signal raises `StoppedError`, after which the same call resumes."""
    try:
        for directory in (out_dir, runs_dir):
            directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out_dir / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"another study is writing {out_dir}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}.") from error
    with lock:
        context = StudyContext(study)
        gpus = 0 if study.arms[study.baseline].args.accelerator == "cpu" else count_gpus()
        with Pool(runs_dir, context.inputs, workers, gpus) as pool:
            estimate(context, pool)
            if estimate_only:
                return None
            tune(context, pool)
            confirmed = confirm(context, pool)
            matches = match_baseline(context, pool, confirmed) if study.match_baseline else {}
        results = collect_results(context, confirmed, matches, pool.workers, pool.threads, gpus)
        files.write_atomically(out_dir / RESULTS_FILE, json.dumps(results, indent=1, allow_nan=False))
        report = write_report(results, out_dir)
    console.say(
        f"\n{format_tables(results)}\n\nThe report is {report}, and the numbers are in {out_dir / RESULTS_FILE}."
    )
    return results


def estimate(context: StudyContext, pool: Pool) -> None:
    """Times a few steps of each arm, to estimate the cost and to fail early if an arm cannot run."""
    study, candidates = context.study, context.candidates
    probes = {
        name: with_options(
            rescale_schedule(candidate.args, PROBE_STEPS), {"eval.max_samples": 1, "eval.interval": None}
        )
        for name, candidate in context.at_equal_steps.items()
    }
    timed = pool.run("Timing each arm", list(probes.items()), context.cost)
    step_seconds = {name: result.median_step_seconds for name, result in zip(probes, timed, strict=True)}
    seconds = [step_seconds[c.arm.name] * context.schedule(c.args).total_steps for c in candidates]
    confirmed = len(candidates) if study.confirm_best is None else min(len(candidates), study.confirm_best + 1)
    tuned_values = max(sum(map(len, candidate.search.fields.values())) for candidate in candidates)
    fewest = min(study.max_trials, max(study.min_trials, len(FIRST_GRID) + tuned_values))
    runs = [trials * len(candidates) + study.seeds * confirmed for trials in (fewest, study.max_trials)]
    times = [tqdm.format_interval(count * statistics.fmean(seconds) / pool.workers) for count in runs]
    excluded = "validation and matching the baseline" if study.match_baseline else "validation"
    console.say(
        f"Estimate: {runs[0]} to {runs[1]} runs, depending on how far the grids extend, or {times[0]} to {times[1]} on "
        f"{console.plural(pool.workers, 'worker')}, not counting {excluded}. Reused runs take no time."
    )


def tune(context: StudyContext, pool: Pool) -> None:
    """Runs rounds of one trial per candidate until every search is finished, so all get the same number of trials."""
    study, candidates = context.study, context.candidates
    for number in range(1, study.max_trials + 1):
        trials = [(candidate, candidate.search.next_trial()) for candidate in candidates]
        jobs = [
            (f"{c.label} at {context.learning_rate(c, trial):g}", context.trial_args(c, trial)) for c, trial in trials
        ]
        for (candidate, trial), result in zip(trials, pool.run(f"Trial {number}", jobs, context.cost), strict=True):
            candidate.search.results.append((trial, result.score))
            candidate.trials.append(result)
        if number >= study.min_trials and all(candidate.search.is_finished for candidate in candidates):
            return


def confirm(context: StudyContext, pool: Pool) -> list[str]:
    """Reruns the best trials on fresh seeds, and returns the names of the arms that were selected for it."""
    study = context.study
    losses = {name: min(result.score for result in c.trials) for name, c in context.at_equal_steps.items()}
    if context.at_equal_steps[study.baseline].search.all_diverged:
        console.warn(f"the baseline {study.baseline} diverged in every trial, so nothing can be compared with it.")
    ranked = sorted((name for name in losses if name != study.baseline), key=losses.__getitem__)
    selected = {study.baseline, *ranked[: study.confirm_best], *(name for pair in study.primary or () for name in pair)}
    candidates = [c for c in context.candidates if c.arm.name in selected and not c.search.all_diverged]
    jobs = [job for candidate in candidates for job in _confirmation_jobs(context, candidate)]
    results = iter(pool.run("Fresh seeds", jobs, context.cost))
    for candidate in candidates:
        candidate.seeds = [next(results) for _ in range(study.seeds)]
    return [name for name in study.arms if name in selected]


def _confirmation_jobs(context: StudyContext, candidate: Candidate) -> list[Job]:
    return [(f"{candidate.label}, seed {args.seed}", args) for args in context.confirmation_args(candidate)]


def match_baseline(context: StudyContext, pool: Pool, confirmed: list[str]) -> dict[str, Match | None]:
    """Finds the number of steps that each arm needs to reach the baseline's final loss."""

    def mean_loss(candidate: Candidate, steps: int) -> float:
        jobs = [(label, rescale_schedule(args, steps)) for label, args in _confirmation_jobs(context, candidate)]
        results = pool.run(f"{candidate.label} in {steps:,} steps", jobs, context.cost)
        return statistics.fmean(result.score for result in results)

    baseline = context.at_equal_steps[context.study.baseline]
    if not baseline.seeds or any(result.diverged for result in baseline.seeds):
        return {}
    target = statistics.fmean(result.score for result in baseline.seeds)
    if context.study.match_baseline == "primary" and context.study.primary:
        confirmed = [name for name in confirmed if name in dict(context.study.primary)]
    candidates = [context.at_equal_steps[name] for name in confirmed]
    return {
        candidate.arm.name: steps_to_reach(target, context.steps, functools.partial(mean_loss, candidate))
        for candidate in candidates
        if candidate.seeds and candidate is not baseline
    }
