"""Draws loss.png from metrics.jsonl."""

from pathlib import Path

import numpy as np

from optimist import console
from optimist.engine.records import METRICS_FILE, read_records

MOST_POINTS = 200


def plot_losses(folder: Path) -> None:
    from matplotlib.colors import TABLEAU_COLORS
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    curves: dict[str, list[tuple[int, float]]] = {}
    for record in read_records(folder / METRICS_FILE):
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
        elif len(points) <= MOST_POINTS:
            axes.plot(steps, losses, ".-", markersize=2, color="C0", label="training")
        else:
            axes.plot(steps, losses, color="C0", alpha=0.25, linewidth=0.6)
            parts = np.array_split(np.array(points), MOST_POINTS // 4)
            axes.plot(*np.array([part.mean(0) for part in parts]).T, color="C0", label="training")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if curves:
        axes.legend(frameon=False)
    try:
        figure.savefig(folder / "loss.png")
    except OSError as error:  # it must not hide why the run ended
        console.warn(f"cannot write {folder / 'loss.png'}: {error}")
