"""Reads records from CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from args import UsageError
from optimist import console
from optimist.data.readers import decoding
from optimist.data.readers.record import Record, folded, listed
from optimist.data.sources import SourceFile

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 100
_NO_SEPARATOR = "\0"  # no text holds it


class Wanted(NamedTuple):
    """The columns that a reader's caller can use."""

    is_header: Callable[[list[str]], bool]
    advice: str
    """What to do when no row is a header."""
    implied_header: Callable[[list[list[str]]], list[str] | None] = lambda rows: None
    """The names of the columns of a table that starts with these rows and has no header, if its layout is known."""


def read_table(source: SourceFile, stream: Any, wanted: Wanted) -> Iterator[Record]:
    lines = decoding.lines(source, stream)
    start = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    separator, header, skipped = _find_header(source, start, wanted)
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        header = _cells(source, start[skipped - 1], separator := separator + " ")
    names = [name.strip() for name in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UsageError(f"{source.path}, line {skipped}: two columns are called {twice!r}. Rename one.")
    width = max(index for index, name in enumerate(names, start=1) if name)
    folded_names = list(map(folded, names[:width]))

    for line, cells in _rows(source, itertools.chain(start[skipped:], lines), separator, skipped):
        where = f"{source.path}, line {line}"
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UsageError(
                f"{where}: this row has {console.plural(len(cells), 'cell')}, and the header has {width}. "
                f"A cell that holds {separator[0]!r} or a line break needs quotation marks around it."
            )
        # Files that were joined repeat their header. In a single column, the same word may be meant.
        if width == 1 or any(folded(cell[:200]) != name for cell, name in zip(cells, folded_names, strict=False)):
            yield Record(where, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _find_header(source: SourceFile, start: list[str], wanted: Wanted) -> tuple[str, list[str], int]:
    """The separator, the columns' names, and the number of lines up to the first row of data."""
    separators = sorted(SEPARATORS, key=lambda separator: (separator == "\t") != (source.format == "tsv"))
    for number, line in enumerate(start, start=1):
        readings = [(separator, _cells(source, line, separator)) for separator in separators]
        if headers := [(separator, cells) for separator, cells in readings if wanted.is_header(cells)]:
            separator, cells = max(headers, key=lambda header: len(header[1]))
            _check_titles(source, start[: number - 1], separator, cells)
            return separator if len(cells) > 1 else _NO_SEPARATOR, cells, number
    for separator in separators:
        rows = list(_leading_rows(source, start, separator))
        if rows and (names := wanted.implied_header(rows)):
            return separator, names, 0
    first = next((line for line in start if line.strip()), "")
    names = max((_cells(source, first, separator) for separator in separators), key=len)
    raise UsageError(
        f"{source.path}: no row names the columns that are needed. The first has {listed(names)}. {wanted.advice}"
    )


def _check_titles(source: SourceFile, lines: list[str], separator: str, header: list[str]) -> None:
    """A row of data may happen to hold a column's name. Then what is above it is no title, and must not be lost."""
    titles = [(number, line) for number, line in enumerate(lines, start=1) if line.strip(f'{separator}" \n')]
    for number, line in titles:
        cells = _cells(source, line, separator)
        if len(cells) == len(header) > 1 and all(cell.strip() for cell in cells):
            raise UsageError(
                f"{source.path}, line {number}: this full row is above line {len(lines) + 1}, which names the columns. "
                "If it is a title, remove it. If it is the header, name its columns."
            )
    if titles and not (len(titles) == 1 and titles[0][1].strip('"').startswith("sep=")):
        console.warn(f"{source.path}: passed over {console.plural(len(titles), 'line')} above the header.")


def _cells(source: SourceFile, line: str, separator: str) -> list[str]:
    return _next_row(_reader(source, [line], separator, strict=False)) or []


def _leading_rows(source: SourceFile, lines: list[str], separator: str) -> Iterator[list[str]]:
    try:
        yield from (cells for _, cells in _rows(source, lines, separator, 0))
    except UsageError:  # another separator, or a cell that goes on past these lines
        return


def _rows(source: SourceFile, lines: Iterable[str], separator: str, before: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, and the line on which it starts."""
    reader, line = _reader(source, lines, separator, strict=True), before + 1
    try:
        while (cells := _next_row(reader)) is not None:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = before + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise decoding.too_large(f"{source.path}, line {line}") from error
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


def _reader(source: SourceFile, lines: Iterable[str], separator: str, strict: bool) -> Any:
    """A space after the separator says that the file pads its cells."""
    quoting: Any = csv.QUOTE_MINIMAL if source.quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator[0], skipinitialspace=len(separator) > 1, quoting=quoting, strict=strict
    )
