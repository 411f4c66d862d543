"""The figures of a study's report. Each function's docstring is its caption."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from optimist.study.results import EQUAL_STEPS
from optimist.study.tables import Results, candidates

PANELS_ACROSS = 4
STYLE: Any = {
    "text.parse_math": False,  # an arm's name may contain $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "font.size": 9,
    "figure.constrained_layout.use": True,
}


def loss_curves(results: Results) -> Figure | None:
    """The held-out loss, and its paired difference from the baseline, with bands of one standard deviation."""
    arms = {name: arm[EQUAL_STEPS] for name, arm in results["arms"].items() if arm[EQUAL_STEPS]["mean"] is not None}
    if not arms:
        return None
    figure = Figure(figsize=(10, 3.8))
    left, right = figure.subplots(1, 2)
    curves = {name: [dict(seed["curve"]) for seed in arm["seeds"]] for name, arm in arms.items()}
    steps = sorted(set.intersection(*(set(curve) for seeds in curves.values() for curve in seeds)))
    losses = {name: np.array([[curve[step] for step in steps] for curve in seeds]) for name, seeds in curves.items()}
    for name, values in losses.items():
        _plot_band(left, steps, values, _color(results, name))
        if results["baseline"] in losses:
            _plot_band(right, steps, values - losses[results["baseline"]], _color(results, name))
    left.set(xlabel="step", ylabel="held-out loss")
    right.set(xlabel="step", ylabel=f"minus {results['baseline']}, paired by seed")
    left.legend(left.lines, list(losses))
    return figure


def rate_sensitivity(results: Results) -> Figure:
    """Validation loss of each tuning trial, one panel per arm. A cross marks a trial that diverged or is off scale."""
    panels = candidates(results)
    columns = min(PANELS_ACROSS, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(10, 0.6 + 1.9 * rows))
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    losses = [trial["loss"] for panel in panels for trial in panel["trials"] if trial["loss"] is not None] or [1.0]
    low = min(losses)
    high = min(max(losses), 1.25 * max((panel["best"]["loss"] for panel in panels if panel["best"]), default=low))
    margin = 0.1 * (high - low) or 0.1
    for axes, panel in zip(grid, panels, strict=False):
        best = panel["best"] or {"settings": {}}
        trials = sorted(panel["trials"], key=lambda trial: trial["rate"])
        shown = [trial for trial in trials if trial["loss"] is not None and trial["loss"] <= high]
        for like_best, style in ((True, ".-"), (False, ".")):
            points = [(t["rate"], t["loss"]) for t in shown if (t["settings"] == best["settings"]) == like_best]
            axes.plot(*np.reshape(points, (-1, 2)).T, style, color="C0" if like_best else "0.6")
        off_scale = [trial["rate"] for trial in trials if trial not in shown]
        axes.plot(off_scale, [high + margin / 2] * len(off_scale), "x", color="C3")
        if panel["best"]:
            axes.plot(best["rate"], best["loss"], "o", color="C0", markerfacecolor="white")
        axes.set(xscale="log", ylim=(low - margin, high + margin))
        axes.set_title(panel["label"], fontsize=9)
        axes.set_xticks(np.geomspace(trials[0]["rate"], trials[-1]["rate"], 3))
        axes.xaxis.set(major_formatter=FuncFormatter(lambda lr, _: f"{lr:.2g}"), minor_formatter=NullFormatter())
    for axes in grid[len(panels) :]:
        axes.remove()
    figure.supxlabel("peak learning rate", fontsize=9)
    figure.supylabel("validation loss", fontsize=9)
    return figure


def hint_quality(results: Results) -> Figure | None:
    """How well each hint predicted the next gradient, in its arm's best trial."""
    arms = {name: arm[EQUAL_STEPS]["hint_quality"] for name, arm in results["arms"].items()}
    arms = {name: curves for name, curves in arms.items() if curves["hint_cosine"]}
    if not arms:
        return None
    figure = Figure(figsize=(10, 1.0 + 0.26 * len(arms)))
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, metric, neutral in ((left, "hint_cosine", 0), (right, "hint_relative_error", 1)):
        axes.axvline(neutral, color="0.4", linewidth=0.8)
        for row, curves in enumerate(arms.values()):
            values = [value for _, value in curves[metric]] or [math.nan]
            axes.plot(values, [row] * len(values), "|", color="C0", alpha=0.4)
            axes.plot(np.median(values), row, "o", color="C0")
    left.set_yticks(range(len(arms)), list(arms))
    left.set(xlabel="cosine similarity of the hint and the next gradient", ylim=(len(arms) - 0.5, -0.5))
    right.set(xlabel="‖gradient − hint‖ / ‖gradient‖ (1 is as good as no hint)", xscale="log")
    right.set_xlim(right=min(right.get_xlim()[1], 100))
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    narrow = right.get_xlim()[1] / right.get_xlim()[0] < 5
    right.xaxis.set(major_formatter=plain, minor_formatter=plain if narrow else NullFormatter())
    return figure


def styled() -> Any:
    return matplotlib.rc_context(STYLE)


def _color(results: Results, name: str) -> str:
    confirmed = [other for other, arm in results["arms"].items() if arm[EQUAL_STEPS]["seeds"]]
    return "0.25" if name == results["baseline"] else f"C{confirmed.index(name) % 10}"


def _plot_band(axes: Axes, steps: list[int], values: np.ndarray, color: str) -> None:
    mean, deviation = values.mean(0), values.std(0, ddof=1)
    axes.plot(steps, mean, color=color)
    axes.fill_between(steps, mean - deviation, mean + deviation, color=color, alpha=0.15, linewidth=0)
