"""The run directory: its lock, and the checkpoints in it."""

import dataclasses
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from args import UsageError
from optimist.checkpoint.format import Checkpoint, DamagedCheckpointError, OpenCheckpoint
from optimist.distributed.cluster import may_be_restarted
from optimist.errors import RunError
from optimist.storage import layout, run_owner
from optimist.storage.layout import EVENTS_FILE, FINAL, LOCK_FILE, METRICS_FILE
from optimist.storage.ownership import ANY_CONTENT, MANIFEST_FILE, Owner
from optimist.utils import console, files

RESTART_SECONDS = 120  # for the last attempt's first rank to be killed, which may be on another node


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    owner: Owner
    """It makes every change to the checkpoints, on the rank that writes."""
    id: str
    checkpoint: Checkpoint | None = None
    """The one that the run resumes from."""
    superseded: tuple[Path, ...] = ()
    """The directory's checkpoints that are damaged, or later than that one."""
    is_writer: bool = True
    """Whether this rank writes it. Rank 0 does, and so does any rank that has its own."""

    @property
    def is_branch(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.folder.parent.resolve() != self.path.resolve()

    @property
    def own_checkpoint(self) -> Checkpoint | None:
        return None if self.is_branch else self.checkpoint

    def step_folder(self, step: int) -> Path:
        return self.path / layout.step_name(step)

    def claim(self) -> None:
        """The first change that a launch makes."""
        is_copy = run_owner.is_copy(self.owner)
        if is_copy:
            console.say(f"{self.path} is a copy of {self.owner.path}, and from here on a run of its own.")
        self.owner.written |= dict.fromkeys(run_owner.LOGS, ANY_CONTENT)
        self.owner.claim("run", self.id)
        for name in (EVENTS_FILE, METRICS_FILE):  # they change in place, and `cp -al` shares them with its copy
            log = self.path / name
            if log.exists() and log.stat().st_nlink > 1:
                self.owner.write(name, log.read_bytes())
        if is_copy:  # or both would log to one run of Weights & Biases
            self.owner.delete_files([layout.WANDB_ID_FILE])

    def record_event(self, event: str, step: int, **details: Any) -> None:
        record = {"event": event, "step": step, **details, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        with (self.path / EVENTS_FILE).open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"  # a full disk may have cut the last line short
            file.write(separator + json.dumps(record).encode() + b"\n")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a folder that becomes the checkpoint of that name. The weights that were final/ before are kept."""
        try:
            with self.owner.staging(name) as staging:
                yield staging
                finished = self.owner.manifest(FINAL) if name == FINAL else None
                kept = layout.earlier_final_name(self.owner, layout.step_in(finished)) if finished else None
                self.owner.install(staging, name, keep_old_as=kept)
        except OSError as error:
            raise RunError(f"cannot save {self.path / name}: {error}. Earlier checkpoints are untouched.") from error
        if kept:
            console.say(f"The model that was {FINAL}/ until now is kept in {self.path / kept}")

    def set_aside(self, folders: tuple[Path, ...]) -> None:
        for folder in folders:
            self.owner.set_aside(folder.name)

    def rolled_back_to(self, step: int, open_checkpoint: OpenCheckpoint = Checkpoint.open) -> "RunDirectory | None":
        """This directory as it would resume from its newest valid checkpoint up to that step."""
        own = own_checkpoint_folders(self.path, self.owner)
        try:
            checkpoint, damaged = newest_valid([folder for folder in own if step_of(folder) <= step], open_checkpoint)
        except UsageError:
            return None
        later = [folder for folder in own if step_of(folder) > step]
        return dataclasses.replace(self, checkpoint=checkpoint, superseded=(*later, *damaged))

    def prune(self, keep: int, kept_steps: set[int]) -> None:
        present = [name for name in self.owner.written if (self.path / name / MANIFEST_FILE).exists()]
        for name in layout.steps_newest_first(present)[keep:]:
            if layout.step_named(name) not in kept_steps:
                self.owner.delete(name)


def check_checkpoint_name(name: str) -> None:
    """A named checkpoint must not take a name that the run directory uses for something else."""
    if not layout.is_free_for_a_checkpoint(name):
        raise UsageError(f"a checkpoint cannot be called {name!r}. Choose another name, of letters, digits and -.")


def own_checkpoint_folders(path: Path, owner: Owner) -> list[Path]:
    """Those that the run may resume from, or else set aside."""
    if not owner.written:
        return []
    folders = layout.checkpoint_folders(path)
    return [each for each in folders if owner.manifest(each.name) or layout.is_damaged_step(owner.folder, each.name)]


def step_of(folder: Path) -> int:
    if layout.is_step(folder.name):
        return layout.step_named(folder.name)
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
    """Without a path it makes a new directory under out/. A run that is refused leaves nothing behind."""
    is_new = path is None or not path.exists()
    lock = ExitStack()
    try:
        path = path or _new_directory(Path("out") / recipe)
        path.mkdir(parents=True, exist_ok=True)
        had_lock_file = (path / LOCK_FILE).exists()
        lock.enter_context(files.locked(path / LOCK_FILE, RESTART_SECONDS if may_be_restarted() else 0))
    except Timeout as error:
        raise UsageError(f"another run is writing {path}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"out_dir: cannot write {path or 'out'}: {error.strerror}.", "out_dir") from error
    try:
        yield path
    finally:
        with lock, suppress(OSError):
            if not (had_lock_file or layout.is_run_directory(path)):
                (path / LOCK_FILE).unlink()
            if is_new:
                path.rmdir()


def _new_directory(parent: Path) -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
    raise AssertionError
