"""Reads records from Parquet files."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from args import UsageError
from optimist.data.readers.record import Record, find_column, format_names
from optimist.data.sources import SourceFile

BATCH_ROWS = 256


def read_parquet(source: SourceFile, stream: Any, only: str | None) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with tempfile.TemporaryFile() as decompressed:
        if not isinstance(stream, io.BufferedReader):  # Parquet needs random access
            shutil.copyfileobj(stream, decompressed)
            stream = decompressed
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)

            def read_columns(names: list[str]) -> Iterator[Any]:
                return table.iter_batches(BATCH_ROWS, columns=names, use_threads=False)

            yield from records_of(source, table.schema_arrow, read_columns, only)
        except pyarrow.ArrowException as error:
            raise UsageError(f"{source.path} is not a readable Parquet file: {error}") from error


def records_of(
    source: SourceFile, schema: Any, read_columns: Callable[[list[str]], Iterator[Any]], only: str | None
) -> Iterator[Record]:
    """Of an Arrow schema, and a function that yields batches of its rows."""
    import pyarrow

    column = only and find_column(schema.names, only, str(source.path))
    wanted = [schema.field(column)] if column else schema
    skipped = {
        field.name: _placeholder(field.type) for field in wanted if _is_time(field.type) or _is_bytes(field.type)
    }
    kept = pyarrow.schema([_without_times(field) for field in wanted if field.name not in skipped])
    if not kept.names:
        raise UsageError(f"{source.path} has no column of text, only {format_names(skipped)}.")
    rows = (fields for batch in read_columns(kept.names) for fields in pyarrow.table(batch).cast(kept).to_pylist())
    for row, fields in enumerate(rows, start=1):
        yield Record(f"{source.path}, row {row}", fields | skipped)


def _placeholder(kind: Any) -> object:
    """For a column that is never converted. Messages call it by its type's name."""
    return type(str(kind), (), {})()


def _is_time(kind: Any) -> bool:
    import pyarrow

    return pyarrow.types.is_temporal(kind)


def _is_bytes(kind: Any) -> bool:
    return "binary" in str(kind) and not kind.num_fields


def _without_times(field: Any) -> Any:
    """Times inside lists and structs become integers. Without pandas, pyarrow cannot convert nanoseconds."""
    import pyarrow

    kind = field.type
    if _is_time(kind) and kind.bit_width == 64:
        return field.with_type(pyarrow.int64())
    if pyarrow.types.is_struct(kind):
        return field.with_type(pyarrow.struct(map(_without_times, kind)))
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        return field.with_type(pyarrow.large_list(_without_times(kind.value_field)))
    return field
