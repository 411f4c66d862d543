"""Runs a study: estimates its cost, tunes each arm, confirms on fresh seeds, matches the baseline, and reports."""

import dataclasses
import json
import re
import statistics
from pathlib import Path
from typing import Any

from tqdm import tqdm

from args import UsageError
from optimist.config.access import with_options
from optimist.distributed.topology import count_gpus
from optimist.study.candidates import Candidate, StudyContext
from optimist.study.design import Study, rescale_schedule
from optimist.study.earlier_split import open_context
from optimist.study.folder import StudyFolder, open_study_folder
from optimist.study.pool import Job, Pool
from optimist.study.report import write_report
from optimist.study.results import RESULTS_FILE, collect_results, collect_sizes, match_interval
from optimist.study.search import FIRST_GRID, Match, next_wave, steps_to_reach
from optimist.study.tables import differences_table, format_table, format_tables
from optimist.utils import console

PROBE_STEPS = 7
DOUBLINGS = 2  # in a study of sizes, an arm that loses still needs a multiplier


def compare(
    study: Study,
    out_dir: Path,
    runs_dir: Path,
    workers: int | None = None,
    estimate_only: bool = False,
    may_rename: bool = False,
) -> dict[str, Any] | None:
    """Returns the contents of results.json. A signal raises `StoppedError`, after which the same call resumes.

    With `may_rename`, an `out_dir` that holds another study gives way to the same name with a number.
    """
    # Every size is checked before the first run of any.
    sizes = {size_folder(name, index): name for index, name in enumerate(study.sizes, 1)}
    studies = {subfolder: study.sizes[name] for subfolder, name in sizes.items()} or {"": study}
    contexts = {subfolder: open_context(each, runs_dir) for subfolder, each in studies.items()}
    with open_study_folder(out_dir, study, contexts, may_rename) as folder:
        try:
            runs_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {error.filename}: {error.strerror}.") from error
        first = next(iter(contexts.values()))
        console.say(f"\n{format_table(differences_table(first.differences(is_tuned=False), 'Before tuning.'))}\n")
        found = {}
        for subfolder, context in contexts.items():
            found[subfolder] = _run(context, runs_dir, workers, estimate_only, DOUBLINGS if sizes else 0)
            if not estimate_only:
                _write(found[subfolder], folder, subfolder)
        if estimate_only or not sizes:
            return found.get("")
        by_size = {name: found[subfolder] for subfolder, name in sizes.items()}
        parameters = {name: contexts[subfolder].count_parameters() for subfolder, name in sizes.items()}
        results = collect_sizes(study, by_size, parameters, {name: subfolder for subfolder, name in sizes.items()})
        _write(results, folder, "")
        return results


def size_folder(name: str, index: int) -> str:
    return f"{index}-{re.sub(r'[^A-Za-z0-9._-]+', '-', name)[:60]}"


def _run(context: StudyContext, runs_dir: Path, workers: int | None, estimate_only: bool, doublings: int) -> Any:
    study = context.study
    gpus = 0 if study.arms[study.baseline].args.accelerator == "cpu" else count_gpus()
    with Pool(runs_dir, context.inputs, workers, gpus) as pool:
        estimate(context, pool)
        if estimate_only:
            return None
        tune(context, pool)
        pool.inputs = context.confirmation_inputs  # the names of later runs cover the second corpus
        confirmed = confirm(context, pool)
        matches = match_baseline(context, pool, confirmed, doublings) if study.match_baseline else {}
    results = collect_results(context, confirmed, matches, pool.workers, pool.threads, gpus)
    results["longest_match"] = 1 << doublings
    return results


