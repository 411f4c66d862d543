"""A run's JSON-lines files."""

import json
import math
import mmap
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
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_record_in, file))


def cut_after(path: Path, step: int) -> dict[str, Any] | None:
    """Drops the records past `step`, and returns the last one kept. It reads from the end, however long the run."""
    with path.open("a+b") as file:
        last, end = None, file.tell()
        if end:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                while end and last is None:
                    start = content.rfind(b"\n", 0, end - 1) + 1
                    record = _record_in(content[start:end])
                    last, end = (record, end) if record and record["step"] <= step else (None, start)
        file.truncate(end)
    return last


def _record_in(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if line.endswith(b"\n") and isinstance(record, dict) and "step" in record else None
