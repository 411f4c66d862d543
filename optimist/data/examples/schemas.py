"""Detects which of five schemas a file of examples has, from its column names, and reads the examples."""

import ast
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from args import ExampleArgs, UsageError
from optimist import console
from optimist.data.examples import multiple_choice
from optimist.data.examples.multiple_choice import LETTERS, Question
from optimist.data.readers import read_records, read_text
from optimist.data.readers.csv import ColumnSpec
from optimist.data.readers.record import Record, find_column, format_names, normalize_name
from optimist.data.sources import SourceFile


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]


@dataclass(frozen=True)
class Instruction:
    instruction: str
    input: str = ""
    output: str = ""
    system: str = ""


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Text:
    text: str


Example = Chat | Instruction | Completion | Text | Question
Columns = dict[str, Any]
"""Maps each role to a column of the file. `options` may map to a list of columns."""


class Schema(NamedTuple):
    description: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


SCHEMAS = {  # in order of preference
    "chat": Schema("chats", ("messages",), ("system",)),
    "choice": Schema("multiple choice", ("question", "options", "answer")),
    "instruction": Schema("instructions", ("instruction", "output"), ("input", "system")),
    "completion": Schema("prompts and completions", ("prompt", "completion")),
    "text": Schema("plain text", ("text",)),
}
_COLUMN_ALIASES = {
    "messages": ("messages", "conversations", "conversation"),
    "options": ("options", "choices"),
    "answer": ("answer_idx", "cop", "answer"),
    "instruction": ("instruction", "question", "input"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "completion": ("completion", "response"),
}
_PROMPT_COLUMNS = ("prompt", "system", "instruction", "input", "context", "passage")
_OPTION_COLUMNS = ("op{}", "{}", "option_{}", "choice_{}")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}


@dataclass(frozen=True)
class ExampleFile:
    schema: str
    columns: Columns
    examples: list[tuple[str, Example]]
    """Each with its file and line."""

    def description(self) -> str:
        names = [name for found in self.columns.values() for name in (found if isinstance(found, list) else [found])]
        return SCHEMAS[self.schema].description + (f" in {', '.join(names)}" if names else "")


def read_examples(source: SourceFile, data: ExampleArgs) -> ExampleFile:
    if source.format == "text":
        return _read_text_file(source, data)
    schemas = SCHEMAS if data.shape == "auto" else {data.shape: SCHEMAS[data.shape]}
    advice = (
        f"Examples have {'; or '.join(' and '.join(schema.required) for schema in schemas.values())}. "
        "Name your own columns as in --data.columns.instruction NAME --data.columns.output NAME."
    )
    infer_header = multiple_choice.infer_mmlu_header if "choice" in schemas else None
    spec = ColumnSpec(lambda names: _detect_schema(names, data) is not None, advice, infer_header)
    records = read_records(source, spec)
    if (first := next(records, None)) is None:
        raise UsageError(f"there are no examples in {source.path}.")
    if (found := _detect_schema(list(first.fields), data)) is None:
        raise first.error(f"the columns are {format_names(first.fields)}. {advice}")
    schema, columns = found
    for name in first.fields:
        if normalize_name(name) in _PROMPT_COLUMNS and name not in columns.values():
            kind = SCHEMAS[schema].description
            console.warn(f"{source.path} is read as {kind}, without its column {name!r}. See data.columns.")
    rows = [first, *records]
    if schema == "choice":
        parts = [(row, row.text(columns["question"]), _parse_options(row, columns["options"])) for row in rows]
        examples: list[Any] = multiple_choice.parse_questions(parts, columns["answer"], data.answer_form)
    else:
        # An optional column may be missing from the first rows.
        columns = _match_columns(schema, list({name: None for row in rows for name in row.fields}), data) or columns
        examples = [_parse_example(schema, record, columns) for record in rows]
    return ExampleFile(schema, columns, [(record.where, each) for record, each in zip(rows, examples, strict=True)])


def _read_text_file(source: SourceFile, data: ExampleArgs) -> ExampleFile:
    text = "".join(read_text(source))
    if data.shape == "choice" or (data.shape == "auto" and multiple_choice.starts_with_record(text)):
        return ExampleFile("choice", {}, list(multiple_choice.read_text_records(text, source.path)))
    if data.shape not in ("auto", "text"):
        raise UsageError(f"data.shape is {data.shape}, but {source.path} is a text file. See --data.format.")
    return ExampleFile("text", {}, [(str(source.path), Text(text))])


