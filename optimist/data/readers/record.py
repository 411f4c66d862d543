"""One row of a data file. Column lookup ignores case, spaces, hyphens and underscores."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from args import UsageError
from optimist.utils.text import first_surrogate


class Record(NamedTuple):
    where: str
    """Its file and line, for messages."""
    fields: dict[str, Any]
    original: dict[str, Any] | None = None
    """The fields as the file has them, if an adapter has changed them."""

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}")

    def value(self, column: str, required: bool = True) -> Any:
        name = find_column(self.fields, column, self.where)
        if name is None and required:
            raise self.error(f"there is no column {column!r}, only {format_names(self.fields)}.")
        return None if name is None else self.fields[name]

    def text(self, column: str, required: bool = True) -> str:
        """Converts null to an empty string and a number to its digits, as a CSV file would."""
        return self.as_text(self.value(column, required), column)

    def as_text(self, value: Any, name: str) -> str:
        if value is None or (type(value) is float and math.isnan(value)):
            return ""
        if type(value) in (int, float):
            return str(value)
        if not isinstance(value, str):
            raise self.error(f"{name!r} is of type {type(value).__name__}, not text. Fix or remove the row.")
        if first_surrogate(value) is not None:
            raise self.error(f"{name!r} holds half of a surrogate pair. Fix or remove the row.")
        return value


def find_column(columns: Iterable[str], wanted: str, where: str = "") -> str | None:
    if wanted in columns:
        return wanted
    matches = [name for name in columns if normalize_name(name) == normalize_name(wanted)]
    if len(matches) > 1 and where:
        raise UsageError(f"{where}: {wanted!r} could be any of {format_names(matches)}. Rename all but one.")
    return next(iter(matches), None)


@functools.lru_cache(1024)
def normalize_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def format_names(columns: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(columns)[:20]) or "none"
