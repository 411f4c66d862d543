"""Finds the replies in a rendered chat, gives each its context at inference, and checks that no text is lost.

The template is asked twice for each reply: for the chat before it with the generation prompt, and for the chat up to
its end. A chat stays one sequence for as long as each context continues the text so far.

That would take quadratic time. So in a long chat the template sees only the opening and the latest turns, and each
sequence is then checked against one rendering of all its turns.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optimist.data.finetune.chat_template import ChatTemplate, Form, TemplateError
from optimist.data.finetune.conversation import Conversation, Message, Segment
from optimist.data.finetune.lost_text import (
    NAME,
    PARAMETERS,
    LostTextError,
    Piece,
    appears,
    pieces_of_message,
    pieces_of_tool,
    stand_in,
)

_MARK = "OptimistMark"
_MAX_CHECKED_FORMS = 4096
_WINDOW = 24  # messages
_MAX_MISSING = 32
_ONLY_WARNED_OF = (NAME, PARAMETERS, "a reply's reasoning", "a reply's text")  # templates do strip earlier replies
_CUT_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")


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
            rendered = _render_in_form(template, chat, form, is_too_long)
            lost, warnings = _check_form(template, stand_in(chat), form)
            if lost:
                raise LostTextError(lost)
            unknown = [name for name in chat.template_variables or () if name not in template.all_sources]
            warnings = [
                *warnings,
                *(f"the chat template has no variable {name[:40]!r}, set in {{}}" for name in unknown),
            ]
            return rendered._replace(warnings=rendered.warnings + warnings)
        except TemplateError as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, LostTextError)), errors[0])


def _check_form(template: ChatTemplate, chat: Conversation, form: Form) -> tuple[str | None, list[str]]:
    """What the template loses of a stand-in, and the warnings about what else it leaves out."""
    key = repr((chat, form))
    if key not in template.checked:
        if len(template.checked) >= _MAX_CHECKED_FORMS:
            template.checked.clear()
        try:
            warnings = _render_in_form(template, chat, form, lambda _: False).warnings
            template.checked[key] = None, [warning for warning in warnings if "leaves out" in warning]
        except TemplateError as error:  # a template may also need something of the real text
            template.checked[key] = getattr(error, "kind", None), []
    return template.checked[key]


class _Turn(NamedTuple):
    """A reply as it is rendered, after all that comes before it."""

    context: str
    reply: str
    prompt: str
    """What the model sees at inference. It is the context, unless the template renders a whole chat otherwise."""

    @property
    def text(self) -> str:
        return self.context + self.reply


class _NeedsAllTurnsError(Exception):
    """The template renders a turn by what is far before it, as one that numbers its rounds does."""


def _render_in_form(
    template: ChatTemplate, chat: Conversation, form: Form, is_too_long: Callable[[str], bool]
) -> RenderedChat:
    try:
        return _segments(chat, _turns(template, chat, form, _WINDOW), is_too_long)
    except (_NeedsAllTurnsError, TemplateError):
        if len(chat.messages) <= _WINDOW:
            raise
    return _segments(chat, _turns(template, chat, form, len(chat.messages)), is_too_long)


def _turns(template: ChatTemplate, chat: Conversation, form: Form, window: int) -> Iterator[tuple[_Turn, int | None]]:
    """Each target's turn, and where in its context the last one ends. That is None if it starts a new sequence."""
    spelled, variables = template.spell(chat, form)
    targets = [index for index in range(len(spelled)) if is_target(chat.messages, index)]
    opening = next((index for index, message in enumerate(chat.messages) if index and message.role == "assistant"), 0)

    def render(index: int, first: int = opening) -> _Turn:
        """Without the messages from the opening's end up to `first`."""
        messages = spelled[:opening] + spelled[first : index + 1]
        prompt = template.render(messages[:-1], True, **variables)
        whole = template.render(messages, False, **variables)
        if whole.startswith(prompt):
            context, reply = prompt, whole[len(prompt) :]
        else:
            context, reply = _divide(template, messages, variables, prompt, whole)
        return _Turn(context, _with_end_marker(template, reply, chat.messages[index]), prompt)

    def check_sequence() -> None:
        if first != opening and render(last).text != "".join(parts):
            raise _NeedsAllTurnsError

    parts: list[str] = []  # of the current sequence
    first = last = opening
    text = ""  # up to the last reply, as it is rendered from `first` on
    for index in targets:
        if parts and index - first > window and len(parts) > 1:
            first = last
            text = render(last, first).text
        turn = render(index, first)
        if first != opening and not turn.context.startswith(text):
            check_sequence()
            first, text = opening, "".join(parts)
            turn = render(index)
        start = len(text) if parts and turn.context.startswith(text) else None
        if start is None:
            parts.clear()
        parts.append(turn.text[start:])
        last, text = index, turn.text
        if index == targets[-1]:
            check_sequence()
        yield turn, start


def _segments(
    chat: Conversation, turns: Iterator[tuple[_Turn, int | None]], is_too_long: Callable[[str], bool]
) -> RenderedChat:
    sequences: list[list[Segment]] = []
    warnings = []
    is_cut = False
    # The texts of the turns that are only context: those since the last reply, and those that no context has shown.
    new = [piece for tool in chat.tools for piece in pieces_of_tool(tool)]
    missing: list[Piece] = []
    for index, message in enumerate(chat.messages):
        if not is_target(chat.messages, index):
            new += pieces_of_message(message)
            continue
        (context, reply, prompt), start = next(turns)
        is_cut = bool(sequences) and start is None and is_too_long(prompt)
        if is_cut:
            break
        opened = prompt[len(context) :].strip()
        if opened:
            warnings.append(
                f"the template starts a reply in {{}} without its generation prompt's {opened[:60]!r} | "
                "Those replies are trained as the template renders the whole chat."
            )
        for kind, piece in pieces_of_message(message):
            if kind == NAME:
                new.append((kind, piece))
            elif not appears(piece, reply) and not _starts_in(context, piece, reply):
                raise LostTextError(kind, piece)
        missing = [(kind, piece) for kind, piece in dict.fromkeys(missing + new) if not appears(piece, context)]
        missing = sorted(missing, key=lambda piece: piece[0] in _ONLY_WARNED_OF)[:_MAX_MISSING]
        new = []
        if start is None:
            sequences.append([])
        starts_with_content = context == prompt and reply[:1] == message.content[:1]
        sequences[-1] += [Segment(context[start:], False), Segment(reply, True, starts_with_content)]

    for kind, piece in missing:
        if kind not in _ONLY_WARNED_OF:
            raise LostTextError(kind, piece)
        where = "" if kind in (NAME, PARAMETERS) else ", where that reply is only context"
        warnings.append(f"the chat template leaves out {kind} in {{}}{where}")
    return RenderedChat(sequences, warnings, is_cut)


def _starts_in(context: str, piece: str, reply: str) -> bool:
    """Whether the generation prompt supplies the piece's start, such as an opening tag, and the reply the rest."""
    return any(context.endswith(piece[:end]) and appears(piece[end:], reply) for end in range(1, min(len(piece), 40)))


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