def _detect_schema(names: list[str], data: ExampleArgs) -> tuple[str, Columns] | None:
    for schema in SCHEMAS if data.shape == "auto" else [data.shape]:
        if columns := _match_columns(schema, names, data):
            return schema, columns
    return None


def _match_columns(schema: str, names: list[str], data: ExampleArgs) -> Columns | None:
    _, required, optional = SCHEMAS[schema]
    named = dict(data.columns or {})
    if data.text_column != "text":
        named["text"] = data.text_column
    if not set(named) <= {*required, *optional}:
        return None
    columns: Columns = {}
    for role, wanted in named.items():
        found = [find_column(names, str(name)) for name in (wanted if isinstance(wanted, list) else [wanted])]
        if not found or None in found:
            return None
        columns[role] = found if isinstance(wanted, list) else found[0]
    for role in (role for role in (*required, *optional) if role not in named):
        unused = [name for name in names if name not in columns.values()]
        aliases = (find_column(unused, name) for name in _COLUMN_ALIASES.get(role, (role,)))
        if column := next(filter(None, aliases), None):
            columns[role] = column
        elif role == "options" and (option_columns := _find_option_columns(unused)):
            columns[role] = option_columns
    return columns if set(required) <= set(columns) else None


def _find_option_columns(names: list[str]) -> list[str] | None:
    for pattern in _OPTION_COLUMNS:
        found = list(itertools.takewhile(bool, (find_column(names, pattern.format(x)) for x in LETTERS)))
        if len(found) > 1:
            return found  # type: ignore[return-value]
    return None


def _parse_example(schema: str, record: Record, columns: Columns) -> Example:
    required = SCHEMAS[schema].required
    texts = {role: record.text(name, role in required) for role, name in columns.items() if role != "messages"}
    if schema == "chat":
        system = [Turn("system", texts["system"])] if texts.get("system") else []
        return Chat(system + list(_parse_turns(record, columns["messages"])))
    return {"instruction": Instruction, "completion": Completion, "text": Text}[schema](**texts)


def _parse_turns(record: Record, column: str) -> Iterator[Turn]:
    messages = _parse_structured(record, column)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise record.error(f'{column!r} must be a list of messages such as {{"role": "user", "content": "..."}}.')
    for message in (Record(record.where, fields) for fields in messages):
        speaker = message.text("from" if find_column(message.fields, "from") else "role")
        if normalize_name(speaker) not in _ROLES:
            raise record.error(f"the role {speaker[:40]!r} is not one of {', '.join(_ROLES)}.")
        if message.value("tool_calls", required=False):
            raise record.error("a message has tool_calls, which would be lost. Write them into its content.")
        content = message.value("value" if find_column(message.fields, "value") else "content")
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(Record(record.where, part).text("text") for part in content)
        yield Turn(_ROLES[normalize_name(speaker)], message.as_text(content, "content"))


def _parse_options(record: Record, columns: str | list[str]) -> list[str]:
    if isinstance(columns, list):
        options: Any = [record.value(column) for column in columns]
    else:
        options = _parse_structured(record, columns)
        is_objects = isinstance(options, list) and all(isinstance(each, dict) for each in options)
        if is_objects and all(set(each) == {"key", "value"} for each in options):
            options = {each["key"]: each["value"] for each in options}
        if isinstance(options, dict):
            by_letter = {str(key).strip().upper(): text for key, text in options.items()}
            if sorted(by_letter) != list(LETTERS[: len(options)]):
                raise record.error(f"the options are called {format_names(by_letter)}, and must be A, B, C and so on.")
            options = [by_letter[letter] for letter in sorted(by_letter)]
        if not isinstance(options, list):
            raise record.error(f"{columns!r} must be a list of options, or a mapping from letters to them.")
    texts = [record.as_text(option, "an option").strip() for option in options]
    while texts and not texts[-1]:  # a question with fewer options than the table has columns
        texts.pop()
    if "" in texts:
        raise record.error(f"option {LETTERS[min(texts.index(''), 25)]} is empty.")
    if not 2 <= len(texts) <= len(LETTERS):
        raise record.error(f"a question needs from 2 to {len(LETTERS)} options, and this has {len(texts)}.")
    return texts


def _parse_structured(record: Record, column: str) -> Any:
    """Parses a cell that stores a list or mapping as JSON, or as the Python literal that pandas writes."""
    value = record.value(column)
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value
