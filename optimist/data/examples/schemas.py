"""Tells what a file of examples holds from its columns, and reads it into one of five shapes."""

import ast
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from args import ExampleArgs, UsageError
from optimist import console
from optimist.data.examples import multiple_choice as questions
from optimist.data.examples.multiple_choice import Question
from optimist.data.readers import read_records, read_text
from optimist.data.readers.csv import Wanted
from optimist.data.readers.record import Record, find_column, folded, listed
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
"""The file's column for each role. `options` may have a list of them."""

# In the order of preference: each shape's name in messages, the roles that it needs, and those that it may have.
SHAPES = {
    "chat": ("chats", ("messages",), ("system",)),
    "choice": ("multiple choice", ("question", "options", "answer"), ()),
    "instruction": ("instructions", ("instruction", "output"), ("input", "system")),
    "completion": ("prompts and completions", ("prompt", "completion"), ()),
    "text": ("plain text", ("text",), ()),
}
_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "options": ("options", "choices"),
    "answer": ("answer_idx", "cop", "answer"),
    "instruction": ("instruction", "question", "input"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "completion": ("completion", "response"),
}
_PARTS_OF_A_PROMPT = ("prompt", "system", "instruction", "input", "context", "passage")
_OPTION_COLUMNS = ("op{}", "{}", "option_{}", "choice_{}")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_SPEAKERS |= {role: role for role in ("system", "user", "assistant", "tool")}


@dataclass(frozen=True)
class ExampleFile:
    shape: str
    columns: Columns
    examples: list[tuple[str, Example]]
    """Each with its file and line."""

    def description(self) -> str:
        names = [name for found in self.columns.values() for name in (found if isinstance(found, list) else [found])]
        return SHAPES[self.shape][0] + (f" in {', '.join(names)}" if names else "")


def read_examples(source: SourceFile, data: ExampleArgs) -> ExampleFile:
    if source.format == "text":
        return _read_text_file(source, data)
    shapes = SHAPES if data.shape == "auto" else {data.shape: SHAPES[data.shape]}
    advice = (
        f"Examples have {'; or '.join(' and '.join(needed) for _, needed, _ in shapes.values())}. "
        "Name your own columns as in --data.columns.instruction NAME --data.columns.output NAME."
    )
    implied = questions.implied_header if "choice" in shapes else Wanted._field_defaults["implied_header"]
    records = read_records(source, Wanted(lambda names: _detect(names, data) is not None, advice, implied))
    if (first := next(records, None)) is None:
        raise UsageError(f"there are no examples in {source.path}.")
    if (found := _detect(list(first.fields), data)) is None:
        raise first.error(f"the columns are {listed(first.fields)}. {advice}")
    shape, columns = found
    for name in (name for name in first.fields if folded(name) in _PARTS_OF_A_PROMPT and name not in columns.values()):
        console.warn(f"{source.path} is read as {SHAPES[shape][0]}, without its column {name!r}. See data.columns.")
    every = list(itertools.chain([first], records))
    if shape == "choice":
        parts = [(record, record.text(columns["question"]), _options(record, columns["options"])) for record in every]
        examples: list[Any] = questions.with_answers(parts, columns["answer"], data.answer_form)
    else:
        # An optional column may be missing from the first rows.
        columns = _columns_of(shape, list({name: None for record in every for name in record.fields}), data) or columns
        examples = [_example(shape, record, columns) for record in every]
    return ExampleFile(shape, columns, [(record.where, each) for record, each in zip(every, examples, strict=True)])


def _read_text_file(source: SourceFile, data: ExampleArgs) -> ExampleFile:
    text = "".join(read_text(source))
    if data.shape == "choice" or (data.shape == "auto" and questions.starts_with_a_record(text)):
        return ExampleFile("choice", {}, list(questions.read_text_records(text, source.path)))
    if data.shape not in ("auto", "text"):
        raise UsageError(f"data.shape is {data.shape}, but {source.path} is a text file. See --data.format.")
    return ExampleFile("text", {}, [(str(source.path), Text(text))])


