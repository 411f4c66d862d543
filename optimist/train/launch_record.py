"""The first changes that a launch makes to its run directory, once nothing can refuse it any more."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from args import RunArgs
from optimist.checkpoint.bases import keep_bases
from optimist.checkpoint.provenance import Code, record_provenance
from optimist.checkpoint.resume import changed_arguments, open_mirror
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.sources import dump_config
from optimist.interfaces import BaseFolder, TrainState
from optimist.planning.report import resuming_warnings
from optimist.planning.schedule import TrainingSchedule
from optimist.storage.layout import BEST, CONFIG_FILE, run_of
from optimist.storage.mirror import Mirror
from optimist.train import summary
from optimist.utils import console


def claim_places(run_dir: RunDirectory, args: RunArgs, bases: Mapping[str, BaseFolder]) -> Mirror | None:
    """For a rank that writes. The mirror is checked again, since tokenizing may have taken hours."""
    mirror = open_mirror(run_dir, args)
    run_dir.claim()
    if mirror:
        mirror.claim(run_dir.owner)
    keep_bases(run_dir, bases)
    return mirror


def record_start(
    run_dir: RunDirectory,
    args: RunArgs,
    state: TrainState,
    schedule: TrainingSchedule,
    code: Code,
    code_changes: list[str],
) -> None:
    """Writes the run's first event, config and code, and sets aside what a resumed run is about to replace."""
    event = "start"
    details: dict[str, Any] = {}
    checkpoint = run_dir.checkpoint
    if checkpoint:
        event = "branch" if run_dir.is_branch else "resume"
        details = {"source": str(checkpoint.folder), "changes": changed_arguments(checkpoint, args) + code_changes}
        if run_dir.is_branch and (parent := run_of(checkpoint.folder)):
            details["parent"] = os.path.relpath(parent, run_dir.path.resolve())
        summary.print_resuming(checkpoint, details["changes"])
        for warning in resuming_warnings(schedule, state, checkpoint.manifest["metrics"].get("lr"), details["changes"]):
            console.warn(warning)
    if run_dir.is_writer:
        run_dir.record_event(event, state.step, **details)
        record_provenance(run_dir, state.step, code)
        run_dir.set_aside(run_dir.superseded)
        run_dir.owner.write(CONFIG_FILE, dump_config(args).encode())


def record_corrected_reading(run_dir: RunDirectory, state: TrainState) -> None:
    console.say(
        f"{'Changed':<9} how the data files are read, which this version of Optimist has corrected. The run goes on "
        "from its weights, optimizer state and step, with the new reading"
    )
    if run_dir.is_writer:
        run_dir.record_event("reading_changed", state.step)


def record_other_validation(run_dir: RunDirectory, state: TrainState, fingerprint: str) -> None:
    reset = f", so the best {state.best.metric} and eval.patience are reset" if state.best else ""
    console.say(f"{'Changed':<9} the validation samples. Their losses do not compare with the earlier ones{reset}")
    if run_dir.is_writer:
        run_dir.record_event("validation_changed", state.step)
        best = run_dir.owner.manifest(BEST)
        if state.best and best and best.get("validation") != fingerprint:
            run_dir.owner.set_aside(BEST)


def where_launched(run_dir: RunDirectory) -> dict[str, str]:
    """With this, a later launch finds the relative paths in the config."""
    return {"working_directory": str(Path.cwd()), "run_directory": str(run_dir.path.resolve())}
