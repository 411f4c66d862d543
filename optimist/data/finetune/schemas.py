"""Detects a file's schema from its column names, and gives each column its role."""

import itertools
import re
from typing import Any, NamedTuple

from args import ExampleArgs
from optimist.data.finetune.multiple_choice import LETTERS
from optimist.data.finetune.row import has_column, roots_of
from optimist.data.readers.record import find_column, normalize_name

Columns = dict[str, Any]
"""Maps each role to a column of the file. `options` may map to a list of columns."""


class Schema(NamedTuple):
    description: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_CONTEXT = ("system", "history", "tools", "chat_template_kwargs", "train")
SCHEMAS = {  # in order of preference
    "preference": Schema(
        "preference pairs", ("chosen", "rejected"), ("messages", "prompt", "instruction", "input", *_CONTEXT)
    ),
    "chat": Schema("chats", ("messages",), ("completion", *_CONTEXT)),
    "choice": Schema("multiple choice", ("question", "options", "answer"), ("input",)),
    "instruction": Schema("instructions", ("instruction", "output"), ("input", "reasoning", *_CONTEXT)),
    "completion": Schema("prompts and completions", ("prompt", "completion"), ("reasoning", *_CONTEXT)),
    "text": Schema("plain text", ("text",)),
}
_ALIASES = {
    "messages": ("messages", "conversations", "conversation", "contents", "input.messages"),
    "question": (
        "question.stem",
        "question",
        "question_stem",
        "ctx",
        "instruction",
        "prompt",
        "query",
        "goal",
        "sentence",
    ),
    "options": ("options", "choices", "question.choices", "endings"),
    "answer": (
        "answer_idx",
        "cop",
        "answer",
        "answerKey",
        "answer_key",
        "answer_index",
        "correct_answer",
        "label",
        "gold",
    ),
    "instruction": ("instruction", "question", "input"),
    "input": ("input", "context", "passage", "article", "paragraph"),
    "output": ("output", "response", "answer"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction"),
    "history": ("history", "chat_history"),
    "tools": ("tools", "functions", "input.tools"),
    "completion": ("completion", "response"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output"),
    "train": ("kto_tag", "train", "label", "is_correct", "correct", "weight"),
    "reasoning": (),  # a column of that name may be an annotator's, so it is read only on request
}
_OPTION_COLUMN = re.compile(r"(op|opt|option|choice|answer|ending|sol|)_?([a-z]|\d{1,2})")
_NUMBERINGS = (LETTERS.lower(), [str(number) for number in range(26)], [str(number) for number in range(1, 27)])


def column_names(fields: dict[str, Any]) -> tuple[str, ...]:
    """With those that ARC and OpenAI nest, and without a `chosen` that holds no reply."""
    names = list(fields)
    for name, value in fields.items():
        if isinstance(value, dict) and normalize_name(name) in ("question", "input"):
            names += (f"{name}.{key}" for key in value)
        elif not isinstance(value, str | list | dict) and normalize_name(name) in _ALIASES["chosen"]:
            names.remove(name)
    return tuple(names)


def candidate_schemas(data: ExampleArgs) -> list[str]:
    return list(SCHEMAS) if data.shape == "auto" else [data.shape]


def named_columns(data: ExampleArgs) -> Columns:
    """The user's. An empty name means that no column has the role."""
    return {**(data.columns or {}), **({} if data.text_column == "text" else {"text": data.text_column})}


def detect_schema(names: tuple[str, ...], data: ExampleArgs) -> tuple[str, Columns] | None:
    """The first schema that the names fit, with the columns of its required roles and of those that the user named."""
    given = named_columns(data)
    named = {role: column for role, column in given.items() if column}
    if not all(has_column(names, str(column)) for column in flatten(named)):
        return None
    for schema in candidate_schemas(data):
        _, required, optional = SCHEMAS[schema]
        if set(named) <= {*required, *optional}:
            columns = with_roles(named, [role for role in required if role not in given], names)
            if set(required) <= set(columns):
                return schema, columns
    return None


def with_optional_roles(schema: str, columns: Columns, names: tuple[str, ...], data: ExampleArgs) -> Columns:
    given = named_columns(data)
    return with_roles(columns, [role for role in SCHEMAS[schema].optional if role not in given], names)


def declined_columns(names: tuple[str, ...], data: ExampleArgs) -> list[str]:
    """Those that would have a role, had the user not left that role unread."""
    return flatten(with_roles({}, [role for role, column in named_columns(data).items() if not column], names))


def with_roles(columns: Columns, roles: list[str], names: tuple[str, ...]) -> Columns:
    columns = dict(columns)
    for role in roles:
        taken = {normalize_name(root) for name in flatten(columns) for root in roots_of(str(name))}
        unused = [name for name in names if normalize_name(name) not in taken]
        aliases = _ALIASES.get(role, (role,))
        found: str | list[str] | None = next(filter(None, (find_column(unused, name) for name in aliases)), None)
        if not found and role == "options":
            found = _find_option_columns(unused)
        if found:
            columns[role] = found
    return columns


def flatten(columns: Columns) -> list[Any]:
    return [name for found in columns.values() for name in (found if isinstance(found, list) else [found])]


def option_labels(columns: list[str]) -> list[str] | None:
    """The numbers in names such as option1 and option2, by which an answer may name them."""
    matches = [re.search(r"\d+$", str(column)) for column in columns]
    return [match[0] for match in matches if match] if all(matches) and "." not in str(columns[0]) else None


def _find_option_columns(names: list[str]) -> list[str] | None:
    by_prefix: dict[str, dict[str, str]] = {}
    has_answer = find_column(names, "answer") is not None  # then answer1 and answer2 are further answers
    for name in names:
        if has_answer and normalize_name(name).startswith("answer"):
            continue
        match = _OPTION_COLUMN.fullmatch(normalize_name(name))
        if match and (match[1] or match[2].isalpha()):
            by_prefix.setdefault(match[1], {})[match[2]] = name
    for by_suffix, numbering in itertools.product(by_prefix.values(), _NUMBERINGS):
        found = [by_suffix[suffix] for suffix in itertools.takewhile(by_suffix.__contains__, numbering)]
        if len(found) > 1:
            return found
    return None
