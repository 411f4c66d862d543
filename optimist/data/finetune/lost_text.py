"""Finds the text of a conversation that a chat template leaves out."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from optimist.data.finetune.chat_template import ADVICE, TemplateError
from optimist.data.finetune.conversation import Conversation, Message, ToolCall, strings_in

NAME = "a speaker's name"
TOOLS = "the tools"
PARAMETERS = "the description of a tool's parameter"
_STAND_IN_MESSAGES = 24
_STAND_IN_TOOLS = 3
# Templates rewrite think tags, and switches such as /no_think, in their own way.
_TAG_OR_SWITCH = re.compile(r"</?[\w|]+>|(?<!\S)/\w+")

Piece = tuple[str, str]
"""What a text is, for a message, and the text."""


class LostTextError(TemplateError):
    def __init__(self, kind: str, text: str = "") -> None:
        quoted = f": {text.strip()[:60]!r}" if text else ""
        super().__init__(f"the model's chat template loses {kind}{quoted}. {ADVICE}")
        self.kind = kind


def pieces_of_message(message: Message) -> Iterator[Piece]:
    owner = {"assistant": "a reply", "tool": "a tool result"}.get(message.role, f"a {message.role} message")
    for text in (*message.parts, message.input):
        yield f"{owner}'s text", text
    if message.reasoning:
        yield f"{owner}'s reasoning", message.reasoning
    for call in message.tool_calls:
        yield from ((f"{owner}'s tool call", text) for text in (call.name, *strings_in(call.arguments)))
    if message.name and message.role != "tool":
        yield NAME, message.name


def pieces_of_tool(tool: dict[str, Any]) -> Iterator[Piece]:
    """Its name and descriptions. Templates spell the rest of a schema each in their own way."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    own = [function[key] for key in ("name", "description") if isinstance(function.get(key), str)]
    yield from ((TOOLS, text) for text in own or strings_in(tool))
    yield from ((PARAMETERS, text) for text in _descriptions(function.get("parameters")))


def appears(piece: str, text: str) -> bool:
    """Whether its words do, in order. A template may trim, indent or quote them."""
    if piece.strip() in text or json.dumps(piece.strip())[1:-1] in text:
        return True
    text = text.casefold()
    words = re.findall(r"\w+", _TAG_OR_SWITCH.sub(" ", piece).casefold())
    position = 0
    for word in words:
        position = text.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return bool(words) or not _TAG_OR_SWITCH.sub("", piece).strip()


def stand_in(chat: Conversation) -> Conversation:
    """A chat of the same form, in which each text is a word of its own.

    Real text can seem to be there because another message has the same words. Chats of one form share their stand-in.
    """
    words = (f"Optimist{number}x" for number in itertools.count())

    def replace(text: str) -> str:
        return next(words) if text and not text.isspace() else ""

    def replace_call(call: ToolCall) -> ToolCall:
        arguments = {"value": next(words)} if call.arguments else {}
        return ToolCall(next(words), arguments, call.id and "call00001", call.arguments_json and json.dumps(arguments))

    def replace_tool(tool: dict[str, Any]) -> dict[str, Any]:
        function = {"name": next(words), "description": next(words), "parameters": {"type": "object", "properties": {}}}
        return {"type": "function", "function": function} if "function" in tool else function

    messages = tuple(
        Message(
            each.role,
            tuple(map(replace, each.parts)),
            replace(each.input),
            replace(each.reasoning),
            tuple(map(replace_call, each.tool_calls)),
            each.tool_call_id and "call00001",
            replace(each.name),
            each.trained,
        )
        for each in chat.messages[:_STAND_IN_MESSAGES]
    )
    return Conversation(
        "chat", messages, tuple(map(replace_tool, chat.tools[:_STAND_IN_TOOLS])), chat.template_variables
    )


def _descriptions(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for value in schema:
            yield from _descriptions(value)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "description" and isinstance(value, str):
                yield value
            else:
                yield from _descriptions(value)
