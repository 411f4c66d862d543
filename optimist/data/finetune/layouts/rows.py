"""Rows as public data sets distribute them. An adapter returns its rows in a standard schema, and None for others."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from args import ExampleArgs
from optimist.data.finetune import schemas
from optimist.data.finetune.messages import are_messages, role_of
from optimist.data.finetune.row import has_column, parse_cell
from optimist.data.readers.record import Record, find_column

Fields = dict[str, Any]

_SIDES = ("chosen", "rejected")
_CHATS = ("messages", "conversations")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_XLAM_COLUMNS = {"query", "answers", "tools"}
_ULTRACHAT_COLUMNS = {"id", "data"}
_ULTRAFEEDBACK_COLUMNS = {"instruction", "models", "completions"}
_TRUTHFULQA_COLUMNS = ("correct_answers", "incorrect_answers")  # in UltraFeedback, for its raters


def adapt_row(record: Record, data: ExampleArgs) -> Record:
    """An adapter does not apply if it would take away a column that the user has named."""
    spelled = Record(record.where, dict(zip(_usual_names(tuple(record.fields)), record.fields.values(), strict=True)))
    for adapter in _ADAPTERS:
        keeps_text = adapter is _transcripts and data.prompt_style not in ("auto", "chat")
        fields = None if keeps_text else adapter(spelled)
        if fields is None:
            continue
        named = filter(None, schemas.flatten(schemas.named_columns(data)))
        if all(has_column(fields, str(column)) for column in named):
            record = spelled = Record(record.where, fields, record.original or record.fields)
    return record


def is_known_header(names: Iterable[str]) -> bool:
    columns = set(_usual_names(tuple(names)))
    return columns >= _XLAM_COLUMNS or columns >= _ULTRAFEEDBACK_COLUMNS or columns == _ULTRACHAT_COLUMNS


@functools.lru_cache(64)
def _usual_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """A spreadsheet's header may have capitals and spaces."""
    known = (*_SIDES, *_CHATS, *_XLAM_COLUMNS, *_ULTRACHAT_COLUMNS, *_ULTRAFEEDBACK_COLUMNS, *_MASK_COLUMNS)
    usual = {find_column(names, name): name for name in (*known, *_TRUTHFULQA_COLUMNS, "prompt", "toolConfig")}
    return tuple(usual.get(name, name) for name in names)


def _sides_as_rows(record: Record) -> Fields | None:
    """Each side of a pair is a whole row, such as {"messages": [...], "tools": [...]}."""
    sides = [parse_cell(record.fields.get(side), record) for side in _SIDES]
    key = next((key for key in _CHATS if all(isinstance(side, dict) and key in side for side in sides)), None)
    if key is None or not all(are_messages(side[key]) for side in sides):
        return None
    shared = _without(sides[0], key)
    return shared | record.fields | {name: side[key] for name, side in zip(_SIDES, sides, strict=True)}


def _transcripts(record: Record) -> Fields | None:
    """hh-rlhf's: "Human: ... Assistant: ..." on each side, or as the prompt before the two replies."""
    fields = record.fields
    prompt, sides = fields.get("prompt") or "", [fields.get(side) for side in _SIDES]
    if not all(isinstance(text, str) for text in (prompt, *sides)):
        return None
    texts = [side if side.startswith(prompt) else prompt + side for side in map(str, sides)]
    chats = [_turns(text) for text in texts]
    if not all(chats):
        return None
    return _without(fields, "prompt") | dict(zip(_SIDES, chats, strict=True))


def _turns(transcript: str) -> list[Fields] | None:
    before, *parts = _SPEAKER.split(transcript)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    turns: list[Fields] = []
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        if turns and turns[-1]["role"] == speaker:  # the reply itself has the label
            turns[-1]["content"] += f"\n\n{speaker}: {text.strip()}"
        else:
            turns.append({"role": speaker, "content": text.strip()})
    return turns


def _ultrachat(record: Record) -> Fields | None:
    """The original release: `data` has the user's and the assistant's turns in alternation."""
    if record.fields.keys() != _ULTRACHAT_COLUMNS:
        return None
    turns = parse_cell(record.fields["data"], record)
    if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns):
        return None
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return _without(record.fields, "data") | {"messages": messages}


