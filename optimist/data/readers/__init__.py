"""Reads any data file as records, or as documents to pretrain on."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.readers import decoding
from optimist.data.readers.arrow import read_arrow
from optimist.data.readers.csv import ColumnSpec, read_table
from optimist.data.readers.json import read_json, refuse_json_lines
from optimist.data.readers.parquet import read_parquet
from optimist.data.readers.record import Record, find_column, format_names
from optimist.data.sources import SourceFile

IDS_COLUMN = "input_ids"
MASK_COLUMN = "attention_mask"
Document = Iterable[str]
"""A document's text in consecutive blocks, so that it need not fit in memory."""


def read_documents(source: SourceFile, on_position: decoding.OnPosition | None = None) -> Iterator[Document]:
    if source.format == "text":
        yield read_text(source, on_position)
        return
    column = source.text_column
    size = decoding.BLOCK_CHARACTERS
    advice = "Choose one with --data.text_column"
    spec = ColumnSpec(lambda names: find_column(names, column) is not None, f"{advice}.")
    for record in read_records(source, spec, on_position, only=column):
        if not spec.is_header(list(record.fields)):
            raise record.error(f"there is no column {column!r}. {advice}: {format_names(record.fields)}.")
        value = record.value(column)
        if not isinstance(value, str):
            found = "null" if value is None else f"of type {type(value).__name__}"
            raise record.error(f"{column!r} is {found}, not text. Fix or remove the row.")
        text = record.as_text(value, column)
        yield [text[start : start + size] for start in range(0, len(text), size)]


def has_ids(source: SourceFile) -> bool:
    """Whether its first record has token ids in place of text."""
    if source.format not in ("jsonl", "json", "parquet", "arrow"):
        return False
    first = next(read_records(source, ColumnSpec(bool, "")), None)
    names = list(first.fields) if first else []
    return IDS_COLUMN in names and (source.text_column == IDS_COLUMN or not find_column(names, source.text_column))


def read_ids(source: SourceFile, on_position: decoding.OnPosition | None = None) -> Iterator[np.ndarray]:
    """Each record's ids, without the padding that its attention mask marks."""
    for record in read_records(source, ColumnSpec(bool, ""), on_position):
        ids = record.value(IDS_COLUMN)
        mask = record.fields.get(MASK_COLUMN)
        if not isinstance(ids, list) or set(map(type, ids)) - {int} or not all(0 <= each < 2**32 for each in ids):
            raise record.error(f"{IDS_COLUMN!r} must be a list of token ids, which are whole numbers from 0.")
        if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
            raise record.error(f"{MASK_COLUMN!r} must be a list as long as {IDS_COLUMN!r}.")
        yield np.array(ids, np.uint32)[slice(None) if mask is None else np.array(mask, bool)]


def read_text(source: SourceFile, on_position: decoding.OnPosition | None = None) -> Iterator[str]:
    blocks = decoding.read_with(source, lambda stream: decoding.read_blocks(source, stream), on_position)
    return refuse_json_lines(source, blocks) if source.may_be_misnamed else blocks


def read_records(
    source: SourceFile, spec: ColumnSpec, on_position: decoding.OnPosition | None = None, only: str | None = None
) -> Iterator[Record]:
    """`only` names the one column that will be used, so that the others need not be read."""

    if source.format == "tokens":
        raise UsageError(f"{source.path} holds token ids. Only pretraining reads those, and not together with text.")

    def records(stream: Any) -> Iterator[Record]:
        if source.format == "parquet":
            return read_parquet(source, stream, only)
        if source.format == "arrow":
            return read_arrow(source, stream, only)
        if source.format in ("csv", "tsv"):
            return read_table(source, stream, spec)
        found = read_json(source, stream, spec.starts_chat)
        return found if spec.starts_chat else _unwrap_records(found, spec)

    return decoding.read_with(source, records, on_position)


def _unwrap_records(records: Iterator[Record], spec: ColumnSpec) -> Iterator[Record]:
    """Yields the inner records if the first object is a wrapper, such as {"version": 1, "data": [...]}."""
    first = next(records, None)
    if first is None:
        return
    keys = [key for key, value in first.fields.items() if _are_records(value, spec)]
    if not keys or spec.is_header(list(first.fields)):
        yield first
    elif len(keys) > 1:
        raise first.error(f"{format_names(keys)} each hold records. Save them as separate files.")
    else:
        for index, fields in enumerate(first.fields[keys[0]]):
            yield Record(f"{first.where}, {keys[0]}[{index}]", fields)
    yield from records


def _are_records(value: Any, spec: ColumnSpec) -> bool:
    is_objects = isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
    return is_objects and spec.is_header(list(value[0]))
