"""A run's folder: who may write it, and which checkpoint the run goes on from."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.fabric import Fabric

from args import PretrainArgs, UsageError
from optimist import console
from optimist.engine.checkpoint import MANIFEST_FILE, BrokenCheckpointError, Checkpoint
from optimist.engine.launch import together
from optimist.engine.records import EVENTS_FILE, METRICS_FILE, read_records

CONFIG_FILE = "config.yaml"
FINAL = "final"
LOCK_FILE = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    checkpoint: Checkpoint | None = None
    """What the run goes on from."""
    superseded: tuple[Path, ...] = ()
    """The folder's checkpoints that are broken, or later than that one."""

    @property
    def is_branch(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.folder.parent.resolve() != self.path.resolve()

    def step_folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def record_event(self, event: str, step: int, **details: Any) -> None:
        record = {"event": event, "step": step, **details, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        with (self.path / EVENTS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def clear_the_way(self) -> None:
        """Moves superseded checkpoints to discarded/, and removes what a killed save left."""
        for folder in self.superseded:
            targets = (self.path / "discarded" / f"{folder.name}-{number}" for number in itertools.count(1))
            target = next(target for target in targets if not target.exists())
            target.parent.mkdir(exist_ok=True)
            folder.rename(target)
            console.warn(f"moved {folder} to {target}.")
        for leftover in self.path.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep: int | None) -> None:
        for folder in _step_folders(self.path)[keep:] if keep else ():
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")))  # never half a checkpoint in view


@contextmanager
def claimed_folder(fabric: Fabric, args: PretrainArgs, recipe: str) -> Iterator[RunFolder]:
    """Rank 0 locks the folder and picks the checkpoint. Nothing in it is changed yet."""
    with ExitStack() as stack:
        folder = None
        with together(fabric):
            if fabric.is_global_zero:
                source = Path(args.resume).expanduser() if args.resume not in (True, False, "auto") else None  # type: ignore[arg-type]
                path = stack.enter_context(_locked(_out_dir(args.out_dir, source), recipe))
                folder = _inspect(path, args.resume, source)
                if args.fresh_optimizer and not folder.is_branch:
                    raise UsageError("fresh_optimizer is for a branch: --resume CHECKPOINT --out_dir NEW_FOLDER.")
        yield fabric.broadcast(folder)  # type: ignore[misc]


def _out_dir(out_dir: str | None, source: Path | None) -> Path | None:
    if out_dir is not None:
        return Path(out_dir).expanduser()
    return source if source is not None and (source / EVENTS_FILE).exists() else None


@contextmanager
def _locked(path: Path | None, recipe: str) -> Iterator[Path]:
    is_new = path is None or not path.exists()
    try:
        path = path or _new_folder(Path("out") / recipe)
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK_FILE, timeout=0)
        lock.acquire()
    except Timeout as error:
        raise UsageError(f"another run is writing {path}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"out_dir: cannot write {path or 'out'}: {error.strerror}.", "out_dir") from error
    try:
        yield path
    finally:
        lock.release()
        if is_new and {entry.name for entry in path.iterdir()} <= {LOCK_FILE}:
            shutil.rmtree(path, ignore_errors=True)


def _new_folder(parent: Path) -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
    raise AssertionError


def _step_folders(path: Path) -> list[Path]:
    """The newest first."""
    folders = [folder for folder in path.glob("step-*") if folder.name[5:].isdigit()]
    return sorted(folders, key=lambda folder: int(folder.name[5:]), reverse=True)


def _checkpoint_folders(path: Path) -> list[Path]:
    return _step_folders(path) + [folder for folder in [path / FINAL] if folder.exists()]


def _inspect(path: Path, resume: bool | str, source: Path | None) -> RunFolder:
    own = _checkpoint_folders(path)
    holds_a_run = own or any((path / name).exists() for name in (EVENTS_FILE, METRICS_FILE, CONFIG_FILE))
    if source is not None:
        if not source.is_dir():
            raise UsageError(f"resume: there is no folder {source}. Give true, false, auto or a checkpoint.", "resume")
        candidates = _checkpoint_folders(source) if (source / EVENTS_FILE).exists() else [source]
    else:
        candidates = own if resume else []

    if not candidates:
        ever_saved = any(event.get("event") == "checkpoint" for event in read_records(path / EVENTS_FILE))
        if resume == "auto" and ever_saved:
            raise UsageError(f"the run in {path} saved checkpoints, but they are gone. Choose another --out_dir.")
        if resume and resume != "auto":
            raise UsageError(f"resume: {source or path} holds no checkpoint. --resume auto would start afresh.")
        if resume == "auto" and _is_unsaved_branch(path):
            raise UsageError(f"{path} is a branch with no checkpoint yet. Start it again from its parent's checkpoint.")
        if holds_a_run and not (resume and (path / EVENTS_FILE).exists()):
            raise UsageError(f"{path} already holds a run. Go on with --resume true, or choose another --out_dir.")
        return RunFolder(path)

    checkpoint, broken = _newest_whole(candidates)
    folder = RunFolder(path, checkpoint)
    if folder.is_branch:
        if own or (holds_a_run and not _is_unsaved_branch(path)):
            raise UsageError(f"{path} already holds a run. Go on with --resume true, or choose another --out_dir.")
        return folder
    later = [other for other in own if other not in broken and _step_of(other) > checkpoint.step]
    return RunFolder(path, checkpoint, (*broken, *later))


def _is_unsaved_branch(path: Path) -> bool:
    """A branch that died before its first checkpoint can only be started again."""
    events = {event.get("event") for event in read_records(path / EVENTS_FILE)}
    return "branch" in events and "checkpoint" not in events


def _newest_whole(candidates: list[Path]) -> tuple[Checkpoint, list[Path]]:
    problems: dict[Path, str] = {}
    for folder in sorted(candidates, key=_step_of, reverse=True):
        try:
            checkpoint = Checkpoint.verified(folder)
        except BrokenCheckpointError as error:
            problems[folder] = f"{folder} ({error})"
            continue
        for problem in problems.values():
            console.warn(f"passing over the broken checkpoint {problem}.")
        return checkpoint, list(problems)
    raise UsageError(
        f"resume: no whole checkpoint among {', '.join(problems.values())}. "
        "To start anew from weights alone, use --initial_checkpoint_dir."
    )


def _step_of(folder: Path) -> int:
    with suppress(ValueError):
        return int(folder.name.removeprefix("step-"))
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))["progress"]["step"])
    return 0