def _ultrafeedback(record: Record) -> Fields | None:
    """The original release: several scored `completions`. The best is chosen, and the worst is rejected."""
    if not record.fields.keys() >= _ULTRAFEEDBACK_COLUMNS:
        return None
    completions = parse_cell(record.fields["completions"], record)
    if not isinstance(completions, list) or not all(isinstance(c, dict) and "response" in c for c in completions):
        return None
    # The mean of four ratings, which its authors added when many overall scores turned out to be wrong.
    keys = ("fine-grained_score", "overall_score")
    key = next((key for key in keys if all(isinstance(each.get(key), int | float) for each in completions)), None)
    if key is None:
        raise record.error(f"each of the completions needs a number as its {' or '.join(keys)}.")
    ranked = [each["response"] for each in sorted(completions, key=lambda each: -each[key])] or [""]
    rest = _without(record.fields, "completions", "models", *_TRUTHFULQA_COLUMNS)
    return rest | {"chosen": ranked[0], "rejected": ranked[-1]}


def _xlam(record: Record) -> Fields | None:
    """A `query`, and as its `answers` a list of calls."""
    fields = record.fields
    if not fields.keys() >= _XLAM_COLUMNS:
        return None
    calls, tools = (parse_cell(fields[name], record) for name in ("answers", "tools"))
    if not all(isinstance(each, list) and all(isinstance(item, dict) for item in each) for each in (calls, tools)):
        return None
    messages = [{"role": "user", "content": fields["query"]}, {"role": "assistant", "tool_calls": calls}]
    return _without(fields, *_XLAM_COLUMNS) | {"messages": messages, "tools": list(map(_with_json_schema, tools))}


def _with_json_schema(tool: Fields) -> Fields:
    """xLAM lists the parameters alone, with Python's names for their types."""
    parameters = tool.get("parameters") or {}
    if not isinstance(parameters, dict) or not all(isinstance(each, dict) for each in parameters.values()):
        return tool
    names = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
    names |= dict.fromkeys(("list", "tuple", "set"), "array")
    properties, required = {}, []
    for name, parameter in parameters.items():
        stated = str(parameter.get("type", "")).lower()
        properties[name] = parameter | {"type": names.get(re.split(r"\W", stated)[0], stated or "string")}
        if "optional" not in stated and "default" not in parameter:
            required.append(name)
    schema = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": tool | {"parameters": schema}}


def _bedrock_tools(record: Record) -> Fields | None:
    config = parse_cell(record.fields.get("toolConfig"), record)
    if not isinstance(config, dict) or "tools" in record.fields:
        return None
    return _without(record.fields, "toolConfig") | {"tools": config.get("tools")}


def _masks_in_a_column(record: Record) -> Fields | None:
    """A list beside the messages, with a 0 or a 1 for each of them, or for each reply."""
    fields = record.fields
    column = next((name for name in _MASK_COLUMNS if fields.get(name) is not None), None)
    chat = column and next((name for name in _CHATS if name in fields), None)
    if not (column and chat):
        return None
    masks, messages = parse_cell(fields[column], record), parse_cell(fields[chat], record)
    if not (isinstance(masks, list) and isinstance(messages, list) and all(map(are_messages, messages))):
        return None
    replies = [index for index, message in enumerate(messages) if role_of(message) == "assistant"]
    if len(masks) not in (len(messages), len(replies)):
        raise record.error(f"{column!r} has {len(masks)} values, and needs one for each message or for each reply.")
    by_index = dict(zip(replies if len(masks) == len(replies) else range(len(messages)), masks, strict=True))
    marked = [message | {"loss_mask": by_index.get(index)} for index, message in enumerate(messages)]
    return _without(fields, column) | {chat: marked}


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


_MASK_COLUMNS = ("loss_mask", "loss_masks", "loss_weight", "loss_weights", "weights", "weight", "mask", "train_mask")
_ADAPTERS: tuple[Callable[[Record], Fields | None], ...] = (
    _sides_as_rows,
    _transcripts,
    _ultrachat,
    _ultrafeedback,
    _xlam,
    _bedrock_tools,
    _masks_in_a_column,
)
