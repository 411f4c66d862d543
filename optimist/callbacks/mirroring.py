"""Copies each checkpoint to the URL in the option `mirror`, while training continues."""

import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from args import UsageError
from optimist import console, files
from optimist.callbacks.base import Callback, TrainerView
from optimist.errors import RunError
from optimist.mirror import RUN_FILES, Mirror
from optimist.protocols import Outcome


class Mirroring(Callback):
    """For the rank that writes the run directory. A failed upload is a warning, since the local copy is whole."""

    def __init__(self, url: str) -> None:
        self.mirror, self.uploader = Mirror(url), ThreadPoolExecutor(1, "mirror")
        self.waiting: dict[str, tuple[Future[None], Path]] = {}

    def on_train_start(self, trainer: TrainerView) -> None:
        run_dir = trainer.run_dir
        if self.mirror.checkpoints() and (run_dir.checkpoint is None or run_dir.is_branch):
            raise UsageError(
                f"the mirror {self.mirror.url} already holds a run. Continue it with --resume true and an empty "
                "--out_dir, or choose another URL."
            )
        for leftover in run_dir.path.glob(".mirror-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def on_checkpoint_saved(self, trainer: TrainerView, path: Path) -> None:
        # An upload that has not begun gives way to a later one of its kind, so a slow link cannot fill the disk.
        kind = "step" if path.name.startswith("step-") else path.name
        if (earlier := self.waiting.get(kind)) and earlier[0].cancel():
            shutil.rmtree(earlier[1], ignore_errors=True)
        snapshot = _snapshot(path)
        self.waiting[kind] = self.uploader.submit(self._upload, snapshot, path), snapshot

    def on_train_end(self, trainer: TrainerView, outcome: Outcome) -> None:
        if any(not upload.done() for upload, _ in self.waiting.values()):
            console.say(f"Waiting for the upload to {self.mirror.url}")

    def close(self) -> None:
        self.uploader.shutdown()

    def _upload(self, snapshot: Path, checkpoint: Path) -> None:
        try:
            self.mirror.upload(snapshot, checkpoint.name)
            # What is gone here is old, or was rolled back. The one just uploaded stays in any case.
            for name in self.mirror.checkpoints() if checkpoint.name.startswith("step-") else ():
                if name.startswith("step-") and name != checkpoint.name and not checkpoint.with_name(name).exists():
                    self.mirror.remove(name)
        except (RunError, UsageError, OSError) as error:
            console.warn(f"{checkpoint} was not mirrored: {error}")
        finally:
            shutil.rmtree(snapshot, ignore_errors=True)


def _snapshot(checkpoint: Path) -> Path:
    """Links keep its files if the checkpoint is removed during the upload."""
    snapshot = Path(tempfile.mkdtemp(prefix=".mirror-", dir=checkpoint.parent))
    shutil.copytree(checkpoint, snapshot / checkpoint.name, copy_function=files.link_or_copy)
    for name in RUN_FILES:
        shutil.copyfile(checkpoint.with_name(name), snapshot / name)
    return snapshot