def _write(results: dict[str, Any], folder: StudyFolder, subfolder: str) -> None:
    with folder.writing(subfolder) as staging:
        (staging / RESULTS_FILE).write_text(json.dumps(results, indent=1, allow_nan=False), encoding="utf-8")
        report = folder.path / subfolder / write_report(results, staging).name
    console.say(
        f"\n{format_tables(results)}\n\nThe report is {report}. Beside it are {RESULTS_FILE}, CSV files, table.tex, "
        "and each figure as PDF and PNG in figures/.\n"
    )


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
    cost = f"{runs[0]} to {runs[1]} runs, depending on how far the grids extend, or {times[0]} to {times[1]}"
    if runs[0] == runs[1]:
        cost = f"{runs[0]} runs, or {times[0]}"
    console.say(
        f"Estimate: {cost} on {console.plural(pool.workers, 'worker')}, not counting {excluded}. "
        "Reused runs take no time."
    )


def tune(context: StudyContext, pool: Pool) -> None:
    """Runs trials until every search is finished, and all have had the same number."""
    study, candidates = context.study, context.candidates
    while wave := next_wave([each.search for each in candidates], study.min_trials, study.max_trials, pool.workers):
        trials = [(candidates[index], candidates[index].search.next_trial()) for index in wave]
        jobs = [
            (f"{c.label} at {context.learning_rate(c, trial):g}", context.trial_args(c, trial)) for c, trial in trials
        ]
        title = f"Tuning, from trial {sum(len(each.trials) for each in candidates) + 1}"
        for (candidate, trial), result in zip(trials, pool.run(title, jobs, context.cost), strict=True):
            candidate.search.results.append((trial, result.score))
            candidate.trials.append(result)


def confirm(context: StudyContext, pool: Pool) -> list[str]:
    """Reruns the best trials on fresh seeds, and returns the names of the arms that were selected for it."""
    study = context.study
    losses = {name: min(result.score for result in c.trials) for name, c in context.at_equal_steps.items()}
    if context.at_equal_steps[study.baseline].search.all_diverged:
        console.warn(
            f"the baseline {study.baseline} diverged or failed in every trial, so nothing can be compared with it."
        )
    ranked = sorted((name for name in losses if name != study.baseline), key=losses.__getitem__)
    named = (name for pair in (*(study.primary or ()), *study.pairs) for name in pair)
    matched = study.match_baseline if isinstance(study.match_baseline, list) else ()
    selected = {study.baseline, *ranked[: study.confirm_best], *named, *matched}
    candidates = [c for c in context.candidates if c.arm.name in selected and not c.search.all_diverged]
    # The arms take turns, so that a change in the machine's speed affects their times alike.
    by_seed = zip(*(_confirmation_jobs(context, candidate) for candidate in candidates), strict=True)
    results = pool.run("Fresh seeds", [job for jobs in by_seed for job in jobs], context.cost)
    for index, candidate in enumerate(candidates):
        candidate.seeds = results[index :: len(candidates)]
    return [name for name in study.arms if name in selected]


def _confirmation_jobs(context: StudyContext, candidate: Candidate) -> list[Job]:
    return [(f"{candidate.label}, seed {args.seed}", args) for args in context.confirmation_args(candidate)]


def match_baseline(context: StudyContext, pool: Pool, confirmed: list[str], doublings: int) -> dict[str, Match | None]:
    """Finds the number of steps that each arm needs to reach the baseline's final loss."""
    baseline = context.at_equal_steps[context.study.baseline]
    if not baseline.seeds or any(result.diverged for result in baseline.seeds):
        return {}
    targets = [result.score for result in baseline.seeds]

    def match(candidate: Candidate) -> Match | None:
        losses: dict[int, list[float]] = {}

        def mean_loss(steps: int) -> float:
            jobs = [(label, rescale_schedule(args, steps)) for label, args in _confirmation_jobs(context, candidate)]
            losses[steps] = [
                each.score for each in pool.run(f"{candidate.label} in {steps:,} steps", jobs, context.cost)
            ]
            return statistics.fmean(losses[steps])

        found = steps_to_reach(statistics.fmean(targets), context.steps, mean_loss, doublings)
        return found and dataclasses.replace(found, interval=match_interval(found, losses, targets))

    if isinstance(context.study.match_baseline, list):
        confirmed = [name for name in confirmed if name in context.study.match_baseline]
    candidates = [context.at_equal_steps[name] for name in confirmed]
    return {each.arm.name: match(each) for each in candidates if each.seeds and each is not baseline}
