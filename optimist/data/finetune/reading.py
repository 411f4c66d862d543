"""Reads a file of examples row by row, whatever its layout, and finds the parser for its rows."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from args import ExampleArgs, UsageError
from optimist.data.finetune import multiple_choice, schemas
from optimist.data.finetune.conversation import Conversation, reply
from optimist.data.finetune.layouts import message_table
from optimist.data.finetune.layouts.rows import adapt_row, is_known_header
from optimist.data.finetune.messages import are_messages, is_message
from optimist.data.finetune.parsing import RowParser
from optimist.data.finetune.report import Report
from optimist.data.finetune.row import Row, measure
from optimist.data.finetune.schemas import SCHEMAS
from optimist.data.readers import read_records, read_text
from optimist.data.readers.csv import ColumnSpec
from optimist.data.readers.decoding import OnPosition
from optimist.data.readers.markers import split_at_markers
from optimist.data.readers.record import Record, find_column, format_names
from optimist.data.sources import SourceFile

MAX_ROW_CHARACTERS = 1 << 22
_ALTERNATIVE = re.compile(
    r"(?:\b|_)(?:chosen|rejected|preferred|good|bad|winner|loser|correct|incorrect|wrong|positive|negative|answers|"
    r"responses|completions|outputs|replies|candidates)(?:\b|_)|(?:conversation|response|model)_[ab]$",
    re.IGNORECASE,
)


class RawExample(NamedTuple):
    """A row that is not parsed yet, so that another process can do that. A text file's examples have no parser."""

    where: str
    value: Any
    parser: RowParser | None
    size: int
    original: Any = None
    """Where replies are not read, the row as the file has it."""

    def parse(self, report: Report) -> Conversation:
        if self.parser:
            return self.parser.parse(Record(self.where, self.value), report)
        report.columns.setdefault(SCHEMAS[self.value.kind].description, {})
        return self.value


def read_examples(
    source: SourceFile,
    data: ExampleArgs,
    on_position: OnPosition | None = None,
    markers: Sequence[str] = (),
    has_replies: bool = True,
) -> Iterator[RawExample]:
    """Each of `markers` ends an example in a plain text file. Without `has_replies`, a prompt makes an example."""
    if source.format == "text":
        yield from _read_text_file(source, data, markers)
        return
    rows = _read_rows(source, data, on_position, has_replies)
    first = next(rows, None)
    if first is None:
        raise UsageError(f"there are no examples in {source.path}.")
    found = _detect(first.fields, data) if has_replies else _detect_prompt(first.fields, data)
    if found is None:
        raise first.error(f"the columns are {format_names(first.fields)}. {_advice(data)}")
    parser = RowParser(*found, data, source.format == "parquet")
    if parser.schema == "choice" and has_replies:
        # HellaSwag counts its endings from 0, which a few of its rows could not show.
        form = "from_0" if data.answer_form == "auto" and parser.columns["options"] == "endings" else "label"
        answers = ((row, *parser.read_answer(Row(row, Report()))) for row in _read_rows(source, data))
        parser.answer_form = multiple_choice.select_answer_form(answers, data.answer_form, preferred=form)
    for row in itertools.chain([first], rows):
        size = measure(row.fields, row)
        if size > MAX_ROW_CHARACTERS and parser.schema != "text":
            raise row.error(f"an example may have {MAX_ROW_CHARACTERS:,} characters, and this has {size:,}. Split it.")
        yield RawExample(row.where, row.fields, parser, size, None if has_replies else row.original or row.fields)


def _read_text_file(source: SourceFile, data: ExampleArgs, markers: Sequence[str]) -> Iterator[RawExample]:
    text = "".join(read_text(source))
    if data.shape == "choice" or (data.shape == "auto" and multiple_choice.starts_with_record(text)):
        for where, question in multiple_choice.read_text_records(text, source.path):
            yield RawExample(where, question.conversation(), None, len(question.prompt()))
    elif data.shape in ("auto", "text"):
        for number, blocks in enumerate(split_at_markers([text], markers), start=1):
            where, document = f"{source.path}{f', document {number}' if number > 1 else ''}", "".join(blocks)
            yield RawExample(where, Conversation("text", (reply(document),)), None, len(document))
    else:
        raise UsageError(f"data.shape is {data.shape}, but {source.path} is a text file. See --data.format.")


