"""A run's metrics.jsonl and events.jsonl."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from args import UsageError
from optimist.storage.layout import METRICS_FILE


class MetricsFile:
    """metrics.jsonl, with one line per logged step even across resumes and rollbacks."""

    def __init__(self, directory: Path, resumed_step: int | None) -> None:
        self.path = directory / METRICS_FILE
        self.rewind(-1 if resumed_step is None else resumed_step)
        self.file = self.path.open("a", encoding="utf-8")

    def write(self, metrics: dict[str, Any]) -> None:
        self.last: dict[str, Any] | None = metrics
        self.file.write(json.dumps(metrics) + "\n")
        self.file.flush()

    def rewind(self, step: int) -> None:
        self.last = truncate_after(self.path, step)

    def sync(self) -> None:
        """Before a checkpoint, since no resumed run will write these lines again."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()


def to_json_values(metrics: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, and a callback may have added a tensor."""
    plain = {}
    for name, value in metrics.items():
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if not isinstance(value, int | float | str | None):
            raise UsageError(f"the metric {name!r} is a {type(value).__name__}, but must be a single number or text.")
        plain[name] = None if isinstance(value, float) and not math.isfinite(value) else value
    return plain


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Skips a line that a killed process left unfinished."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_record_in, file))


def truncate_after(path: Path, step: int) -> dict[str, Any] | None:
    """Drops the records past `step`, and returns the last one kept. It reads from the end, however long the run."""
    with path.open("a+b") as file:
        last = None
        end = file.tell()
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
