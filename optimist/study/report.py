"""Writes a study's report as one self-contained HTML file."""

import base64
import io
from pathlib import Path

import jinja2
import yaml

from optimist import files
from optimist.study import figures
from optimist.study.results import EQUAL_STEPS
from optimist.study.tables import Results, build_tables

REPORT_FILE = "report.html"
FIGURES = {
    "Loss curves": figures.loss_curves,
    "Learning-rate sensitivity": figures.rate_sensitivity,
    "Hint quality": figures.hint_quality,
}


def write_report(results: Results, folder: Path) -> Path:
    images = []
    with figures.styled():
        for title, draw in FIGURES.items():
            if (figure := draw(results)) is not None:
                svg = io.BytesIO()
                figure.savefig(svg, format="svg", metadata={"Date": None})
                encoded = base64.b64encode(svg.getvalue()).decode()
                images.append({"title": title, "caption": draw.__doc__, "svg": encoded})
    configs = {
        name: yaml.safe_dump(arm[EQUAL_STEPS]["config"], sort_keys=False, allow_unicode=True)
        for name, arm in results["arms"].items()
    }
    template = jinja2.Template(Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(results=results, tables=build_tables(results), figures=images, configs=configs)
    files.write_atomically(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
