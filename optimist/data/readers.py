"""Reads documents from text, JSONL and Parquet files, a block at a time."""

import gzip
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from args import UsageError
from optimist.data.sources import SourceFile
from optimist.text import as_text, first_flaw, first_surrogate

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_CHARACTERS = 1 << 14
MAX_RECORD_CHARACTERS = 1 << 28
PARQUET_ROWS_AT_ONCE = 256

Document = Iterable[str]
"""A document's text in consecutive blocks, so that none has to fit in memory."""


def read_documents(source: SourceFile, on_position: Callable[[int], None] = lambda _: None) -> Iterator[Document]:
    """Yields the file's documents. Finish each before taking the next. `on_position` hears of the bytes read."""
    try:
        raw = source.path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {source.path}: {error.strerror}.") from error

    def guarded(texts: Iterator[str]) -> Iterator[str]:
        try:
            for text in texts:
                on_position(raw.tell())
                yield text
        except (OSError, EOFError, UnicodeError, zlib.error, zstd.ZstdError) as error:
            raise UsageError(f"{source.path} is damaged or cut short: {error}") from error

    with raw:
        if source.format == "text":
            yield guarded(_text_blocks(source, raw))
        else:
            for text in guarded((_jsonl_texts if source.format == "jsonl" else _parquet_texts)(source, raw)):
                yield [text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS)]


def _decompressed(raw: Any) -> Any:
    magic = raw.peek(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    return raw


def _check_is_text(text: str, source: SourceFile, first_line: int) -> None:
    if (flaw := first_flaw(text)) is not None:
        line = first_line + text.count("\n", 0, flaw)
        raise UsageError(
            f"{source.path}, line {line}: this is not {source.encoding} text"
            f"{': it holds a NUL byte' * (text[flaw] == chr(0))}. "
            "Name the file's encoding with --data.encoding (cp1252 and utf-16-le are common), or save it as UTF-8."
        )


def _text_blocks(source: SourceFile, raw: Any) -> Iterator[str]:
    line = 1
    with as_text(_decompressed(raw), source.encoding) as stream:
        while block := stream.read(BLOCK_CHARACTERS):
            _check_is_text(block, source, line)
            line += block.count("\n")
            yield block


def _jsonl_texts(source: SourceFile, raw: Any) -> Iterator[str]:
    with as_text(_decompressed(raw), source.encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS), ""), start=1):
            where = f"{source.path}, line {number}"
            if len(line) == MAX_RECORD_CHARACTERS:
                raise UsageError(f"{where}: a record may have {MAX_RECORD_CHARACTERS:,} characters. Split it.")
            _check_is_text(line, source, number)
            line = line.lstrip("\ufeff")  # files that were joined keep their marks
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", "too deep or too long")
                raise UsageError(f"{where}: not valid JSON ({problem}). Each line must hold one object.") from error
            if not isinstance(record, dict):
                raise UsageError(f'{where}: each line must hold one object, as in {{"{source.text_column}": "..."}}.')
            yield _checked_text(record[_find_column(record, source, where)], source, where)


def _parquet_texts(source: SourceFile, raw: Any) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    with tempfile.TemporaryFile() as unpacked:
        stream = _decompressed(raw)
        if stream is not raw:  # Parquet is read out of order
            shutil.copyfileobj(stream, unpacked)
        try:
            table = pyarrow.parquet.ParquetFile(
                raw if stream is raw else unpacked, buffer_size=1 << 20, pre_buffer=False
            )
            column = _find_column(table.schema_arrow.names, source, str(source.path))
            batches = table.iter_batches(PARQUET_ROWS_AT_ONCE, columns=[column], use_threads=False)
            for row, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), start=1):
                yield _checked_text(value, source, f"{source.path}, row {row}")
        except pyarrow.ArrowException as error:
            raise UsageError(f"{source.path} is not a readable Parquet file: {error}") from error


def _find_column(columns: Iterable[str], source: SourceFile, where: str) -> str:
    if source.text_column in columns:
        return source.text_column
    alike = [name for name in columns if name.strip().casefold() == source.text_column.strip().casefold()]
    if len(alike) != 1:
        raise UsageError(
            f"{where}: there is no column {source.text_column!r}. "
            f"Choose one with --data.text_column: {', '.join(map(repr, list(columns)[:20]))}."
        )
    return alike[0]


def _checked_text(value: Any, source: SourceFile, where: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise UsageError(f"{where}: {source.text_column!r} is {found}, not text. Mend the row, or remove it.")
    if first_surrogate(value) is not None:
        raise UsageError(f"{where}: {source.text_column!r} holds half of a surrogate pair. Mend the row, or remove it.")
    return value
