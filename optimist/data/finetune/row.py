"""A row whose reads are recorded, so that whatever goes unread can be named."""

import ast
import json
import re
import string
from collections.abc import Iterable, Iterator
from typing import Any

from args import UsageError
from optimist.data.finetune.report import Report
from optimist.data.readers.record import Record, find_column, format_names, normalize_name

MAX_DEPTH = 64
_STEP = re.compile(r"[^.\[\]]+")

Path = tuple[str | int, ...]


class Row:
    """A column is a name, a path such as `meta.title` or `answers.0`, or for `text` a format string of those."""

    def __init__(self, record: Record, report: Report) -> None:
        self.record = record
        self.report = report
        self._read: set[Path] = set()
        self._unread_keys: list[tuple[str, Any]] = []

    def error(self, problem: str) -> UsageError:
        return self.record.error(problem)

    def peek(self, column: str) -> Any:
        """The value, or None. It does not count as read."""
        found = self._find(column)
        return found[1] if found else None

    def value(self, column: str, required: bool = True) -> Any:
        found = self._find(column)
        if found is None:
            if required:
                raise self.error(f"there is no column {column!r}, only {format_names(self.record.fields)}.")
            return None
        self._read.add(found[0])
        return found[1]

    def text(self, column: str, required: bool = True, as_json: bool = False) -> str:
        """With `as_json`, an object or a list of them is spelled as JSON instead of being refused."""
        if "{" in column and not self._find(column):
            parts = string.Formatter().parse(column)
            return "".join(literal + (self.text(name, required, True) if name else "") for literal, name, _, _ in parts)
        found = self._find(column)
        if found is None:
            parent = self.peek(re.sub(r"[.\[]-?\d+\]?$", "", column))  # as for SQuAD's questions without an answer
            if parent != [] and not required and column not in self.record.fields:
                self.report.add_absent(column[:60], self.record.where)
            return self.record.as_text(self.value(column, required and parent != []), column)
        path, value = found
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = "\n\n".join(value[:1] if required and not as_json else value)  # a reply's are alternatives
        elif as_json and isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, default=str)
        self._read.add(path)
        return str(value).lower() if isinstance(value, bool) else self.record.as_text(value, column)

    def parsed(self, value: Any) -> Any:
        return parse_cell(value, self.record)

    def roles(self, columns: dict[str, Any]) -> dict[str, None]:
        """For the run summary: the columns that were read, each with its role unless that is its name."""
        described = []
        for role, column in columns.items():
            name = ", ".join(map(str, column)) if isinstance(column, list) else column
            if any(path[0] == name for path in self._read) or (name not in self.record.fields and self._has(name)):
                described.append(name if normalize_name(name) == role else f"{name} (as {role})")
        return dict.fromkeys(described)

    def leave_unread(self, name: str, value: Any) -> None:
        """For a key inside a column that is read, such as a message's."""
        self._unread_keys.append((name, value))

    def unread(self) -> list[tuple[str, Any]]:
        """The name and the value of each column, or part of one, that has not been read."""
        columns = [(".".join(map(str, path)), value) for path, value in self._unread((), self.record.fields)]
        return columns + self._unread_keys

    def _has(self, column: str) -> bool:
        return "{" in column or ", " in column or self._find(column) is not None

    def _find(self, column: str) -> tuple[Path, Any] | None:
        value: Any = self.record.fields
        name = find_column(value, column, self.record.where)
        if name is not None:
            return (name,), value[name]
        path: Path = ()
        for step in _STEP.findall(column):
            value = self.parsed(value)
            key: Any = find_column([*map(str, value)], step) if isinstance(value, dict) else None
            if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
                key = int(step) % len(value)
            if key is None or (isinstance(value, dict) and key not in value):
                return None
            path = (*path, key)
            value = value[key]
        return (path, value) if path else None

    def _unread(self, path: Path, container: Any) -> Iterator[tuple[Path, Any]]:
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            inner = (*path, key)
            if inner in self._read:
                continue
            if any(read[: len(inner)] == inner for read in self._read):
                yield from self._unread(inner, self.parsed(value))
            else:
                yield inner, value


def parse_cell(value: Any, record: Record) -> Any:
    """Parses a cell that stores a list or mapping as JSON, or as the Python literal that pandas writes."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            result = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        measure(result, record)
        return result
    return value


def has_column(names: Iterable[str], column: str) -> bool:
    """Whether the names include the column, or the start of its path, or those of a format string's fields."""
    if find_column(names, column) is not None:
        return True
    if "{" not in column:
        return any(find_column(names, step) is not None for step in _STEP.findall(column)[:1])
    try:
        fields = [(name, spec or conversion) for _, name, spec, conversion in string.Formatter().parse(column)]
    except ValueError as error:
        raise UsageError(f"data.columns: {column!r} is no format string: {error}. Double a literal brace.") from error
    if any(name == "" or extra for name, extra in fields):
        raise UsageError(f"data.columns: in {column!r}, braces may hold only a column's name. Double a literal brace.")
    return all(has_column(names, name) for name, _ in fields if name)


def roots_of(column: str) -> list[str]:
    """The names that a column takes up: its own, the start of its path, and those of a format string's fields."""
    names = re.findall(r"(?<!{){([^{}]+)}", column) or [column]
    return [column, *(step for name in names for step in _STEP.findall(name)[:1])]


def measure(value: Any, record: Record) -> int:
    """About the value's length as JSON. It refuses one that is too deep for the code that recurses into it."""
    size = 0
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for each in level:
            if type(each) is str:
                size += len(each)
            elif isinstance(each, dict | list | tuple):
                inner += each.values() if isinstance(each, dict) else each
        if not inner:
            return size
        size += len(inner)
        level = inner
    raise record.error(f"a row may nest {MAX_DEPTH} levels deep. Fix or remove it.")