def _detect(names: list[str], data: ExampleArgs) -> tuple[str, Columns] | None:
    for shape in SHAPES if data.shape == "auto" else [data.shape]:
        if columns := _columns_of(shape, names, data):
            return shape, columns
    return None


def _columns_of(shape: str, names: list[str], data: ExampleArgs) -> Columns | None:
    _, needed, optional = SHAPES[shape]
    named = (data.columns or {}) | ({"text": data.text_column} if data.text_column != "text" else {})
    if not set(named) <= {*needed, *optional}:
        return None
    columns: Columns = {}
    for role, wanted in named.items():
        found = [find_column(names, str(name)) for name in (wanted if isinstance(wanted, list) else [wanted])]
        if not found or None in found:
            return None
        columns[role] = found if isinstance(wanted, list) else found[0]
    for role in (role for role in (*needed, *optional) if role not in named):
        free = [name for name in names if name not in columns.values()]
        usual = (find_column(free, name) for name in _USUAL_NAMES.get(role, (role,)))
        if column := next(filter(None, usual), None) or (role == "options" and _option_columns(free)):
            columns[role] = column
    return columns if set(needed) <= set(columns) else None


def _option_columns(names: list[str]) -> list[str] | None:
    for pattern in _OPTION_COLUMNS:
        found = list(itertools.takewhile(bool, (find_column(names, pattern.format(x)) for x in questions.LETTERS)))
        if len(found) > 1:
            return found  # type: ignore[return-value]
    return None


def _example(shape: str, record: Record, columns: Columns) -> Example:
    _, needed, _ = SHAPES[shape]
    texts = {role: record.text(name, role in needed) for role, name in columns.items() if role != "messages"}
    if shape == "chat":
        system = [Turn("system", texts["system"])] if texts.get("system") else []
        return Chat(system + list(_turns(record, columns["messages"])))
    return {"instruction": Instruction, "completion": Completion, "text": Text}[shape](**texts)


def _turns(record: Record, column: str) -> Iterator[Turn]:
    messages = _structure(record, column)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise record.error(f'{column!r} must be a list of messages such as {{"role": "user", "content": "..."}}.')
    for message in (Record(record.where, fields) for fields in messages):
        speaker = message.text("from" if find_column(message.fields, "from") else "role")
        if folded(speaker) not in _SPEAKERS:
            raise record.error(f"the role {speaker[:40]!r} is none of {', '.join(_SPEAKERS)}.")
        if message.value("tool_calls", required=False):
            raise record.error("a message has tool_calls, which would be lost. Write them into its content.")
        content = message.value("value" if find_column(message.fields, "value") else "content")
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(Record(record.where, part).text("text") for part in content)
        yield Turn(_SPEAKERS[folded(speaker)], message.as_text(content, "content"))


def _options(record: Record, columns: str | list[str]) -> list[str]:
    if isinstance(columns, list):
        options: Any = [record.value(column) for column in columns]
    else:
        options = _structure(record, columns)
        if isinstance(options, list) and all(
            isinstance(each, dict) and set(each) == {"key", "value"} for each in options
        ):
            options = {each["key"]: each["value"] for each in options}
        if isinstance(options, dict):
            by_letter = {str(key).strip().upper(): text for key, text in options.items()}
            if sorted(by_letter) != list(questions.LETTERS[: len(options)]):
                raise record.error(f"the options are called {listed(by_letter)}, and must be A, B, C and so on.")
            options = [by_letter[letter] for letter in sorted(by_letter)]
        if not isinstance(options, list):
            raise record.error(f"{columns!r} must be a list of options, or a mapping from letters to them.")
    texts = [record.as_text(option, "an option").strip() for option in options]
    while texts and not texts[-1]:  # a question with fewer options than the table has columns
        texts.pop()
    if "" in texts:
        raise record.error(f"option {questions.LETTERS[min(texts.index(''), 25)]} is empty.")
    if not 2 <= len(texts) <= len(questions.LETTERS):
        raise record.error(f"a question needs from 2 to {len(questions.LETTERS)} options, and this has {len(texts)}.")
    return texts


def _structure(record: Record, column: str) -> Any:
    """In a table, a list or a mapping is a cell of JSON, or of Python's notation as pandas writes it."""
    value = record.value(column)
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value
