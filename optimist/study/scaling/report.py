"""A ladder's tables and figures. Each figure's docstring is its caption."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter

from optimist.study.exports import write_csv, write_latex
from optimist.study.report import FIGURES_FOLDER, write_figures, write_page
from optimist.study.scaling.forms import AdditiveLaw, CoupledLaw
from optimist.study.tables import Results, Table
from optimist.utils.console import count

REPORT_FILE, RESULTS_FILE = "scaling.html", "scaling.json"
LAWS: dict[str, Any] = {"additive": AdditiveLaw, "coupled": CoupledLaw}
FORMULAS = {"additive": "L = E + A / N^α + B / D^β", "coupled": "L = B (A / N^α + 1 / D)^β"}


def add_multipliers(rows: list[dict[str, Any]], baseline: str) -> None:
    """What the baseline needs for each run's loss at its size, over what the run took. It is never extrapolated."""
    for row in (row for row in rows if row["arm"] != baseline):
        curve = [each for each in rows if (each["arm"], each["size"]) == (baseline, row["size"]) and each["loss"]]
        losses = [each["loss"] for each in reversed(curve)]
        is_within = row["loss"] and losses and losses == sorted(losses) and losses[0] <= row["loss"] <= losses[-1]
        for cost in ("tokens", "seconds"):
            logs = [math.log(each[cost]) for each in reversed(curve)]
            row[f"{cost}_multiplier"] = (
                math.exp(np.interp(row["loss"], losses, logs)) / row[cost] if is_within else None
            )


def _by_form(fit: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"additive": fit, "coupled": fit["coupled"]}


def build_tables(results: Results) -> list[Table]:
    fits = {(arm, form): each for arm, fit in results["fits"].items() for form, each in _by_form(fit).items()}

    def with_interval(fit: dict[str, Any], name: str, form: Any = "{:.4g}".format) -> str:
        return f"{form(fit[name])} [{', '.join(map(form, fit[f'{name}_interval']))}]"

    def counted(value: float) -> str:
        return count(round(value))

    tables = []
    note = f"N counts {results['counts']}. Brackets hold 95% intervals, from refits with random weights."
    note += "".join(f" {arm} has no fit: {problem}" for arm, problem in results["unfitted"].items())
    for form, law in LAWS.items():
        own = {arm: fits[arm, form] for arm in results["fits"]}
        rows = [[arm, *(with_interval(fit, name) for name in law._fields)] for arm, fit in own.items()]
        for doubt in dict.fromkeys(fit["doubt"] for fit in own.values() if fit["doubt"]):
            note += f" {', '.join(arm for arm, fit in own.items() if fit['doubt'] == doubt)}: {doubt}."
        header = ["recipe", *law._fields[:-2], "α", "β"]
        tables.append(Table(f"The {form} law, {FORMULAS[form]}", header, rows, note.strip()))
        note = ""

    budgets = [
        [
            *key,
            f"{each['flops']:.3g}",
            *(with_interval(each, name, counted) for name in ("parameters", "tokens")),
            with_interval(each, "loss"),
        ]
        for key, each in ((key, fit["budget"]) for key, fit in fits.items())
    ]
    note = "A run takes 6 N D FLOPs. The intervals assume that the law holds."
    tables.append(Table("The best run for a budget", ["recipe", "law", "FLOPs", "N", "D", "loss"], budgets, note))

    checks = []
    for key, fit in fits.items():
        errors = np.array([each["predicted"] - each["loss"] for each in fit["left_out"]])
        figures = (f"{errors.mean():+.4f}", f"{abs(errors).max():.4f}") if len(errors) else ("too few runs",) * 2
        checks.append([*key, str(len(errors)), *figures])
    note = "The fifth of the runs with the most compute, as a fit to the others predicts them. Prefer the closer law."
    header = ["recipe", "law", "runs", "mean error", "largest"]
    return [*tables, Table("Error on the largest runs", header, checks, note)]


