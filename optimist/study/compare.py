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
from optimist.distributed.topology import count_gpus
from optimist.study.candidates import Candidate, StudyContext
from optimist.study.design import Study, changed, rescaled
from optimist.study.pool import Pool
from optimist.study.report import write_report
from optimist.study.results import RESULTS_FILE, collect_results
from optimist.study.search import FIRST_GRID, Match, steps_to_reach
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
        field = StudyContext(study)
        gpus = 0 if study.arms[study.baseline].args.accelerator == "cpu" else count_gpus()
        with Pool(runs_dir, field.inputs, workers, gpus) as pool:
            estimate(field, pool)
            if estimate_only:
                return None
            tune(field, pool)
            confirmed = confirm(field, pool)
            matches = match_baseline(field, pool, confirmed) if study.match_baseline else {}
        results = collect_results(field, confirmed, matches, pool.workers, pool.threads, gpus)
        files.write_atomically(out_dir / RESULTS_FILE, json.dumps(results, indent=1, allow_nan=False))
        report = write_report(results, out_dir)
    console.say(f"\n{as_text(results)}\n\nThe report is {report}, and the numbers are in {out_dir / RESULTS_FILE}.")
    return results


def estimate(field: StudyContext, pool: Pool) -> None:
    """Times a few steps of each arm, which also finds an arm that cannot run before hours are spent."""
    study, candidates = field.study, field.candidates
    probes = {
        name: changed(rescaled(candidate.args, PROBE_STEPS), {"eval.max_samples": 1, "eval.interval": None})
        for name, candidate in field.at_equal_steps.items()
    }
    timed = pool.run("Timing each arm", list(probes.items()), field.cost)
    step_seconds = {name: result.median_step_seconds for name, result in zip(probes, timed, strict=True)}
    seconds = [step_seconds[candidate.arm.name] * field.plan(candidate.args).total_steps for candidate in candidates]
    confirmed = len(candidates) if study.confirm_best is None else min(len(candidates), study.confirm_best + 1)
    tuned_values = max(sum(map(len, candidate.search.fields.values())) for candidate in candidates)
    fewest = min(study.max_trials, max(study.min_trials, len(FIRST_GRID) + tuned_values))
    runs = [trials * len(candidates) + study.seeds * confirmed for trials in (fewest, study.max_trials)]
    times = [tqdm.format_interval(count * statistics.fmean(seconds) / pool.workers) for count in runs]
    console.say(
        f"Estimate: {runs[0]} to {runs[1]} runs, as the rate grids extend, or {times[0]} to {times[1]} of steps on "
        f"{console.plural(pool.workers, 'worker')}. Reused runs take nothing; validation"
        f"{' and matching the baseline are' if study.match_baseline else ' is'} extra."
    )


def tune(field: StudyContext, pool: Pool) -> None:
    """In rounds of one trial for every entrant, for as long as any needs another. So all get the same number."""
    study, candidates = field.study, field.candidates
    for number in range(1, study.max_trials + 1):
        trials = [candidate.search.next_trial() for candidate in candidates]
        jobs = [
            (f"{candidate.label} at {field.rate(candidate, trial):g}", field.trial_args(candidate, trial))
            for candidate, trial in zip(candidates, trials, strict=True)
        ]
        for candidate, trial, result in zip(
            candidates, trials, pool.run(f"Trial {number}", jobs, field.cost), strict=True
        ):
            candidate.search.results.append((trial, result.score))
            candidate.trials.append(result)
        if number >= study.min_trials and all(candidate.search.is_settled for candidate in candidates):
            return


def confirm(field: StudyContext, pool: Pool) -> list[str]:
    """Reruns the winners on fresh seeds, and returns the names of the arms that it took."""
    study = field.study
    losses = {
        name: min(result.score for result in candidate.trials) for name, candidate in field.at_equal_steps.items()
    }
    if field.at_equal_steps[study.baseline].search.all_diverged:
        console.warn(f"the baseline {study.baseline} diverged in every trial, so nothing can be compared with it.")
    ranked = sorted((name for name in losses if name != study.baseline), key=losses.__getitem__)
    taken = {study.baseline, *ranked[: study.confirm_best], *(name for pair in study.primary or () for name in pair)}
    candidates = [
        candidate for candidate in field.candidates if candidate.arm.name in taken and not candidate.search.all_diverged
    ]
    jobs = [
        (f"{candidate.label}, seed {args.seed}", args)
        for candidate in candidates
        for args in field.confirmation_args(candidate)
    ]
    results = iter(pool.run("Fresh seeds", jobs, field.cost))
    for candidate in candidates:
        candidate.seeds = [next(results) for _ in range(study.seeds)]
    return [name for name in study.arms if name in taken]


def match_baseline(field: StudyContext, pool: Pool, confirmed: list[str]) -> dict[str, Match | None]:
    def mean_loss(candidate: Candidate, steps: int) -> float:
        jobs = [
            (f"{candidate.label}, seed {args.seed}", rescaled(args, steps))
            for args in field.confirmation_args(candidate)
        ]
        return statistics.fmean(
            result.score for result in pool.run(f"{candidate.label} in {steps:,} steps", jobs, field.cost)
        )

    baseline = field.at_equal_steps[field.study.baseline]
    if not baseline.seeds or any(result.diverged for result in baseline.seeds):
        return {}
    target = statistics.fmean(result.score for result in baseline.seeds)
    if field.study.match_baseline == "primary" and field.study.primary:
        confirmed = [name for name in confirmed if name in dict(field.study.primary)]
    candidates = [field.at_equal_steps[name] for name in confirmed]
    return {
        candidate.arm.name: steps_to_reach(target, field.steps, functools.partial(mean_loss, candidate))
        for candidate in candidates
        if candidate.seeds and candidate is not baseline
    }
