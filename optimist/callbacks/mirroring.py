"""Keeps the mirror up to date in the background, while training continues."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from args import UsageError
from optimist.callbacks.base import Callback, TrainerView
from optimist.errors import RunError
from optimist.interfaces import Outcome
from optimist.storage.mirror import Mirror
from optimist.storage.ownership import Owner
from optimist.utils import console
from optimist.utils.process import start_thread


class Mirroring(Callback):
    """For the rank that writes the run directory. A failed update is repeated by the next, and the last must succeed.

    Args:
        kept_steps: Gives the steps that `train.keep_checkpoints` must not remove.
    """

    def __init__(self, mirror: Mirror, run: Owner, kept_steps: Callable[[], set[int]]) -> None:
        self.mirror = mirror
        self.run = run
        self.kept_steps = kept_steps
        self.uploader = start_thread("mirror")
        self.waiting: Future[None] | None = None
        self.requests = 0
        self.outcome: Outcome | None = None

    def on_train_start(self, trainer: TrainerView) -> None:
        self.keep = trainer.args.train.keep_checkpoints
        self._request_update()

    def on_checkpoint_saved(self, trainer: TrainerView, path: Path) -> None:
        self._request_update()

    def on_rollback(self, trainer: TrainerView) -> None:
        self._request_update()

    def on_train_end(self, trainer: TrainerView, outcome: Outcome) -> None:
        self.outcome = outcome
        self.requests += 1

    def close(self) -> None:
        """The wait is here, since it may take longer than `train.stall_timeout`."""
        if self.outcome is None:  # the run has failed, and that error is the one to report
            self.uploader.shutdown()
            return
        console.say(f"Finishing the upload to {self.mirror.folder}")
        self.uploader.shutdown(cancel_futures=True)
        is_stopping = self.outcome.stopped_by is not None  # a scheduler will not wait long
        try:
            self.mirror.update(self.run, self.keep, self.kept_steps(), is_hurried=lambda: is_stopping)
            self.mirror.check_is_complete(self.run)
        except (RunError, UsageError, OSError) as error:
            raise RunError(
                f"the run is saved in {self.outcome.out_dir}, but its mirror is not up to date: {error} "
                "Keep that folder, and resume the run to upload it again."
            ) from error

    def _request_update(self) -> None:
        if self.waiting:
            self.waiting.cancel()  # if it has not begun
        self.requests += 1
        self.waiting = self.uploader.submit(self._update, self.requests, self.kept_steps())

    def _update(self, request: int, kept_steps: set[int]) -> None:
        try:
            self.mirror.update(self.run, self.keep, kept_steps, is_hurried=lambda: self.requests > request)
        except (RunError, UsageError, OSError) as error:
            console.warn(f"an upload to the mirror failed, and will be tried again: {error}")