def scaling_law(results: Results) -> Figure | None:
    """Each size's runs as dots, with the laws as lines. A cross is a prediction for a run that was left out."""
    import matplotlib
    from matplotlib.colors import LogNorm

    if not results["fits"]:
        return None
    across = math.ceil(math.sqrt(len(results["fits"])))
    down = math.ceil(len(results["fits"]) / across)
    figure = Figure(figsize=(min(10, 6 * across), 3.8 * down))
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    sizes = [row["parameters"] for row in results["runs"]]
    colors = matplotlib.cm.ScalarMappable(LogNorm(min(sizes), max(sizes)), "viridis")
    styles: list[tuple[Any, str]] = [("-", "x"), ("--", "+")]
    for axes in panels[len(results["fits"]) :]:
        axes.remove()
    for axes, (arm, fit) in zip(panels, results["fits"].items(), strict=False):
        runs = np.array(
            [
                [row[key] for key in ("parameters", "tokens", "loss")]
                for row in results["runs"]
                if row["arm"] == arm and row["loss"]
            ]
        )
        axes.scatter(runs[:, 1], runs[:, 2], s=16, color=colors.to_rgba(runs[:, 0]), zorder=3)
        for (form, each), (line, cross) in zip(_by_form(fit).items(), styles, strict=True):
            law = LAWS[form](*(each[name] for name in LAWS[form]._fields))
            for size in np.unique(runs[:, 0]):
                tokens = runs[runs[:, 0] == size, 1]
                grid = np.geomspace(tokens.min() / 1.2, tokens.max() * 1.2)
                axes.plot(grid, law.loss(size, grid), line, color=colors.to_rgba(size), linewidth=1)
            points = ([run[key] for run in each["left_out"]] for key in ("tokens", "predicted"))
            axes.plot(*points, cross, color="C3", markersize=5, zorder=4)
        axes.set(xscale="log", xlabel="tokens", title=arm)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    panels[0].set_ylabel("validation loss")
    bar = figure.colorbar(colors, ax=panels[: len(results["fits"])], label="parameters")
    ticks = np.geomspace(min(sizes), max(sizes), 4)
    bar.set_ticks(ticks.tolist(), labels=[count(round(float(f"{tick:.2g}"))) for tick in ticks])
    bar.minorticks_off()
    keys = [Line2D([], [], color="0.4", linestyle=line, marker=cross, markeredgecolor="C3") for line, cross in styles]
    figure.legend(keys, [f"the {form} law" for form in LAWS], loc="outside lower center", ncols=2)
    return figure


def scaling_multipliers(results: Results) -> Figure | None:
    """What the baseline needs to reach a recipe's loss, over what the recipe took. Above 1 favors the recipe."""
    rows = [row for row in results["runs"] if row.get("tokens_multiplier")]
    if not rows:
        return None
    figure = Figure(figsize=(10, 3.8))
    sizes, arms = (list(dict.fromkeys(row[key] for row in rows)) for key in ("size", "arm"))
    for axes, (cost, label) in zip(
        figure.subplots(1, 2, sharey=True), {"tokens": "tokens", "seconds": "time"}.items(), strict=True
    ):
        for arm, size in dict.fromkeys((row["arm"], row["size"]) for row in rows):
            own = [
                (row["tokens_per_parameter"], row[f"{cost}_multiplier"])
                for row in rows
                if (row["arm"], row["size"]) == (arm, size)
            ]
            style: Any = dict(color=f"C{arms.index(arm)}", marker="os^Dv*"[sizes.index(size) % 6], markersize=5)
            axes.plot(*np.array(own).T, **style, label=f"{arm}, {size}")
        axes.axhline(1, color="0.4", linewidth=0.8)
        axes.set(xscale="log", xlabel="tokens per parameter", title=f"in {label}")
        ratios = sorted({row["tokens_per_parameter"] for row in rows})
        axes.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios])
        axes.minorticks_off()
    figure.supylabel(f"multiplier over {results['baseline']}", fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


FIGURES = {"The law": scaling_law, "Multipliers": scaling_multipliers}
FILES = [REPORT_FILE, "runs.csv", "scaling.tex", RESULTS_FILE]
FILES += [f"{FIGURES_FOLDER}/{draw.__name__}.{suffix}" for draw in FIGURES.values() for suffix in ("pdf", "png")]


def write_report(results: Results, folder: Path) -> None:
    tables = build_tables(results)
    (folder / RESULTS_FILE).write_text(json.dumps(results, indent=1, allow_nan=False), encoding="utf-8")
    write_csv(folder / "runs.csv", results["runs"])
    write_latex(folder / "scaling.tex", tables)
    write_page(folder / REPORT_FILE, results, tables, write_figures(results, FIGURES, folder / FIGURES_FOLDER))
