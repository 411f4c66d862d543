"""`optimist scaling`, from a study or from a table of runs."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from args import DataArgs, UsageError
from optimist.data.readers import ColumnSpec, read_records
from optimist.data.readers.record import find_column
from optimist.data.sources import find_files
from optimist.storage.folders import LocalFolder
from optimist.storage.ownership import Owner, new_id
from optimist.study.design import Study
from optimist.study.folder import foreign_content, locked
from optimist.study.scaling import report
from optimist.study.scaling.law import analyze
from optimist.study.tables import Results, format_table
from optimist.utils import console, files

FORMAT_VERSION = 1
COLUMNS = ("parameters", "tokens", "loss")
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+")


def from_study(
    study: Study, out_dir: Path, runs_dir: Path, workers: int | None, estimate_only: bool, flops: float | None
) -> Results | None:
    from optimist.study.scaling.ladder import Ladder

    ladder = Ladder(study)
    header = {"title": study.title, "inputs": files.fingerprint(ladder.inputs[:3])}
    with _report_folder(out_dir, header) as owner:
        rows = ladder.train(runs_dir, workers, estimate_only)
        if rows is None:
            return None
        counts = "all parameters but the input embeddings, so the head is included"
        return _conclude(header | {"counts": counts, "baseline": study.baseline}, rows, flops, owner)


def from_table(path: Path, out_dir: Path | None, flops: float | None) -> Results:
    rows = list(_read_runs(path))
    header = {"title": path.name, "inputs": None}
    with _report_folder(out_dir, header) if out_dir else nullcontext() as owner:
        baseline = rows[0]["arm"] if rows else ""
        return _conclude(
            header | {"counts": "what the column `parameters` does", "baseline": baseline}, rows, flops, owner
        )


def _read_runs(path: Path) -> Iterator[dict[str, Any]]:
    """A column `arm` tells recipes apart. A loss that is empty or not finite is that of a run that diverged."""
    spec = ColumnSpec(
        lambda names: all(find_column(names, each) for each in COLUMNS), f"--fit needs {', '.join(COLUMNS)}."
    )
    for source in find_files(str(path), DataArgs(), "--fit"):
        for record in read_records(source, spec):
            row: dict[str, Any] = {"arm": record.text("arm", required=False) or path.stem}
            for name in COLUMNS:
                text, value = record.text(name).strip(), math.nan
                if name == "loss" and text.lower() in ("", "nan", "inf"):
                    row[name] = None
                    continue
                with suppress(ValueError):
                    value = float(text.replace(",", "") if name != "loss" and _GROUPED.fullmatch(text) else text)
                if not 0 < value < math.inf:
                    raise record.error(f"{name} is {text!r}, but must be a number above 0, such as 2.5 or 1.5e9.")
                row[name] = value
            yield row


def _conclude(header: dict[str, Any], rows: list[dict[str, Any]], flops: float | None, owner: Owner | None) -> Results:
    """The baseline's fit is also at the top level."""
    fits, unfitted = {}, {}
    flops = flops or 4 * max((6 * row["parameters"] * row["tokens"] for row in rows), default=0)
    for arm in dict.fromkeys([header["baseline"], *(row["arm"] for row in rows)]):
        runs = [[row[name] for name in COLUMNS] for row in rows if row["arm"] == arm and row["loss"]]
        try:
            fits[arm] = analyze(np.array(runs, float).reshape(-1, 3), flops)
        except UsageError as error:
            unfitted[arm] = str(error)
    if not fits and header["inputs"] is None:
        raise UsageError(unfitted[header["baseline"]])
    if header["inputs"] is not None:
        report.add_multipliers(rows, header["baseline"])
    results = {"format_version": FORMAT_VERSION, **header, **fits.get(header["baseline"], {})}
    results |= {"fits": fits, "unfitted": unfitted, "runs": rows}
    console.say("\n" + "\n\n".join(map(format_table, report.build_tables(results))))
    if owner:
        with owner.staging("report") as staging:
            report.write_report(results, staging)
            owner.install_files(staging, "", report.FILES)
        console.say(
            f"\nThe report is {owner.folder}/{report.REPORT_FILE}. Beside it are runs.csv, scaling.json and figures/."
        )
    return results


@contextmanager
def _report_folder(path: Path, header: dict[str, Any]) -> Iterator[Owner]:
    """Locks and claims it. Only the same ladder's results may be replaced."""
    with locked(path):
        owner = Owner(LocalFolder(path))
        if owner.kind == "study":
            owner.finish_moves()
        if problem := foreign_content(owner, path, report.FILES):
            raise UsageError(f"{problem}. Choose another --out_dir.")
        if (path / report.RESULTS_FILE).exists():
            earlier = json.loads((path / report.RESULTS_FILE).read_bytes())
            if (Path(earlier["title"]).name, earlier["inputs"]) != (Path(header["title"]).name, header["inputs"]):
                raise UsageError(
                    f"{path} holds the results of another ladder, or of other data. Choose another --out_dir."
                )
        owner.claim("study", owner.id or new_id())
        yield owner
