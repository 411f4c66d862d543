"""One run of a study: its name on disk, and the result that stays when its checkpoints are gone."""

import dataclasses
import functools
import hashlib
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from args import PretrainArgs, UsageError
from optim import plugins
from optim.catalog import find_optimizer
from optimist import console, files
from optimist.callbacks.diagnostics import PREFIX
from optimist.checkpoint.logs import METRICS_FILE, read_records
from optimist.checkpoint.run_dir import FINAL
from optimist.errors import DivergedError
from optimist.study.design import changed
from pretrain import pretrain

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
HINT_METRICS = ("hint_cosine", "hint_relative_error")

# Where things are kept or logged does not change a result. The data counts by its content.
_INCIDENTAL = {"out_dir", "resume", "logger_name", "tokenizer_dir", "log.project", "log.run", "log.group"}
_INCIDENTAL |= {"data.path", "data.val_path", "data.cache_dir", "train.save_interval", "train.keep_checkpoints"}


class StoppedError(Exception):
    """A signal stopped the study. What it had done is saved."""


@dataclass(frozen=True)
class Result:
    run: str
    """The name of its folder."""
    loss: float | None
    """The final validation loss of a run that finished."""
    diverged: str | None
    steps: int
    tokens: int
    grad_evals: int
    seconds: float
    """In steps: without start-up, validation and saving. The slowest hundredth, where compiling falls, is capped."""
    median_step_seconds: float
    curves: dict[str, list[tuple[int, float]]]

    @property
    def score(self) -> float:
        return math.inf if self.loss is None else self.loss


def run_name(args: PretrainArgs, inputs: Any) -> str:
    """Equal for runs that must give the same result. `inputs` describes the content of the data and the weights."""
    # Only what differs from the defaults counts, so that a later version's new options rename nothing.
    defaults, options = _flattened(PretrainArgs()), _flattened(args)
    settings = {key: value for key, value in options.items() if value != defaults[key] and key not in _INCIDENTAL}
    for key, value in settings.items():
        if key in ("optim.name", "optim.hint_method") and plugins.names_a_file(str(value)):
            source, _, name = value.rpartition(":")
            try:
                settings[key] = [hashlib.sha256(Path(source).expanduser().read_bytes()).hexdigest(), name]
            except OSError as error:
                raise UsageError(f"{key}: cannot read {source}: {error.strerror}.") from error
    is_ours = not find_optimizer(args.optim.name).class_path.startswith(("torch.", "bitsandbytes."))
    return files.fingerprint([settings, inputs, is_ours and _learners_source()])[:16]


@functools.cache
def _learners_source() -> str:
    return files.fingerprint(
        [path.read_text(encoding="utf-8") for path in sorted(Path(plugins.__file__).parent.glob("*.py"))]
    )


def stored_result(folder: Path) -> Result | None:
    try:
        fields = json.loads((folder / RESULT_FILE).read_text(encoding="utf-8"))
        files.refuse_newer(folder, fields.pop("format_version"), FORMAT_VERSION)
        return Result(**fields)
    except FileNotFoundError:
        return None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / RESULT_FILE} is damaged. Remove its folder, and the run is repeated.") from error


def execute(args: PretrainArgs, folder: Path) -> None:
    """Trains, or goes on from where the run was stopped, and leaves its result in the folder."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):  # studies share their runs
        if stored_result(folder) is None:
            _train(args, folder)


def _train(args: PretrainArgs, folder: Path) -> None:
    loss = diverged = None
    try:
        with console.muted():
            outcome = pretrain(changed(args, {"out_dir": str(folder), "resume": "auto"}))
        if outcome.stopped_by:
            raise StoppedError
        loss = outcome.val_loss
    except DivergedError as error:
        diverged = str(error).partition(". ")[0]

    rows = list(read_records(folder / METRICS_FILE))
    times = sorted(row["step_time_s"] for row in rows if "step_time_s" in row) or [0.0]
    seconds = sum(min(time, times[-1 - len(times) // 100]) for time in times)
    columns = {"val_loss": "val_loss", **{name: PREFIX + name for name in HINT_METRICS}}
    curves = {
        name: [(row["step"], row[column]) for row in rows if row.get(column) is not None]
        for name, column in columns.items()
    }
    counts = [rows[-1][name] if rows else 0 for name in ("step", "tokens", "grad_evals")]
    result = Result(
        folder.name, loss, diverged, counts[0], counts[1], counts[2], seconds, times[len(times) // 2], curves
    )
    files.write_atomically(folder / RESULT_FILE, json.dumps({"format_version": FORMAT_VERSION, **vars(result)}))
    for checkpoint in (*folder.glob("step-*"), folder / FINAL):  # a study has hundreds
        shutil.rmtree(checkpoint, ignore_errors=True)


def _flattened(args: PretrainArgs) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in vars(args).items():
        is_group = dataclasses.is_dataclass(value)
        options |= {f"{name}.{key}": item for key, item in vars(value).items()} if is_group else {name: value}
    return options
