"""Reads a file of examples as prompts to reply to. A row needs no reply, and any that it has is left out."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from args import ExampleArgs, UsageError
from optimist.data.finetune.conversation import Conversation
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.reading import RawExample, read_examples
from optimist.data.finetune.report import Report
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.sources import SourceFile

_REPLY_ROLES = ("output", "completion", "answer", "reasoning")


class PromptRow(NamedTuple):
    """`columns` are the row's own. It has `ids` and the `template` that made them, or else an `error`."""

    where: str
    columns: dict[str, Any]
    ids: list[int]
    template: PromptTemplate | None
    error: str = ""
    conversation: Conversation | None = None


def read_prompts(
    sources: list[SourceFile], encoder: ExampleEncoder, report: Report, tools: Sequence[dict[str, Any]] = ()
) -> Iterator[PromptRow]:
    for source in sources:
        for raw in read_rows(source, encoder.data, encoder.tokenizer.end_of_text_markers):
            columns = raw.original if raw.parser else {"text": raw.value.messages[0].content}
            try:
                conversation = _before_the_reply(raw, report)
                conversation = conversation._replace(kind="chat", tools=tuple(tools)) if tools else conversation
                template, ids = encoder.encode_prompt(conversation, raw.where, report)
                yield PromptRow(raw.where, columns, ids, template, conversation=conversation)
            except UsageError as error:
                yield PromptRow(raw.where, columns, [], None, str(error).removeprefix(f"{raw.where}: "))


def read_rows(source: SourceFile, data: ExampleArgs, markers: list[str]) -> Iterator[RawExample]:
    columns = {role: column for role, column in (data.columns or {}).items() if role not in _REPLY_ROLES}
    return read_examples(source, dataclasses.replace(data, columns=columns or None), None, markers, has_replies=False)


def _before_the_reply(raw: RawExample, report: Report) -> Conversation:
    if raw.parser:
        blanks = {column: "" for role, column in raw.parser.columns.items() if role in _REPLY_ROLES}
        raw = raw._replace(value=raw.value | blanks)
    conversation = raw.parse(report)
    messages = conversation.messages
    if conversation.kind != "text" and messages and messages[-1].role == "assistant":
        messages = messages[: -(conversation.chosen_turns or 1)]
    if all(message.is_empty for message in messages):
        raise UsageError("the row has no prompt.")
    return conversation._replace(messages=messages, rejected=(), chosen_turns=0)
