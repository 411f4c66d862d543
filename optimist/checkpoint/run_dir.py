"""The run directory: its lock, and the checkpoints in it."""

import itertools
import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from args import UsageError
from optimist import console, files
from optimist.checkpoint.format import MANIFEST_FILE, Checkpoint, DamagedCheckpointError, OpenCheckpoint
from optimist.checkpoint.logs import EVENTS_FILE
from optimist.distributed.cluster import may_be_restarted

RESTART_SECONDS = 120  # for the last attempt's first rank to be killed, which may be on another node
CONFIG_FILE = "config.yaml"
LOCK_FILE = ".lock"
FINAL = "final"
BEST = "best"
DISCARDED = "discarded"


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    checkpoint: Checkpoint | None = None
    """The one that the run resumes from."""
    superseded: tuple[Path, ...] = ()
    """The directory's checkpoints that are damaged, or later than that one."""
    is_writer: bool = True
    """Whether this rank writes it. Rank 0 does, and so does any rank that has its own."""

    @property
    def is_branch(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.folder.parent.resolve() != self.path.resolve()

    def step_folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def record_event(self, event: str, step: int, **details: Any) -> None:
        record = {"event": event, "step": step, **details, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        with (self.path / EVENTS_FILE).open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"  # a full disk may have cut the last line short
            file.write(separator + json.dumps(record).encode() + b"\n")

    def discard_superseded(self) -> None:
        """Moves superseded checkpoints to discarded/, and removes what a killed save left."""
        for folder in self.superseded:
            targets = (self.path / DISCARDED / f"{folder.name}-{number}" for number in itertools.count(1))
            target = next(target for target in targets if not target.exists())
            target.parent.mkdir(exist_ok=True)
            folder.rename(target)
            console.warn(f"moved {folder} to {target}.")
        for leftover in (each for name in (".step-*", ".*.shards", ".*.partial") for each in self.path.glob(name)):
            shutil.rmtree(leftover, ignore_errors=True)

    def rolled_back_to(self, step: int, open_checkpoint: OpenCheckpoint = Checkpoint.open) -> "RunDirectory | None":
        """This directory as it would resume from its newest valid checkpoint up to that step."""
        own = checkpoint_folders(self.path)
        try:
            checkpoint, damaged = newest_valid([folder for folder in own if step_of(folder) <= step], open_checkpoint)
        except UsageError:
            return None
        return RunDirectory(self.path, checkpoint, (*(folder for folder in own if step_of(folder) > step), *damaged))

    def retire(self, keep: int | None, kept_steps: set[int]) -> list[Path]:
        """Hides the old checkpoints for the caller to remove, so that a half-removed one is never visible."""
        old = [folder for folder in _step_folders(self.path)[keep:] if keep and step_of(folder) not in kept_steps]
        return [folder.rename(folder.with_name(f".{folder.name}.retired")) for folder in old]


def _step_folders(path: Path) -> list[Path]:
    """The newest first."""
    folders = [folder for folder in path.glob("step-*") if folder.name[5:].isdigit()]
    return sorted(folders, key=lambda folder: int(folder.name[5:]), reverse=True)


def checkpoint_folders(path: Path) -> list[Path]:
    return _step_folders(path) + [folder for folder in [path / FINAL] if folder.exists()]


def step_of(folder: Path) -> int:
    with suppress(ValueError):
        return int(folder.name.removeprefix("step-"))
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))["progress"]["step"])
    return 0


def newest_valid(
    candidates: list[Path], open_checkpoint: OpenCheckpoint = Checkpoint.open
) -> tuple[Checkpoint, list[Path]]:
    problems: dict[Path, str] = {}
    for folder in sorted(candidates, key=step_of, reverse=True):
        try:
            checkpoint = open_checkpoint(folder)
        except DamagedCheckpointError as error:
            problems[folder] = f"{folder} ({error})"
            continue
        for problem in problems.values():
            console.warn(f"skipping the damaged checkpoint {problem}.")
        return checkpoint, list(problems)
    raise UsageError(
        f"resume: no valid checkpoint among {', '.join(problems.values())}. "
        "Restore one from a copy, or choose another --out_dir."
    )


@contextmanager
def lock_directory(path: Path | None, recipe: str) -> Iterator[Path]:
    """Without a path it makes a new directory under out/. One that it made and that stayed empty is removed."""
    is_new, lock = path is None or not path.exists(), ExitStack()
    try:
        path = path or _new_directory(Path("out") / recipe)
        path.mkdir(parents=True, exist_ok=True)
        lock.enter_context(files.locked(path / LOCK_FILE, RESTART_SECONDS if may_be_restarted() else 0))
    except Timeout as error:
        raise UsageError(f"another run is writing {path}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"out_dir: cannot write {path or 'out'}: {error.strerror}.", "out_dir") from error
    try:
        yield path
    finally:
        lock.close()
        if is_new and {entry.name for entry in path.iterdir()} <= {LOCK_FILE}:
            shutil.rmtree(path, ignore_errors=True)


def _new_directory(parent: Path) -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
    raise AssertionError


def check_checkpoint_name(name: str) -> None:
    """A named checkpoint must not replace anything else in the run directory."""
    is_taken = name in (FINAL, DISCARDED, "tensorboard", "csv", "wandb")
    if is_taken or not re.fullmatch(r"(?!step-|participant-)\w[\w-]*", name):
        raise UsageError(f"a checkpoint cannot be called {name!r}. Choose another name, of letters, digits and -.")
