"""Trains one run of a study, and stores its result."""

import errno
import itertools
import json
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from args import PretrainArgs, UsageError
from optimist.callbacks.base import Callback
from optimist.callbacks.diagnostics import PREFIX
from optimist.checkpoint.logs import read_records
from optimist.config.access import with_options
from optimist.errors import DivergedError, RunError, StoppedError, one_line
from optimist.storage.layout import FINAL, METRICS_FILE, is_step
from optimist.storage.ownership import ANY_CONTENT, Owner
from optimist.storage.run_owner import LOGS, id_for_this_launch, open_owner
from optimist.study.runs import COSTS, FORMAT_VERSION, HINT_METRICS, RESULT_FILE, Result, load_result
from optimist.utils import console, files
from pretrain import pretrain

BRANCH_POINT = "branch-at-"
ERROR_FILE = "error.log"
Train = Callable[[PretrainArgs, Path], Result]


def train_one(args: PretrainArgs, run_dir: Path, callbacks: Sequence[Callback] = ()) -> Result:
    loss = diverged = None
    failed = False
    resume = args.resume if args.resume and not any(run_dir.glob("step-*")) else "auto"  # a branch, until it has saved
    try:
        with console.muted():
            outcome = pretrain(with_options(args, {"out_dir": str(run_dir), "resume": resume}), callbacks=callbacks)
        if outcome.stopped_by:
            raise StoppedError
        loss = outcome.val_loss
    except DivergedError as error:
        diverged = str(error).partition(". ")[0]
    except Exception as error:
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_disk_full or isinstance(error, UsageError | RunError | StoppedError):  # every run would meet these
            raise
        _claim(run_dir).write(ERROR_FILE, traceback.format_exc().encode())
        diverged = f"{one_line(error, 120)} (see {run_dir / ERROR_FILE})"
        failed = True

    rows = list(read_records(run_dir / METRICS_FILE))
    times = sorted(row["step_time_s"] for row in rows if "step_time_s" in row) or [0.0]
    cap = times[-1 - len(times) // 100]  # the slowest 1% of steps include compilation
    seconds = sum(min(time, cap) for time in times)
    columns = {"val_loss": "val_loss", **{name: PREFIX + name for name in HINT_METRICS}}
    curves = {
        name: [(row["step"], row[column]) for row in rows if row.get(column) is not None]
        for name, column in columns.items()
    }
    elapsed = itertools.accumulate(min(row.get("step_time_s", 0), cap) for row in rows)
    validated = [
        row | {"seconds": so_far} for row, so_far in zip(rows, elapsed, strict=True) if row.get("val_loss") is not None
    ]
    curves |= {name: [(row["step"], row[name]) for row in validated] for name in COSTS}
    steps, tokens, grad_evals = (rows[-1][name] if rows else 0 for name in ("step", "tokens", "grad_evals"))
    return Result(
        run_dir.name, loss, diverged, steps, tokens, grad_evals, seconds, times[len(times) // 2], curves, failed
    )


def execute(args: PretrainArgs, run_dir: Path, train: Train = train_one) -> None:
    """Trains or resumes a run, stores its result, and deletes its checkpoints, of which a study would have hundreds."""
    run_dir.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(run_dir.with_name(f".{run_dir.name}.lock")):  # studies share their runs
        earlier = load_result(run_dir)
        if earlier and earlier.failed:  # the cause may have passed, as a lack of memory does
            owner = _claim(run_dir)
            _delete_checkpoints(owner)
            owner.delete_files([RESULT_FILE, ERROR_FILE, *LOGS])
        if load_result(run_dir) is None:
            stored = {"format_version": FORMAT_VERSION, **train(args, run_dir).to_dict()}
            owner = _claim(run_dir)
            owner.write(RESULT_FILE, json.dumps(stored).encode())
            _delete_checkpoints(owner)


def _claim(run_dir: Path) -> Owner:
    owner = open_owner(run_dir)
    owner.written |= dict.fromkeys((RESULT_FILE, ERROR_FILE), ANY_CONTENT)
    owner.claim("run", id_for_this_launch(owner))
    return owner


def _delete_checkpoints(owner: Owner) -> None:
    for name in owner.checkpoints():
        if name == FINAL or is_step(name) or name.startswith(BRANCH_POINT):
            owner.delete(name)
    owner.empty_trash()
