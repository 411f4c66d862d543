"""The figures of a study's report. Each function's docstring is its caption."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter, NullLocator
from scipy import stats

from optimist.study.results import EQUAL_COST, EQUAL_STEPS
from optimist.study.tables import Results, candidates, seed_curve
from optimist.utils import console
from optimist.utils.fonts import DEFAULT_FONT

PANELS_ACROSS = 4
COST_LABELS = {
    "step": "steps",
    "tokens": "tokens",
    "grad_evals": "gradient evaluations (samples)",
    "seconds": "seconds",
}
STYLE: Any = {
    "text.parse_math": False,  # an arm's name may contain $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.fonttype": "none",  # text stays text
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


def loss_by_cost(results: Results) -> Figure | None:
    """The mean held-out loss against each cost. A dashed line is a run of the baseline's gradient evaluations."""
    lines = [
        (name, view, arm[view])
        for name, arm in results["arms"].items()
        for view in (EQUAL_STEPS, EQUAL_COST)
        if (view == EQUAL_STEPS or arm[EQUAL_COST] != arm[EQUAL_STEPS]) and arm[view]["mean"] is not None
    ]
    if not lines:
        return None
    figure = Figure(figsize=(10, 6))
    panels = dict(zip(COST_LABELS, figure.subplots(2, 2, sharey=True).flatten(), strict=True))
    for name, view, candidate in lines:
        curves = [seed_curve(seed) for seed in candidate["seeds"]]
        length = min(len(curve["step"]) for curve in curves)
        means = {key: np.mean([curve[key][-length:] for curve in curves], axis=0) for key in curves[0]}
        for cost, axes in panels.items():
            axes.plot(means[cost], means["loss"], "-" if view == EQUAL_STEPS else "--", color=_color(results, name))
    for cost, axes in panels.items():
        axes.set_xlabel(COST_LABELS[cost])
        if cost in ("tokens", "grad_evals"):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supylabel("held-out loss", fontsize=9)
    panels["step"].legend(panels["step"].lines, [candidate["label"] for *_, candidate in lines])
    return figure


def pair_differences(results: Results) -> Figure | None:
    """Each named pair's difference in held-out loss, paired by seed, with an uncorrected 95% interval at each step."""
    rows = [row for row in results["comparisons"] if row["view"] == EQUAL_STEPS and row["mean"] is not None]
    rows = [row for row in rows if row["primary"] or row["reference"] != results["baseline"]]
    if not rows:
        return None
    figure, grid = _panels(len(rows), sharey=False)
    for axes, row in zip(grid, rows, strict=True):
        sides = [
            [dict(seed["curve"]) for seed in results["arms"][row[key]][EQUAL_STEPS]["seeds"]]
            for key in ("arm", "reference")
        ]
        steps = sorted(set.intersection(*(set(curve) for side in sides for curve in side)))
        values = np.array([[one[step] - other[step] for step in steps] for one, other in zip(*sides, strict=True)])
        scale = stats.t.isf(0.025, len(values) - 1) / math.sqrt(len(values))
        _plot_band(axes, steps, values, _color(results, row["arm"]), scale)
        axes.axhline(0, color="0.4", linewidth=0.8)
        axes.set_title(f"{row['arm']} − {row['reference']}", fontsize=9)
    figure.supxlabel("step", fontsize=9)
    figure.supylabel("difference in loss", fontsize=9)
    return figure


def field_sensitivity(results: Results) -> Figure | None:
    """An arm's lowest validation loss with each value. The learning rate is tuned again only for a value that wins."""
    arms = {name: arm[EQUAL_STEPS] for name, arm in results["arms"].items()}
    tried = (key for arm in arms.values() for trial in arm["trials"] for key in trial["settings"])
    fields = list(dict.fromkeys(tried))
    if not fields:
        return None
    figure, grid = _panels(len(fields), sharey=True, height=2.6)
    for axes, key in zip(grid, fields, strict=True):
        losses = {name: found for name, arm in arms.items() if (found := _loss_by_value(arm, key))}
        values = list(dict.fromkeys(value for found in losses.values() for value in found))
        values = sorted(values) if all(isinstance(value, int | float) for value in values) else values
        for name, found in losses.items():
            points = sorted((values.index(value), loss) for value, loss in found.items())
            axes.plot(*zip(*points, strict=True), "o-", markersize=4, color=_color(results, name))
        axes.set_xticks(range(len(values)), [str(value) for value in values])
        axes.set(xlabel=key, xlim=(-0.3, len(values) - 0.7))
        axes.legend(axes.lines, list(losses))
    figure.supylabel("validation loss", fontsize=9)
    return figure


