"""A run's folder, and the checkpoints in it."""

import itertools
import json
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from args import UsageError
from optimist import console
from optimist.checkpoint.format import MANIFEST_FILE, BrokenCheckpointError, Checkpoint
from optimist.checkpoint.logs import EVENTS_FILE

CONFIG_FILE = "config.yaml"
FINAL = "final"
BEST = "best"


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    checkpoint: Checkpoint | None = None
    """What the run goes on from."""
    superseded: tuple[Path, ...] = ()
    """The folder's checkpoints that are broken, or later than that one."""
    is_mine: bool = True
    """Whether this rank writes it: rank 0 does, and each federated participant its own."""

    @property
    def is_branch(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.folder.parent.resolve() != self.path.resolve()

    def step_folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def record_event(self, event: str, step: int, **details: Any) -> None:
        record = {"event": event, "step": step, **details, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        with (self.path / EVENTS_FILE).open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            was_cut_short = file.read(1) not in (b"", b"\n")  # by a full disk
            file.write(b"\n" * was_cut_short + json.dumps(record).encode() + b"\n")

    def clear_the_way(self) -> None:
        """Moves superseded checkpoints to discarded/, and removes what a killed save left."""
        for folder in self.superseded:
            targets = (self.path / "discarded" / f"{folder.name}-{number}" for number in itertools.count(1))
            target = next(target for target in targets if not target.exists())
            target.parent.mkdir(exist_ok=True)
            folder.rename(target)
            console.warn(f"moved {folder} to {target}.")
        for leftover in (*self.path.glob(".step-*"), *self.path.glob(f".{BEST}.shards")):
            shutil.rmtree(leftover, ignore_errors=True)

    def back_at(self, step: int) -> "RunDirectory | None":
        """This folder as it would go on from its newest whole checkpoint up to that step."""
        own = checkpoint_folders(self.path)
        try:
            checkpoint, broken = newest_whole([folder for folder in own if step_of(folder) <= step])
        except UsageError:
            return None
        return RunDirectory(self.path, checkpoint, (*(folder for folder in own if step_of(folder) > step), *broken))

    def retire(self, keep: int | None, kept_steps: set[int]) -> list[Path]:
        """Hides all but the newest checkpoints, so that half of one is never in view, for the caller to remove."""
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


def newest_whole(candidates: list[Path]) -> tuple[Checkpoint, list[Path]]:
    problems: dict[Path, str] = {}
    for folder in sorted(candidates, key=step_of, reverse=True):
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
        "Restore one from a copy, or choose another --out_dir."
    )
