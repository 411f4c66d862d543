"""Reads any data file as records, or as documents to pretrain on."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from args import UsageError
from optimist.data.readers import decoding
from optimist.data.readers.csv import Wanted, read_table
from optimist.data.readers.json import read_json
from optimist.data.readers.record import Record, find_column, listed
from optimist.data.sources import SourceFile

PARQUET_ROWS_AT_ONCE = 256

Document = Iterable[str]
"""A document's text in consecutive blocks, so that none has to fit in memory."""


def read_documents(source: SourceFile, on_position: decoding.OnPosition | None = None) -> Iterator[Document]:
    if source.format == "text":
        yield read_text(source, on_position)
        return
    column, size, advice = source.text_column, decoding.BLOCK_CHARACTERS, "Choose one with --data.text_column"
    wanted = Wanted(lambda names: find_column(names, column) is not None, f"{advice}.")
    for record in read_records(source, wanted, on_position, only=column):
        if not wanted.is_header(list(record.fields)):
            raise record.error(f"there is no column {column!r}. {advice}: {listed(record.fields)}.")
        if not isinstance(value := record.value(column), str):
            found = "null" if value is None else f"of type {type(value).__name__}"
            raise record.error(f"{column!r} is {found}, not text. Mend the row, or remove it.")
        text = record.as_text(value, column)
        yield [text[start : start + size] for start in range(0, len(text), size)]


def read_text(source: SourceFile, on_position: decoding.OnPosition | None = None) -> Iterator[str]:
    return decoding.read_with(source, lambda stream: decoding.blocks(source, stream), on_position)


def read_records(
    source: SourceFile, wanted: Wanted, on_position: decoding.OnPosition | None = None, only: str | None = None
) -> Iterator[Record]:
    """`only` names the one column that will be used, so that the others need not be read."""

    def records(stream: Any) -> Iterator[Record]:
        if source.format == "parquet":
            return _read_parquet(source, stream, only)
        if source.format in ("csv", "tsv"):
            return read_table(source, stream, wanted)
        return _unwrapped(read_json(source, stream), wanted)

    return decoding.read_with(source, records, on_position)


def _unwrapped(records: Iterator[Record], wanted: Wanted) -> Iterator[Record]:
    """Opens an object such as {"version": 1, "data": [...]}, which is no record but holds the one list of them."""
    is_first = True
    for record in records:
        lists = {}
        if is_first and not wanted.is_header(list(record.fields)):
            lists = {key: value for key, value in record.fields.items() if _are_records(value, wanted)}
        is_first = False
        if len(lists) > 1:
            raise record.error(f"{listed(lists)} each hold records. Save them as separate files.")
        for key, inner in lists.items():
            yield from (Record(f"{record.where}, {key}[{index}]", fields) for index, fields in enumerate(inner))
        if not lists:
            yield record


def _are_records(value: Any, wanted: Wanted) -> bool:
    is_objects = isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
    return is_objects and wanted.is_header(list(value[0]))


def _read_parquet(source: SourceFile, stream: Any, only: str | None) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with tempfile.TemporaryFile() as unpacked:
        if not isinstance(stream, io.BufferedReader):  # Parquet is read out of order
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            column = only and find_column(table.schema_arrow.names, only, str(source.path))
            batches = table.iter_batches(PARQUET_ROWS_AT_ONCE, columns=[column] if column else None, use_threads=False)
            for row, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), start=1):
                yield Record(f"{source.path}, row {row}", fields)
        except pyarrow.ArrowException as error:
            raise UsageError(f"{source.path} is not a readable Parquet file: {error}") from error
