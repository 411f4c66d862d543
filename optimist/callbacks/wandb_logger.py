"""Weights & Biases. Its failures are warnings: its calls go to a child process, which a scheduler's signal may end."""

import dataclasses
import io
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from args import RunArgs, UsageError
from optimist import console


class WandbLogger:
    def __init__(self, folder: Path, args: RunArgs) -> None:
        try:
            import wandb
        except ImportError as error:
            message = "logger_name is wandb, which is not installed: pip install wandb"
            raise UsageError(message, "logger_name") from error
        id_file = folder / "wandb-id.txt"  # a resumed run continues the same W&B run
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12], encoding="utf-8")
        options: dict[str, Any] = dict(
            project=args.log.project or "optimist",
            name=args.log.run,
            group=args.log.group,
            id=id_file.read_text(encoding="utf-8").strip(),
            dir=folder.resolve(),
            config=dataclasses.asdict(args),
            resume="allow",
        )
        self.run: Any = None
        with self._failing_softly(), _without_prompts():
            try:
                self.run = wandb.init(**options)
            except wandb.errors.Error as error:
                console.warn(f"Weights & Biases logs offline, for `wandb sync` to upload later: {error}")
                self.run = wandb.init(**options, mode="offline")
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
        if self.run:
            with self._failing_softly():
                self.run.finish()

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            console.warn(f"Weights & Biases failed, and gets no more of this run's metrics: {error!r}")


@contextmanager
def _without_prompts() -> Iterator[None]:
    """On a terminal, it would ask for a login and wait."""
    stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        yield
    finally:
        sys.stdin = stdin
