"""The output of `generate --data.path`: JSON lines that are only appended to, so that it can go on after a kill."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import Timeout

from args import UsageError
from optimist.data.finetune.prompts import PromptRow
from optimist.utils import files
from optimist.utils.text import differences

_OWN_KEYS = ("reply", "replies", "error")


class ReplyFile:
    """`key` is reply or replies."""

    def __init__(self, path: Path, file: IO[bytes], key: str) -> None:
        self.path = path
        self.file = file
        self.key = key
        self.rows = self.errors = 0
        self.first_error = ""

    def skip_finished(self, rows: Iterator[PromptRow]) -> tuple[int, Iterator[PromptRow]]:
        """How many rows it has the lines of, and the others. A last line that was cut off is removed."""
        self.file.seek(0)
        for line in self.file:
            row = next(rows, None)
            start = b"" if row is None else self._start_of_line(row)
            is_whole = line.endswith(b"\n")
            if row is None or not (line.startswith(start) or (not is_whole and start.startswith(line))):
                raise UsageError(f"{self.path}, line {self.rows + 1:,}: this is no reply to these rows. {_ADVICE}")
            if not is_whole:
                self.file.truncate(self.file.seek(-len(line), os.SEEK_END))
                return self.rows, itertools.chain([row], rows)
            self._count(row._replace(error=json.loads(line).get("error", "")))
        return self.rows, rows

    def write(self, row: PromptRow, value: Any) -> None:
        rest = b', "error": ' + _as_json(row.error) if row.error else b""
        self.file.write(self._start_of_line(row) + _as_json(value) + rest + b"}\n")
        self.file.flush()
        self._count(row)

    def _count(self, row: PromptRow) -> None:
        self.rows += 1
        self.errors += bool(row.error)
        self.first_error = self.first_error or (row.error and f"{row.where}: {row.error}")

    def _start_of_line(self, row: PromptRow) -> bytes:
        """A column that has the name of one of ours, as when replies are asked of a second model, gets a prefix."""
        columns = {_free_name(name, row.columns): value for name, value in row.columns.items()}
        return _as_json(columns | {self.key: None}).removesuffix(b"null}")


_ADVICE = "Name another --out, or delete the file to start again."


@contextmanager
def open_reply_file(path: Path, settings: dict[str, Any], key: str) -> Iterator[ReplyFile]:
    """A hidden file beside it has the `settings`, so that one file never mixes the replies of two models."""
    record = path.with_name(f".{path.name}.settings")
    settings = json.loads(json.dumps(settings))
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as replies.jsonl.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with files.locked(path.with_name(f".{path.name}.lock"), timeout=0), path.open("ab+") as file:
            changes = differences(files.read_json(record), settings) if file.tell() and record.exists() else []
            if changes:
                what = "another model" if changes[0].startswith("model") else f"other settings ({changes[0]})"
                raise UsageError(f"{path} has replies from {what}. {_ADVICE}")
            if not file.tell():
                files.write_atomically(record, json.dumps(settings))
            yield ReplyFile(path, file, key)
            os.fsync(file.fileno())
    except Timeout as error:
        raise UsageError(f"another process is writing {path}.") from error


def _free_name(name: str, columns: dict[str, Any]) -> str:
    if name in _OWN_KEYS:
        while name in columns:
            name = f"earlier_{name}"
    return name


def _as_json(value: Any) -> bytes:
    """JSON has no NaN and no dates, and UTF-8 no lone surrogates."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, ensure_ascii=False).encode(errors="backslashreplace")
