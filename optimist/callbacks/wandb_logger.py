"""Weights & Biases. Its failures are warnings: its calls go to a child process, which a scheduler's signal may end."""

import io
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from args import RunArgs, UsageError
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.sources import public_options
from optimist.storage.layout import WANDB_ID_FILE
from optimist.utils import console
from optimist.utils.signals import EXIT_STOPPED
from optimist.utils.urls import hide_credentials_in

_EXIT_CODES = {"success": 0, "failed": 1, "stopped": EXIT_STOPPED}


class WandbLogger:
    def __init__(self, run_dir: RunDirectory, args: RunArgs) -> None:
        try:
            import wandb
        except ImportError as error:
            message = "logger_name is wandb, which is not installed: pip install wandb"
            raise UsageError(message, "logger_name") from error
        self.run: Any = wandb.run
        self.is_the_callers = self.run is not None
        """A run that the caller's script has opened is the caller's to finish."""
        with self._failing_softly():
            if not self.is_the_callers:
                self.run = _start(wandb, run_dir, args)
            # Its own step counts calls, and cannot go back after a resume or a rollback.
            self.run.define_metric("step")
            self.run.define_metric("*", step_metric="step")

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        if self.run:
            with self._failing_softly():
                self.run.log({**metrics, "step": step})

    def save(self) -> None:
        """It keeps nothing back."""

    def finalize(self, status: str) -> None:
        if self.run and not self.is_the_callers:
            with self._failing_softly():
                self.run.finish(exit_code=_EXIT_CODES[status])

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            console.warn(f"Weights & Biases failed, and gets no more of this run's metrics: {error!r}")


def _start(wandb: Any, run_dir: RunDirectory, args: RunArgs) -> Any:
    id_file = run_dir.path / WANDB_ID_FILE  # a resumed run continues the same W&B run
    if not id_file.exists():
        run_dir.owner.write(WANDB_ID_FILE, uuid.uuid4().hex[:12].encode())
    options: dict[str, Any] = dict(
        project=args.log.project or "optimist",
        name=args.log.run,
        group=args.log.group,
        id=id_file.read_text(encoding="utf-8").strip(),
        dir=run_dir.path.resolve(),
        config=public_options(args),
        resume="allow",
    )
    with _without_prompts_or_credentials():
        try:
            return wandb.init(**options)
        except wandb.errors.Error as error:
            console.warn(f"Weights & Biases logs offline, for `wandb sync` to upload later: {error}")
            return wandb.init(**options, mode="offline")


@contextmanager
def _without_prompts_or_credentials() -> Iterator[None]:
    """On a terminal, it would ask for a login and wait. It also uploads the command line."""
    stdin, words = sys.stdin, sys.argv
    sys.stdin = io.StringIO()
    sys.argv = list(map(hide_credentials_in, words))
    try:
        yield
    finally:
        sys.stdin, sys.argv = stdin, words
