"""Finds the replies in a rendered chat, gives each its context at inference, and checks that no text is lost.

The template is asked twice for each reply: for the chat before it with the generation prompt, and for the chat up to
its end. A chat stays one sequence for as long as each context continues the text so far.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optimist.data.examples.chat_template import ADVICE, ChatTemplate, Form, TemplateError
from optimist.data.examples.conversation import Conversation, Message, Segment, strings_in

_MARK = "OptimistMark"
_NAME = "a speaker's name"
_CUT_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
# Templates rewrite think tags, and switches such as /no_think, in their own way.
_TAG_OR_SWITCH = re.compile(r"</?[\w|]+>|(?<!\S)/\w+")


class _LostTextError(TemplateError):
    pass


class RenderedChat(NamedTuple):
    sequences: list[list[Segment]]
    warnings: list[str]
    is_cut: bool = False
    """Whether later replies were left out, because their context alone is too long."""


def is_target(messages: tuple[Message, ...], index: int) -> bool:
    return index > 0 and messages[index].trained and not messages[index].is_empty


def render_chat(template: ChatTemplate, chat: Conversation, is_too_long: Callable[[str], bool]) -> RenderedChat:
    """In the first form for which the template neither fails nor loses text."""
    errors = []
    for form in template.forms(chat):
        try:
            return _render_in_form(template, chat, form, is_too_long)
        except TemplateError as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, _LostTextError)), errors[0])


def _render_in_form(
    template: ChatTemplate, chat: Conversation, form: Form, is_too_long: Callable[[str], bool]
) -> RenderedChat:
    spelled, variables = template.spell(chat, form)
    sequences: list[list[Segment]] = []
    text, warnings, is_cut = "", [], False
    # The texts of the turns that are only context: those since the last reply, and those that no context has shown.
    new = [("the tools", piece) for tool in chat.tools for piece in _names_and_descriptions(tool)]
    missing: list[tuple[str, str]] = []
    for index, message in enumerate(chat.messages):
        if not is_target(chat.messages, index):
            new += _texts_of(message)
            continue
        prompt = template.render(spelled[:index], True, **variables)
        if is_cut := bool(sequences) and is_too_long(prompt):
            break
        whole = template.render(spelled[: index + 1], False, **variables)
        if whole.startswith(prompt):
            context, reply = prompt, whole[len(prompt) :]
        else:
            context, reply = _divide(template, spelled[: index + 1], variables, prompt, whole)
            if opened := prompt[len(context) :].strip():
                warnings.append(
                    f"the template starts a reply in {{}} without its generation prompt's {opened[:60]!r} | "
                    "Those replies are trained as the template renders the whole chat."
                )
        reply = _with_end_marker(template, reply, message)

        for kind, piece in _texts_of(message):
            if kind == _NAME:
                new.append((kind, piece))
            elif not _appears(piece, reply) and not _starts_in(context, piece, reply):
                raise _lost(kind, piece)
        missing, new = [(kind, piece) for kind, piece in missing + new if not _appears(piece, context)], []
        if not (sequences and context.startswith(text)):
            sequences.append([])
            text = ""
        starts_with_content = context == prompt and reply[:1] == message.content[:1]
        sequences[-1] += [Segment(context[len(text) :], False), Segment(reply, True, starts_with_content)]
        text = context + reply

    for kind, piece in missing:
        if kind == _NAME:
            warnings.append(f"the chat template leaves out {kind} in {{}}")
        elif kind in ("a reply's reasoning", "a reply's text"):  # templates do strip earlier replies
            warnings.append(f"the chat template leaves out {kind} in {{}}, where that reply is only context")
        else:
            raise _lost(kind, piece)
    return RenderedChat(sequences, warnings, is_cut)


def _lost(kind: str, piece: str) -> TemplateError:
    return _LostTextError(f"the model's chat template loses {kind}: {piece.strip()[:60]!r}. {ADVICE}")


def _starts_in(context: str, piece: str, reply: str) -> bool:
    """Whether the generation prompt supplies the piece's start, such as an opening tag, and the reply the rest."""
    return any(context.endswith(piece[:end]) and _appears(piece[end:], reply) for end in range(1, min(len(piece), 40)))


def _divide(
    template: ChatTemplate, messages: list[dict[str, Any]], variables: dict[str, Any], prompt: str, whole: str
) -> tuple[str, str]:
    """The context and the reply, where the whole chat does not continue the prompt.

    Up to the end of the last message before the reply, the context is the prompt's, which the model will see. From
    there on it is the whole chat's, and the reply starts where that leaves the generation prompt.
    """
    *earlier, last, reply = messages
    content = last["content"] or ""
    content = content + _MARK if isinstance(content, str) else [*content, {"type": "text", "text": _MARK}]
    marked = [*earlier, last | {"content": content}]
    prompt_tail = template.render(marked, True, **variables).rpartition(_MARK)[2]
    whole_tail = template.render([*marked, reply], False, **variables).rpartition(_MARK)[2]
    if not (prompt.endswith(prompt_tail) and whole.endswith(whole_tail)):
        prompt_tail, whole_tail = prompt, whole
    shared = os.path.commonprefix([prompt_tail, whole_tail])
    if len(shared) < len(prompt_tail):  # two tags may start alike
        shared = shared[:-40] + _CUT_TAG.sub("", shared[-40:])
    return prompt.removesuffix(prompt_tail) + shared, whole_tail[len(shared) :]


def _with_end_marker(template: ChatTemplate, reply: str, message: Message) -> str:
    marker, trailer = template.call_ending if message.tool_calls else template.reply_ending
    body = reply.removesuffix(trailer or "").rstrip()
    return body if body.endswith((marker, template.reply_ending.marker)) else body + marker


def _texts_of(message: Message) -> Iterator[tuple[str, str]]:
    """Each with what it is, for a message."""
    owner = {"assistant": "a reply", "tool": "a tool result"}.get(message.role, f"a {message.role} message")
    for piece in (*message.parts, message.input):
        yield f"{owner}'s text", piece
    if message.reasoning:
        yield f"{owner}'s reasoning", message.reasoning
    for call in message.tool_calls:
        yield from ((f"{owner}'s tool call", piece) for piece in (call.name, *strings_in(call.arguments)))
    if message.name and message.role != "tool":
        yield _NAME, message.name


def _names_and_descriptions(tool: dict[str, Any]) -> list[str]:
    """Templates abridge the rest of a schema, each in its own way."""
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return [function[key] for key in ("name", "description") if isinstance(function.get(key), str)] or [
        *strings_in(tool)
    ]


def _appears(piece: str, text: str) -> bool:
    """Whether its words do, in order. A template may trim, indent or quote them."""
    if piece.strip() in text or json.dumps(piece.strip())[1:-1] in text:
        return True
    position, text = 0, text.casefold()
    for word in (words := re.findall(r"\w+", _TAG_OR_SWITCH.sub(" ", piece).casefold())):
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return bool(words) or not _TAG_OR_SWITCH.sub("", piece).strip()