def token_multipliers(results: Results) -> Figure | None:
    """The baseline's tokens over those that each arm needs to reach its loss, with 95% intervals. Above 1 is better."""
    figure = Figure(figsize=(7, 4))
    sizes = sorted(results["sizes"].items(), key=lambda size: size[1]["parameters"])
    axes = figure.subplots()
    handles = {}
    arms = list(dict.fromkeys(arm for _, size in sizes for arm in size["matches"]))
    if not arms:
        return None
    for index, arm in enumerate(arms):
        shift = 1.015 ** (index - (len(arms) - 1) / 2)  # so that intervals do not overlap
        color = f"C{(index + 1) % 10}"
        matches = [(size["parameters"] * shift, size["matches"][arm]) for _, size in sizes if arm in size["matches"]]
        found = [(x, match) for x, match in matches if match]
        (handles[arm],) = axes.plot(
            [x for x, _ in found], [match["multiplier"] for _, match in found], "o-", color=color
        )
        for x, match in matches:
            if match is None:
                axes.plot(x, 1 / results["longest_match"], "v", color=color, markerfacecolor="white")
            elif match["multiplier_low"]:
                axes.plot([x, x], [match["multiplier_low"], match["multiplier_high"]], "_-", color=color, linewidth=1)
    axes.axhline(1, color="0.25", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="parameters", ylabel=f"token multiplier over {results['baseline']}")
    axes.set_xticks(
        [size["parameters"] for _, size in sizes],
        [f"{name}\n{console.count(size['parameters'])}" for name, size in sizes],
    )
    axes.xaxis.set_minor_locator(NullLocator())
    _label_log_axis(axes.yaxis, axes.get_ylim())
    axes.legend(handles.values(), handles.keys())
    return figure


def rate_sensitivity(results: Results) -> Figure:
    """Each trial's validation loss, one panel per arm. A cross marks one that diverged, failed or is off scale."""
    panels = candidates(results)
    figure, grid = _panels(len(panels), sharey=True)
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
        ticks = _spread_ticks([trial["rate"] for trial in trials], best.get("rate"))
        axes.set_xticks(ticks, [f"{rate:.4g}" for rate in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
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
    _label_log_axis(right.xaxis, right.get_xlim())
    return figure


def styled(font_families: Sequence[str] = (DEFAULT_FONT,)) -> Any:
    return matplotlib.rc_context(STYLE | {"font.family": [*font_families, "sans-serif"]})


def _panels(count: int, sharey: bool, height: float = 1.9) -> tuple[Figure, list[Axes]]:
    columns = min(PANELS_ACROSS, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(min(10, 5 * columns), 0.6 + height * rows))
    grid = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flatten())
    for axes in grid[count:]:
        axes.remove()
    return figure, grid[:count]


def _spread_ticks(rates: list[float], best: float | None) -> list[float]:
    """Learning rates that were tried: the best, and those others whose labels have room."""
    ticks: list[float] = []
    room = math.log(max(rates) / min(rates)) / 3.5
    for rate in (best or rates[0], min(rates), max(rates), *rates):
        if all(abs(math.log(rate / tick)) > room for tick in ticks):
            ticks.append(rate)
    return sorted(ticks)


def _loss_by_value(candidate: dict[str, Any], key: str) -> dict[Any, float]:
    if not any(key in trial["settings"] for trial in candidate["trials"]):
        return {}
    losses: dict[Any, float] = {}
    for trial in candidate["trials"]:
        if trial["loss"] is None:
            continue
        value = trial["settings"].get(key, candidate.get("starting_values", {}).get(key))
        if not isinstance(value, int | float | str):
            value = "default" if value is None else str(value)
        losses[value] = min(trial["loss"], losses.get(value, math.inf))
    return losses


def _label_log_axis(axis: Any, limits: tuple[float, float]) -> None:
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    axis.set(major_formatter=plain, minor_formatter=plain if limits[1] / limits[0] < 10 else NullFormatter())


def _color(results: Results, name: str) -> str:
    """Those that were confirmed get the first colors."""
    arms = sorted(results["arms"], key=lambda other: not results["arms"][other][EQUAL_STEPS]["seeds"])
    return "0.25" if name == results["baseline"] else f"C{arms.index(name) % 10}"


def _plot_band(axes: Axes, steps: list[int], values: np.ndarray, color: str, deviations: float = 1) -> None:
    mean = values.mean(0)
    width = deviations * values.std(0, ddof=1)
    axes.plot(steps, mean, color=color)
    axes.fill_between(steps, mean - width, mean + width, color=color, alpha=0.15, linewidth=0)
