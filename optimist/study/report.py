"""Writes a study's report as one self-contained HTML file, and its figures and tables as files of their own."""

import base64
import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import yaml

from optimist.study import figures
from optimist.study.exports import write_csv, write_csv_files, write_latex
from optimist.study.results import EQUAL_STEPS
from optimist.study.tables import Results, Table, build_tables, main_tables
from optimist.utils.fonts import fonts_for

REPORT_FILE = "report.html"
FIGURES_FOLDER = "figures"
LATEX_FILE = "table.tex"
FIGURES = {
    "Loss curves": figures.loss_curves,
    "Loss by cost": figures.loss_by_cost,
    "Differences between pairs": figures.pair_differences,
    "Learning-rate sensitivity": figures.rate_sensitivity,
    "Sensitivity to tuned fields": figures.field_sensitivity,
    "Hint quality": figures.hint_quality,
}
SIZE_FIGURES = {"Token multipliers": figures.token_multipliers}
PNG_DPI = 200
REPORT_FILES = [
    REPORT_FILE,
    LATEX_FILE,
    *(f"{name}.csv" for name in ("trials", "seeds", "curves", "comparisons", "matches", "settings", "sizes")),
    *(f"{FIGURES_FOLDER}/{draw.__name__}.pdf" for draw in (FIGURES | SIZE_FIGURES).values()),
    *(f"{FIGURES_FOLDER}/{draw.__name__}.png" for draw in (FIGURES | SIZE_FIGURES).values()),
]
"""All that a report may have."""


def write_report(results: Results, folder: Path) -> Path:
    images = write_figures(results, SIZE_FIGURES if "sizes" in results else FIGURES, folder / FIGURES_FOLDER)
    write_latex(folder / LATEX_FILE, main_tables(results))
    sizes = results.get("sizes")
    if sizes:
        rows = (
            {
                "size": name,
                "parameters": size["parameters"],
                "baseline_tokens": size["tokens"],
                "arm": arm,
                **(match or {}),
            }
            for name, size in sizes.items()
            for arm, match in size["matches"].items()
        )
        write_csv(folder / "sizes.csv", rows)
    else:
        write_csv_files(results, folder)
    configs = {
        name: yaml.safe_dump(arm[EQUAL_STEPS]["config"], sort_keys=False, allow_unicode=True)
        for name, arm in results.get("arms", {}).items()
    }
    write_page(folder / REPORT_FILE, results, build_tables(results), images, configs)
    return folder / REPORT_FILE


def write_page(path: Path, results: Results, tables: list[Table], images: list[Any], configs: Any = None) -> None:
    template = jinja2.Template(Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(results=results, tables=tables, figures=images, configs=configs or {})
    path.write_text(page, encoding="utf-8")


def write_figures(results: Results, drawings: Mapping[str, Any], folder: Path) -> list[dict[str, str | None]]:
    """Returns them for the page."""
    folder.mkdir(exist_ok=True)
    images: list[dict[str, str | None]] = []
    text = json.dumps(results, ensure_ascii=False)
    fonts = fonts_for(text)
    spelled = json.loads(text.translate(fonts.spellings)) if fonts.spellings else results
    with figures.styled(fonts.families):
        for title, draw in drawings.items():
            pdf, png = (folder / f"{draw.__name__}.{suffix}" for suffix in ("pdf", "png"))
            figure = draw(spelled)
            if figure is None:
                continue
            figure.savefig(png, dpi=PNG_DPI)
            figure.set_layout_engine("none")  # the layout is the slow part, and is done
            figure.savefig(pdf, metadata={"CreationDate": None})
            svg = io.BytesIO()
            with warnings.catch_warnings(action="ignore" if fonts.spellings else None):  # the browser has its own fonts
                ((fonts.spellings and draw(results)) or figure).savefig(svg, format="svg", metadata={"Date": None})
            width = f"{figure.get_figwidth() * 10:.0f}%"
            images.append(
                {
                    "title": title,
                    "caption": draw.__doc__,
                    "width": width,
                    "svg": base64.b64encode(svg.getvalue()).decode(),
                }
            )
    return images
