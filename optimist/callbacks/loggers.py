"""Sends metrics to TensorBoard, CSV or Weights & Biases, and draws loss.png."""

import json
from typing import Any

from lightning.fabric.loggers import CSVLogger, Logger, TensorBoardLogger

from args import RunArgs
from optimist.callbacks.base import Callback, TrainerView
from optimist.callbacks.loss_plot import plot_losses, short_names
from optimist.callbacks.wandb_logger import WandbLogger
from optimist.checkpoint.logs import truncate_after
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.sources import public_options
from optimist.errors import RunError
from optimist.interfaces import Metrics, Outcome
from optimist.storage.layout import METRICS_FILE, PLOT_FILE
from optimist.utils import console
from optimist.utils.text import flattened


class Loggers(Callback):
    """Only rank 0 has one."""

    def __init__(self, run_dir: RunDirectory) -> None:
        self.run_dir = run_dir
        self.directory = run_dir.path
        self.status = "failed"
        self.loggers: list[Logger | WandbLogger] = []

    def on_train_start(self, trainer: TrainerView) -> None:
        name = trainer.args.logger_name
        if name in ("tensorboard", "wandb"):
            self.loggers.append(self._tensorboard(trainer))
        if name == "csv":
            self.loggers.append(CSVLogger(self.directory, "csv"))
        if name == "wandb":
            self.loggers.append(WandbLogger(self.run_dir, trainer.args))

    def on_log(self, trainer: TrainerView, metrics: Metrics) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        step = int(numbers.pop("step"))
        tags = short_names(numbers)
        for logger in self.loggers:
            is_tagged = isinstance(logger, TensorBoardLogger)
            logger.log_metrics({tags[name]: value for name, value in numbers.items()} if is_tagged else numbers, step)

    def on_rollback(self, trainer: TrainerView) -> None:
        if self.loggers and isinstance(self.loggers[0], TensorBoardLogger):
            self.loggers[0].finalize("success")
            self.loggers[0] = self._tensorboard(trainer)

    def state_dict(self) -> dict[str, Any]:
        """Their state is their files. No run that resumes from this checkpoint will write these steps again."""
        for logger in self.loggers:
            logger.save()
        return {}

    def on_train_end(self, trainer: TrainerView, outcome: Outcome) -> None:
        self.status = "stopped" if outcome.stopped_by else "success"

    def close(self) -> None:
        for logger in self.loggers:
            logger.finalize(self.status)
        try:
            plot = plot_losses(self.directory)
            if plot:
                self.run_dir.owner.write(PLOT_FILE, plot)
        except (OSError, RunError) as error:  # it must not hide why the run ended
            console.warn(f"cannot write {self.directory / PLOT_FILE}: {error}")

    def _tensorboard(self, trainer: TrainerView) -> Logger:
        """It drops what metrics.jsonl has dropped, so that curves do not double back."""
        last = truncate_after(self.directory / METRICS_FILE, trainer.state.step)
        logger = TensorBoardLogger(
            self.directory, "tensorboard", version="", purge_step=last["step"] + 1 if last else 0
        )
        _add_hyperparameters(logger, trainer.args)
        return logger


def _add_hyperparameters(logger: TensorBoardLogger, args: RunArgs) -> None:
    """Lightning's own method would also log a made-up value for each metric."""
    from torch.utils.tensorboard.summary import hparams

    options = {name: value for name, value in flattened(public_options(args)) if value is not None}
    plain = {
        name: value if isinstance(value, int | float | str) else json.dumps(value) for name, value in options.items()
    }
    for summary in hparams(plain, {"val_loss": 0, "loss": 0}):
        logger.experiment.file_writer.add_summary(summary)
