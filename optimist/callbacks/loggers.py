"""Sends metrics to TensorBoard, CSV or Weights & Biases, and draws loss.png."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from lightning.fabric.loggers import CSVLogger, Logger, TensorBoardLogger

from optimist.callbacks.base import Callback, TrainerView
from optimist.callbacks.wandb_logger import WandbLogger
from optimist.checkpoint.logs import read_records, truncate_after
from optimist.checkpoint.run_dir import RunDirectory
from optimist.errors import RunError
from optimist.interfaces import Metrics, Outcome
from optimist.storage.layout import EVENTS_FILE, METRICS_FILE, PLOT_FILE
from optimist.utils import console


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
            self.loggers.append(self._tensorboard(trainer.state.step))
        if name == "csv":
            self.loggers.append(CSVLogger(self.directory, "csv"))
        if name == "wandb":
            self.loggers.append(WandbLogger(self.run_dir, trainer.args))

    def on_log(self, trainer: TrainerView, metrics: Metrics) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        step = int(numbers.pop("step"))
        for logger in self.loggers:
            logger.log_metrics(numbers, step)

    def on_rollback(self, trainer: TrainerView) -> None:
        if self.loggers and isinstance(self.loggers[0], TensorBoardLogger):
            self.loggers[0].finalize("success")
            self.loggers[0] = self._tensorboard(trainer.state.step)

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

    def _tensorboard(self, step: int) -> Logger:
        """It drops what metrics.jsonl has dropped, so that curves do not double back."""
        last = truncate_after(self.directory / METRICS_FILE, step)
        return TensorBoardLogger(self.directory, "tensorboard", version="", purge_step=last["step"] + 1 if last else 0)


MAX_POINTS = 200


def _mark_divergences(axes: Any, folder: Path) -> None:
    """A line at each step at which a value stopped being finite. The legend describes the last."""
    events = [event for event in read_records(folder / EVENTS_FILE) if event.get("event") == "non_finite"]
    for event in events:
        what = event["value"] + (f" of {event['parameter']}" if event["parameter"] else "")
        label = f"step {event['step']}: non-finite {what}".replace("$", r"\$") if event is events[-1] else None
        axes.axvline(event["step"], color="C3", linestyle="--", linewidth=1, label=label)


def plot_losses(folder: Path) -> bytes:
    """As a PNG file."""
    from matplotlib.colors import TABLEAU_COLORS
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    curves: dict[str, list[tuple[int, float]]] = {}
    unit = "token"
    for record in read_records(folder / METRICS_FILE):
        unit = "pair" if "reward_margin" in record else unit
        for name, value in record.items():
            if value is not None and (name == "loss" or name.startswith("val_loss")):
                curves.setdefault(name, []).append((record["step"], value))

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=list(TABLEAU_COLORS)[1:])  # the first is the training curve's
    for name, points in curves.items():
        steps, losses = np.array(points).T
        if name != "loss":
            label = name.replace("val_loss", "validation").replace("$", r"\$")
            axes.plot(steps, losses, "o-", markersize=4, label=label, zorder=3)
        elif len(points) <= MAX_POINTS:
            axes.plot(steps, losses, ".-", markersize=2, color="C0", label="training")
        else:
            axes.plot(steps, losses, color="C0", alpha=0.25, linewidth=0.6)
            parts = np.array_split(np.array(points), MAX_POINTS // 4)
            axes.plot(*np.array([part.mean(0) for part in parts]).T, color="C0", label="training")
    _mark_divergences(axes, folder)
    axes.set(xlabel="step", ylabel=f"loss (nats per {unit})")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
