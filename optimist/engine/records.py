"""A run's JSON-lines files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EVENTS_FILE = "events.jsonl"
METRICS_FILE = "metrics.jsonl"


def with_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Passes over a line that a killed process left unfinished."""
    return (record for record, _ in _records_and_ends(path))


def cut_after(path: Path, step: int) -> dict[str, Any] | None:
    """Drops the records past `step`, and returns the last one kept."""
    last, size = None, 0
    for record, end in _records_and_ends(path):
        if record["step"] > step:
            break
        last, size = record, end
    with path.open("ab") as file:
        file.truncate(size)
    return last


def _records_and_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield record, end