def _advice(data: ExampleArgs) -> str:
    required = (" and ".join(SCHEMAS[schema].required) for schema in schemas.candidate_schemas(data))
    named = schemas.flatten(schemas.named_columns(data))
    return (
        f"Examples have {'; or '.join(required)}. "
        + (
            f"data.columns asks for {format_names(map(str, filter(None, named)))}, in one of those. "
            if any(named)
            else ""
        )
        + "Name your own columns as in --data.columns.instruction NAME --data.columns.output NAME."
    )


def _detect(fields: dict[str, Any], data: ExampleArgs) -> tuple[str, schemas.Columns] | None:
    found = schemas.detect_schema(schemas.column_names(fields), data)
    if found:
        return found
    chats = [name for name, value in fields.items() if isinstance(value, list) and are_messages(value)]
    if len(chats) == 1 and data.shape in ("auto", "chat") and not any(schemas.named_columns(data).values()):
        return "chat", {"messages": chats[0]}
    return None


def _detect_prompt(fields: dict[str, Any], data: ExampleArgs) -> tuple[str, schemas.Columns] | None:
    """As if the row had a reply, unless it has a schema as it is."""
    found = _detect(fields, data)
    if found and found[0] != "text":
        return found
    for schema, reply_column in (("choice", "answer"), ("completion", "completion"), ("instruction", "answer")):
        with_reply = _detect(fields | {reply_column: ""}, data)
        if with_reply and with_reply[0] == schema:
            return with_reply
    return found


def _read_rows(
    source: SourceFile, data: ExampleArgs, on_position: OnPosition | None = None, has_replies: bool = True
) -> Iterator[Record]:
    def is_header(names: list[str]) -> bool:
        if not has_replies and _detect_prompt(dict.fromkeys(names, ""), data):
            return True
        is_adapted = is_known_header(names) or message_table.has_table_columns(names)
        return is_adapted or schemas.detect_schema(tuple(names), data) is not None

    def starts_chat(fields: dict[str, Any]) -> bool:
        return is_message(fields) and not is_header(list(fields))

    infer_header = multiple_choice.infer_mmlu_header if data.shape in ("auto", "choice") else None
    records = read_records(source, ColumnSpec(is_header, _advice(data), infer_header, starts_chat), on_position)
    records = (adapt_row(record, data) for record in records)
    start = list(itertools.islice(records, 2))
    may_be_chats = data.shape in ("auto", "chat") and not schemas.named_columns(data)
    if start and may_be_chats and message_table.is_table_of_messages(start[0].fields):
        yield from message_table.join_messages(itertools.chain(start, records))
        return
    is_nested = bool(start) and _inner_rows(start[0], data, len(start) == 1) is not None
    for record in itertools.chain(start, records):
        inner = _inner_rows(record, data, len(start) == 1) if is_nested else None
        yield from [record] if inner is None else inner


def _inner_rows(record: Record, data: ExampleArgs, is_whole_file: bool) -> list[Record] | None:
    """Those of an object that maps ids to rows, or that has a list of rows, which inherit its other columns.

    Alternative replies to one prompt are neither, since some of them may be wrong.
    """
    fields = record.fields
    if _detect(fields, data):
        return None
    may_be_ids = (is_whole_file or len(fields) == 1) and not any(map(_ALTERNATIVE.search, fields))
    if fields and may_be_ids and all(isinstance(value, dict) or are_messages(value) for value in fields.values()):
        rows = {key: value if isinstance(value, dict) else {"messages": value} for key, value in fields.items()}
        if _detect(next(iter(rows.values())), data):
            return [Record(f"{record.where}, key {key[:40]!r}", row) for key, row in rows.items()]

    def inherit(key: str, inner: Any) -> dict[str, Any]:
        inner = inner if isinstance(inner, dict) else {"messages": inner}
        outer = {name: value for name, value in fields.items() if name != key}
        return {f"outer {name}" if name in inner else name: value for name, value in outer.items()} | inner

    lists = {key: value for key, value in fields.items() if isinstance(value, list) and value}
    keys = [key for key, value in lists.items() if all(isinstance(each, dict) or are_messages(each) for each in value)]
    keys = [key for key in keys if _detect(inherit(key, lists[key][0]), data) and not _ALTERNATIVE.search(key)]
    instances = find_column(keys, "instances") if len(keys) > 1 else None
    if instances:
        keys = [instances]
    if len(keys) > 1:
        raise record.error(f"{format_names(keys)} each hold records. Save them as separate files.")
    if not keys:
        return None
    return [Record(f"{record.where}, {keys[0]}[{n}]", inherit(keys[0], row)) for n, row in enumerate(lists[keys[0]])]
