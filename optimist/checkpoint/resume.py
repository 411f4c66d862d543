"""Who may write a run's folder, and which checkpoint the run goes on from."""

import dataclasses
import itertools
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from lightning.fabric import Fabric

from args import RunArgs, UsageError
from optimist import console
from optimist.checkpoint.logs import EVENTS_FILE, METRICS_FILE, read_records
from optimist.checkpoint.run_dir import BEST, CONFIG_FILE, RunDirectory, checkpoint_folders, newest_whole, step_of
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.engine.resuming import check_same

LOCK_FILE = ".lock"


@contextmanager
def claimed_folder(fabric: Fabric, args: RunArgs, recipe: str) -> Iterator[RunDirectory]:
    """Rank 0 locks the folder and picks the checkpoint. Nothing in it is changed yet.

    Every other federated participant has a folder of its own inside it, so they need no storage in common.
    """
    source = Path(args.resume).expanduser() if args.resume not in (True, False, "auto") else None  # type: ignore[arg-type]
    path = _out_dir(args.out_dir, source)
    with ExitStack() as stack:
        folder = None
        with sync_errors(fabric):
            if fabric.is_global_zero:
                path = stack.enter_context(_locked(path, recipe))
                folder = _inspect(path, args.resume, source)
                if args.fresh_optimizer and not folder.is_branch:
                    raise UsageError("fresh_optimizer is for a branch: --resume CHECKPOINT --out_dir NEW_FOLDER.")
                _check_kind(folder, recipe, fabric.world_size if args.strategy == "federated" else None)
        first: RunDirectory = fabric.broadcast(folder)  # type: ignore[assignment]
        if args.strategy != "federated":
            yield dataclasses.replace(first, is_mine=fabric.is_global_zero)
            return
        with sync_errors(fabric):
            if not fabric.is_global_zero:
                path = stack.enter_context(_locked((path or first.path) / _own(fabric), recipe))
                source = source and (
                    source / _own(fabric)
                    if (source / _own(fabric)).exists()
                    else source.parent / _own(fabric) / source.name
                )
        yield _newest_in_common(fabric, path or first.path, args.resume, source, first)


def _own(fabric: Fabric) -> str:
    return f"participant-{fabric.global_rank}"


def _check_kind(folder: RunDirectory, recipe: str, participants: int | None) -> None:
    check_same(folder, {"recipe": recipe})
    if folder.checkpoint:
        before = (folder.checkpoint.manifest["identity"]["federation"] or {}).get("participants")
        if before != participants:
            kinds = [
                f"{console.plural(count, 'federated participant')}" if count else "no federation"
                for count in (before, participants)
            ]
            raise UsageError(
                f"cannot resume {folder.checkpoint.folder}: it has {kinds[0]}, and this run {kinds[1]}. "
                "Change that back, or start a new run from its weights."
            )


def _newest_in_common(
    fabric: Fabric, path: Path, resume: bool | str, source: Path | None, first: RunDirectory
) -> RunDirectory:
    """A kill may fall between two participants' saves."""
    folder, latest = first, math.inf
    while True:
        with sync_errors(fabric):
            if not fabric.is_global_zero or (folder.checkpoint and folder.checkpoint.step > latest):
                folder = _inspect(path, resume, source, latest)
        steps = all_gather(fabric, folder.checkpoint.step if folder.checkpoint else 0)
        if min(steps) == max(steps):
            return folder
        latest = min(steps)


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


def _inspect(path: Path, resume: bool | str, source: Path | None, latest: float = math.inf) -> RunDirectory:
    own = checkpoint_folders(path)
    holds_a_run = own or any((path / name).exists() for name in (EVENTS_FILE, METRICS_FILE, CONFIG_FILE))
    if source is not None:
        if not source.is_dir():
            raise UsageError(f"resume: there is no folder {source}. Give true, false, auto or a checkpoint.", "resume")
        candidates = checkpoint_folders(source) if (source / EVENTS_FILE).exists() else [source]
    else:
        candidates = own if resume else []
    candidates = [folder for folder in candidates if step_of(folder) <= latest]

    if not candidates:
        ever_saved = any(event.get("event") == "checkpoint" for event in read_records(path / EVENTS_FILE))
        if resume == "auto" and ever_saved:
            raise UsageError(f"the run in {path} saved checkpoints, but they are gone. Choose another --out_dir.")
        if resume and resume != "auto":
            raise UsageError(f"resume: {source or path} holds no checkpoint. --resume auto would start afresh.")
        if resume == "auto" and _is_unsaved_branch(path):
            raise UsageError(f"{path} is a branch with no checkpoint yet. Start it again from its parent's checkpoint.")
        if not (own or resume or ever_saved) and (path / EVENTS_FILE).exists():
            raise UsageError(f"{path} already holds a run, which saved nothing. --resume auto starts it afresh.")
        if holds_a_run and not (resume and (path / EVENTS_FILE).exists()):
            raise UsageError(f"{path} already holds a run. Go on with --resume true, or choose another --out_dir.")
        return RunDirectory(path, superseded=tuple(own))

    checkpoint, broken = newest_whole(candidates)
    folder = RunDirectory(path, checkpoint)
    if folder.is_branch:
        if own or (holds_a_run and not _is_unsaved_branch(path)):
            raise UsageError(f"{path} already holds a run. Go on with --resume true, or choose another --out_dir.")
        return folder
    later = [other for other in own if other not in broken and step_of(other) > checkpoint.step]
    if source is not None and later and (path / BEST).exists():  # this run may never reach it again
        later.append(path / BEST)
    return RunDirectory(path, checkpoint, (*broken, *later))


def _is_unsaved_branch(path: Path) -> bool:
    """A branch that died before its first checkpoint can only be started again."""
    events = {event.get("event") for event in read_records(path / EVENTS_FILE)}
    return "branch" in events and "checkpoint" not in events
