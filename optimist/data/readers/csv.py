"""Reads records from CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from args import UsageError
from optimist.data.readers import decoding
from optimist.data.readers.record import Record, format_names, normalize_name
from optimist.data.sources import SourceFile
from optimist.utils import console

MAX_HEADER_LINE = 100
_NO_SEPARATOR = "\0"  # for a single column: valid text has no NUL


class ColumnSpec(NamedTuple):
    """Tells a reader how to recognize the columns that its caller needs."""

    is_header: Callable[[list[str]], bool]
    advice: str
    """Ends the error message if no row is a header."""
    infer_header: Callable[[list[list[str]]], list[str] | None] | None = None
    """Given the first rows of a table with no header, returns the column names if the schema is known."""
    starts_chat: Callable[[dict[str, Any]], bool] | None = None
    """With it, a JSON list that starts with such an object is one record, as `messages`, and no record is unwrapped."""


def read_table(source: SourceFile, stream: Any, spec: ColumnSpec) -> Iterator[Record]:
    lines = decoding.read_lines(source, stream)
    start = list(itertools.islice(lines, MAX_HEADER_LINE))
    separator, header, skipped = _find_header(source, start, spec)
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        separator += " "
        header = _parse_line(source, start[skipped - 1], separator)
    names = [name.strip() for name in header]
    duplicate = next((name for name in names if name and names.count(name) > 1), None)
    if duplicate:
        raise UsageError(f"{source.path}, line {skipped}: two columns are called {duplicate!r}. Rename one.")
    width = max(index for index, name in enumerate(names, start=1) if name)
    header_keys = list(map(normalize_name, names[:width]))

    for line, cells in _rows(source, itertools.chain(start[skipped:], lines), separator, skipped):
        where = f"{source.path}, line {line}"
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UsageError(
                f"{where}: this row has {console.plural(len(cells), 'cell')}, and the header has {width}. "
                f"A cell that contains {separator[0]!r} or a line break needs quotation marks around it."
            )
        # Skip the repeated headers of concatenated files. In a single column, that word may be data.
        matches = (normalize_name(cell[:200]) == key for cell, key in zip(cells, header_keys, strict=False))
        if width == 1 or not all(matches):
            yield Record(where, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _find_header(source: SourceFile, start: list[str], spec: ColumnSpec) -> tuple[str, list[str], int]:
    """Returns the separator, the column names, and the number of lines before the first data row."""
    separators = "\t,;|" if source.format == "tsv" else ",;|\t"  # the first wins a tie
    for number, line in enumerate(start, start=1):
        candidates = [(separator, _parse_line(source, line, separator)) for separator in separators]
        headers = [(separator, cells) for separator, cells in candidates if spec.is_header(cells)]
        if headers:
            separator, cells = max(headers, key=lambda header: len(header[1]))
            _check_titles(source, start[: number - 1], separator, cells)
            return separator if len(cells) > 1 else _NO_SEPARATOR, cells, number
    for separator in separators:
        rows = list(_leading_rows(source, start, separator))
        names = spec.infer_header(rows) if rows and spec.infer_header else None
        if names:
            return separator, names, 0
    first = next((line for line in start if line.strip()), "")
    names = max((_parse_line(source, first, separator) for separator in separators), key=len)
    raise UsageError(
        f"{source.path}: no row names the required columns. The first has {format_names(names)}. {spec.advice}"
    )


def _check_titles(source: SourceFile, lines: list[str], separator: str, header: list[str]) -> None:
    """Refuses to skip a full row above the header: the header may be a data row that contains a column's name."""
    titles = [(number, line) for number, line in enumerate(lines, start=1) if line.strip(f'{separator}" \n')]
    for number, line in titles:
        cells = _parse_line(source, line, separator)
        if len(cells) == len(header) > 1 and all(cell.strip() for cell in cells):
            raise UsageError(
                f"{source.path}, line {number}: this full row is above line {len(lines) + 1}, which names the columns. "
                "If it is a title, remove it. If it is the header, name its columns."
            )
    if titles and not (len(titles) == 1 and titles[0][1].strip('"').startswith("sep=")):
        console.warn(f"{source.path}: skipped {console.plural(len(titles), 'line')} above the header.")


def _parse_line(source: SourceFile, line: str, separator: str) -> list[str]:
    return _next_row(_make_reader(source, [line], separator, strict=False)) or []


def _leading_rows(source: SourceFile, lines: list[str], separator: str) -> Iterator[list[str]]:
    try:
        yield from (cells for _, cells in _rows(source, lines, separator, 0))
    except UsageError:  # the wrong separator, or a cell that continues past these lines
        return


def _rows(source: SourceFile, lines: Iterable[str], separator: str, offset: int) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the cells of each non-blank row."""
    reader = _make_reader(source, lines, separator, strict=True)
    line = offset + 1
    try:
        while (cells := _next_row(reader)) is not None:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = offset + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise decoding.record_too_large(f"{source.path}, line {line}") from error
        raise UsageError(
            f"{source.path}, line {line}: a cell starts with a quotation mark and does not end with one. "
            "If quotation marks are part of this file's text, set --data.quoted false."
        ) from error


def _next_row(reader: Any) -> list[str] | None:
    """The field size limit is global to the process, so it is raised only while one row is parsed."""
    previous_limit = csv.field_size_limit(decoding.MAX_RECORD_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous_limit)


def _make_reader(source: SourceFile, lines: Iterable[str], separator: str, strict: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if source.quoted else csv.QUOTE_NONE
    is_padded = separator.endswith(" ")
    return csv.reader(lines, delimiter=separator[0], skipinitialspace=is_padded, quoting=quoting, strict=strict)
