"""A study's results for a paper: tidy CSV files and a LaTeX table."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from optimist.study.results import EQUAL_COST, EQUAL_STEPS
from optimist.study.tables import Results, Table, seed_curve

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {"±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\r": " "}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_MATH = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi"
_MATH += " chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_MATH += " approx leq geq neq times cdot infty rightarrow surd nabla sim |"
_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≈≤≥≠×·∞→√∇∼‖"
_LATEX |= {symbol: f"$\\{name}$" for symbol, name in zip(_SYMBOLS, _MATH.split(), strict=True)} | {"−": "$-$"}
_LATEX |= {
    char: f"${mark}{digit}$"
    for mark, row in (("^", "⁰¹²³⁴⁵⁶⁷⁸⁹"), ("_", "₀₁₂₃₄₅₆₇₈₉"))
    for digit, char in enumerate(row)
}


def write_csv_files(results: Results, folder: Path) -> None:
    write_csv(folder / "trials.csv", _trials(results))
    write_csv(folder / "seeds.csv", _seeds(results))
    write_csv(folder / "curves.csv", _curves(results))
    write_csv(folder / "comparisons.csv", results["comparisons"])
    write_csv(folder / "matches.csv", ({"arm": arm, **(match or {})} for arm, match in results["matches"].items()))
    settings = (
        {"arm": arm, **{k: row[k] for k in ("setting", "value", "origin")}}
        for row in results["differences"]
        for arm in row["arms"]
    )
    write_csv(folder / "settings.csv", settings)


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Without rows there is no file."""
    rows = list(rows)
    if not rows:
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    path.write_text(text.getvalue(), encoding="utf-8")


def write_latex(path: Path, tables: list[Table]) -> None:
    """Each is a `table` for the booktabs and graphicx packages."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (table.header, *table.rows))
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{_latex(table.title)}. {_latex(table.note)}}}"]
        lines += [
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
            r"\toprule",
            header,
        ]
        lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    if any(ord(char) > 0x17F for line in lines for char in line):  # beyond the Latin letters that pdfLaTeX has
        lines.insert(
            1, r"% Compile it with XeLaTeX and a font that has its letters, as \usepackage{xeCJK} gives Chinese"
        )
    path.write_text("\n".join(lines), encoding="utf-8")


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in text)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    # A spreadsheet would run it as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _views(results: Results) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """An arm whose two views are the same runs has only the first."""
    for name, arm in results["arms"].items():
        views = [EQUAL_STEPS] if arm[EQUAL_COST] == arm[EQUAL_STEPS] else [EQUAL_STEPS, EQUAL_COST]
        for view in views:
            yield {"arm": name, "view": view}, arm[view]


def _trials(results: Results) -> Iterator[dict[str, Any]]:
    for key, candidate in _views(results):
        for number, trial in enumerate(candidate["trials"], start=1):
            is_best = candidate["best"] is not None and trial["run"] == candidate["best"]["run"]
            row = {"trial": number, "learning_rate": trial["rate"], "loss": trial["loss"], "best": is_best}
            yield key | row | _outcome(trial) | candidate.get("starting_values", {}) | trial["settings"]


def _seeds(results: Results) -> Iterator[dict[str, Any]]:
    for key, candidate in _views(results):
        for seed, run in zip(results["seeds"], candidate["seeds"], strict=False):
            yield key | {"seed": seed, "loss": run["loss"], "seconds": run["seconds"]} | _outcome(run)


def _curves(results: Results) -> Iterator[dict[str, Any]]:
    for key, candidate in _views(results):
        for seed, run in zip(results["seeds"], candidate["seeds"], strict=False):
            curve = seed_curve(run)
            yield from (
                key | {"seed": seed} | dict(zip(curve, row, strict=True)) for row in zip(*curve.values(), strict=True)
            )


def _outcome(run: dict[str, Any]) -> dict[str, Any]:
    if run.get("failed"):
        status = "failed"
    elif run["diverged"]:
        status = "diverged"
    else:
        status = "finished"
    return {"status": status, "reason": run["diverged"], "run": run["run"]}
