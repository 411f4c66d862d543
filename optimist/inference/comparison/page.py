"""A comparison as one HTML file, without scripts or anything to fetch."""

import base64
import html
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from args import UsageError
from optimist.inference.comparison import runs
from optimist.inference.comparison.findings import HEADER, Example, Findings
from optimist.utils import console, files

PAGES_FOLDER = Path("out/comparisons")
LONGEST_PROMPT = 1500  # characters
_START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="optimist evaluate">\n'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2129; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2.2rem }
h3, h4 { font-size: .85rem; margin: 0 0 .3rem } h3 { font-size: 1rem } p { color: #555 } img { max-width: 100% }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.4rem .3rem 0; border-bottom: 1px solid #e2e4e8 }
.better { color: #17753a; font-weight: 600 } .worse { color: #b3261e; font-weight: 600 }
article { border: 1px solid #e2e4e8; border-radius: 6px; padding: .8rem 1rem; margin: 1rem 0 }
h3 span { font-weight: 400; margin-left: .6rem }
.text { white-space: pre-wrap; overflow-wrap: anywhere } .prompt { background: #f4f5f7; padding: .5rem .7rem }
.replies { display: grid; grid-template-columns: repeat(auto-fit, minmax(15rem, 1fr)); gap: 1.2rem; margin-top: .7rem }
.replies .text { max-height: 20rem; overflow-y: auto } h4.baseline { color: #a85500 } h4.model { color: #2463c9 }
"""


def default_page(name: str, baseline: str) -> Path:
    """An earlier page of that name is replaced, and any other file is left alone."""
    stem = "-vs-".join(
        re.sub(r"[^\w.]+", "-", "/".join(Path(each).parts[-2:])).strip("-.")[-80:] for each in (name, baseline)
    )
    paths = (PAGES_FOLDER / f"{stem}{f'-{number}' if number > 1 else ''}.html" for number in itertools.count(1))
    return next(filter(_is_free, paths))


def check_page(path: Path) -> None:
    if not _is_free(path):
        raise UsageError(f"{path} exists, and is no page of evaluate's. Name another file.")


def write_page(path: Path, names: list[str], checkpoints: list[Path], findings: Findings) -> None:
    """`names` and `checkpoints` are the baseline's and the model's."""
    title = _text(f"{names[1]} against {names[0]}")
    parts = [f'{_START}<meta name="viewport" content="width=device-width, initial-scale=1">']
    parts += [f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"]
    parts += [_table(HEADER, (row.cells() for row in findings.rows))]
    notes = ["Each difference is the model's value minus the baseline's, on the same examples.", *findings.notes]
    parts += [f"<p>{_text(' '.join(notes))}</p>"]
    if runs.are_runs(checkpoints):
        if curves := runs.draw_curves(checkpoints):
            source = f"data:image/png;base64,{base64.b64encode(curves).decode()}"
            parts += [f'<h2>Curves</h2><img alt="The losses of both runs" src="{source}">']
        settings = [
            ["unset" if cell is None else str(cell) for cell in row] for row in runs.different_settings(checkpoints)
        ]
        parts += ["<h2>Settings that differ</h2>"]
        parts += [_table(("Option", "Baseline", "Model"), settings) if settings else "<p>None.</p>"]
    if findings.examples:
        parts += ["<h2>The examples that changed most</h2><p>The replies are greedy.</p>"]
        parts += map(_example, findings.examples)
    check_page(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, "\n".join([*parts, "</html>\n"]))


def _example(example: Example) -> str:
    before, after = example.losses
    change = f'<span class="{"better" if after < before else "worse"}">loss from {before:.3f} to {after:.3f}</span>'
    prompt = "…" * (len(example.prompt) > LONGEST_PROMPT) + example.prompt[-LONGEST_PROMPT:].rstrip()
    columns = example.references | dict(zip(("Baseline", "Model"), example.replies, strict=True))
    texts = {name: _text(text.strip()) or "<i>nothing</i>" for name, text in columns.items()}
    cells = (f'<div><h4 class="{n.lower()}">{n}</h4><div class="text">{text}</div></div>' for n, text in texts.items())
    return (
        f'<article><h3>{_text(example.title)} {change}</h3><div class="text prompt">{_text(prompt)}</div>'
        f'<div class="replies">{"".join(cells)}</div></article>'
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return f'<td class="{text}">{text}</td>' if text in ("better", "worse") else f"<td>{_text(text)}</td>"

    lines = ["".join(f"<th>{name}</th>" for name in header), *("".join(map(cell, row)) for row in rows)]
    return '<div class="table"><table>' + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _text(text: str) -> str:
    return html.escape(console.printable(text.replace("\r\n", "\n")))


def _is_free(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()
