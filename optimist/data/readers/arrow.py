"""Reads records from Arrow files, which is how `datasets` saves to disk."""

from collections.abc import Iterator
from typing import Any

from args import UsageError
from optimist.data.readers.parquet import BATCH_ROWS, records_of
from optimist.data.readers.record import Record
from optimist.data.sources import SourceFile

_FILE_MAGIC = b"ARROW1"


def read_arrow(source: SourceFile, stream: Any, only: str | None) -> Iterator[Record]:
    import pyarrow

    try:
        if stream.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = pyarrow.ipc.open_stream(stream)

        def read_columns(names: list[str]) -> Iterator[Any]:
            for batch in batches:
                yield from (batch.select(names).slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))

        yield from records_of(source, table.schema, read_columns, only)
    except pyarrow.ArrowException as error:
        raise UsageError(f"{source.path} is not a readable Arrow file: {error}") from error
