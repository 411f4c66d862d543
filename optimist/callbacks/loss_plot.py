"""loss.png: a run's losses and learning rate against its tokens, after those of the runs that it branched from."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from optimist.checkpoint.logs import read_records
from optimist.storage.layout import EVENTS_FILE, METRICS_FILE, first_record
from optimist.utils.fonts import fonts_for

MAX_POINTS = 200
MOST_ANCESTORS = 20
Curves = dict[str, list[tuple[int, float]]]


def short_names(metrics: Iterable[str]) -> dict[str, str]:
    """A validation set that goes by its path keeps only as much of its end as tells it from the others."""
    names = {name: name.partition("/") for name in metrics}
    sets = {rest: re.findall(r"[^/\\]+", rest) for kind, _, rest in names.values() if kind.startswith("val_") and rest}

    def shortened(path: str) -> str:
        ends = (sets[path][-count:] for count in range(1, len(sets[path]) + 1))
        unique = (end for end in ends if sum(parts[-len(end) :] == end for parts in sets.values()) == 1)
        return "/".join(next(unique, [path]))

    return {
        name: f"{kind}/{shortened(rest)}" if kind.startswith("val_") and rest else name
        for name, (kind, _, rest) in names.items()
    }


def plot_losses(folder: Path) -> bytes:
    """As a PNG file."""
    image = io.BytesIO()
    loss_figure(folder).savefig(image, format="png")
    return image.getvalue()


def loss_figure(folder: Path) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    parts = [_curves(run, last_step) for run, last_step in _lineage(folder)]
    curves: Curves = {}
    for part in parts:
        for name, points in part.items():
            curves.setdefault(name, []).extend(points)
    figure = Figure(figsize=(7, 5), dpi=130, layout="constrained")
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    _draw_losses(losses, curves)
    if "lr" in curves:
        rates.plot(*np.array(curves["lr"]).T, color="0.25")
    for index, part in enumerate(part for part in parts[:-1] if part):
        for axes in (losses, rates):
            label = "start of a branch" if axes is losses and not index else None
            axes.axvline(part["step"][-1][0], color="0.5", linestyle=":", linewidth=1, label=label)
    _mark_divergences(losses, folder, curves)

    steps = f" ({curves['step'][-1][1]:,} steps)" if curves else ""
    unit = "pair" if "reward_margin" in curves else "token"
    losses.set(ylabel="reward" if "reward" in curves else f"loss (nats per {unit})")
    rates.set(xlabel=f"tokens{steps}", ylabel="learning rate", ylim=(0, None))
    rates.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axes in (losses, rates):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    lines, labels = losses.get_legend_handles_labels()
    fonts = fonts_for("".join(labels))
    if labels:
        labels = [label.translate(fonts.spellings).replace("$", r"\$") for label in labels]
        losses.legend(lines, labels, frameon=False, prop={"family": fonts.families})
    return figure


def _lineage(folder: Path) -> list[tuple[Path, float]]:
    """The runs that lead up to this one, from the first, each with the last of its steps that counts."""
    runs = [(folder, np.inf)]
    while len(runs) <= MOST_ANCESTORS and "parent" in (event := first_record(runs[0][0] / EVENTS_FILE)):
        runs.insert(0, (runs[0][0].resolve() / event["parent"], event["step"]))
    return runs


def _curves(folder: Path, last_step: float) -> Curves:
    curves: Curves = {}
    for record in read_records(folder / METRICS_FILE):
        if "reward" in record or "val_reward" in record:  # GRPO's loss says nothing, so its rewards take that place
            record |= {"loss": record.get("reward"), "val_loss": record.get("val_reward"), "reward": 0}
        for name, value in record.items() if record["step"] <= last_step else ():
            if value is not None and (
                name in ("step", "loss", "lr", "reward_margin", "reward") or name.startswith("val_loss")
            ):
                curves.setdefault(name, []).append((record["tokens"], value))
    return curves


def _draw_losses(axes: Any, curves: Curves) -> None:
    from matplotlib.colors import TABLEAU_COLORS

    axes.set_prop_cycle(color=list(TABLEAU_COLORS)[1:])  # the first is the training curve's
    points = np.array(curves.get("loss", []))
    if len(points) > MAX_POINTS:
        axes.plot(*points.T, color="tab:blue", alpha=0.25, linewidth=0.6)
        means = np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS // 2)])
        axes.plot(*means.T, color="tab:blue", label="training")
    elif len(points):
        axes.plot(*points.T, ".-", markersize=2, color="tab:blue", label="training")
    for name, short in short_names(name for name in curves if name.startswith("val_loss")).items():
        label = short.replace("val_loss", "validation", 1)
        axes.plot(*np.array(curves[name]).T, "o-", markersize=4, label=label, zorder=3)
    if len(points) > MAX_POINTS:  # the first steps' losses would flatten the rest
        later = [
            *points[len(points) // 25 :, 1],
            *(y for name in curves if name.startswith("val_") for _, y in curves[name]),
        ]
        margin = 0.05 * (max(later) - min(later)) or 0.1
        axes.set_ylim(min(later) - margin, max(later) + margin)


def _mark_divergences(axes: Any, folder: Path, curves: Curves) -> None:
    """A line at each step at which a value stopped being finite. The legend describes the last."""
    events = [event for event in read_records(folder / EVENTS_FILE) if event.get("event") == "non_finite"]
    tokens, steps = np.array(curves.get("step", [(0, 0)])).T
    for event in events:
        what = event["value"] + (f" of {event['parameter']}" if event["parameter"] else "")
        label = f"step {event['step']}: non-finite {what}" if event is events[-1] else None
        axes.axvline(np.interp(event["step"], steps, tokens), color="C3", linestyle="--", linewidth=1, label=label)
