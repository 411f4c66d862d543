"""One row of a data file, whose columns are found whatever their case."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from args import UsageError
from optimist.text import first_surrogate


class Record(NamedTuple):
    where: str
    """Its file and line, for messages."""
    fields: dict[str, Any]

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}")

    def value(self, column: str, required: bool = True) -> Any:
        name = find_column(self.fields, column, self.where)
        if name is None and required:
            raise self.error(f"there is no column {column!r}, only {listed(self.fields)}.")
        return None if name is None else self.fields[name]

    def text(self, column: str, required: bool = True) -> str:
        """null is empty and a number is its digits, as they would be in a table."""
        return self.as_text(self.value(column, required), column)

    def as_text(self, value: Any, what: str) -> str:
        if value is None or type(value) in (int, float):
            return "" if value is None or value != value else str(value)
        if not isinstance(value, str):
            raise self.error(f"{what!r} is of type {type(value).__name__}, not text. Mend the row, or remove it.")
        if first_surrogate(value) is not None:
            raise self.error(f"{what!r} holds half of a surrogate pair. Mend the row, or remove it.")
        return value


def find_column(columns: Iterable[str], wanted: str, where: str = "") -> str | None:
    if wanted in columns:
        return wanted
    alike = [name for name in columns if folded(name) == folded(wanted)]
    if len(alike) > 1 and where:
        raise UsageError(f"{where}: {wanted!r} could be any of {listed(alike)}. Rename all but one.")
    return next(iter(alike), None)


def folded(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def listed(columns: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(columns)[:20]) or "none"
