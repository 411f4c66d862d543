"""A tokenizer's chat template, run by transformers. How it ends a reply and takes content is found by trying it."""

import datetime
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from args import UsageError
from optimist.data.finetune.conversation import Conversation, Message, ToolCall, reply, request
from optimist.data.tokenizer import Tokenizer

DEFAULT_DATE = "2025-01-01"
DEFAULT_CHAT_TEMPLATE = (
    r"{% for message in messages %}{{ message.role | capitalize }}{{ ':\n' + message.content }}"
    r"{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    r"{{ 'Assistant:\n' if add_generation_prompt }}"
)
ADVICE = "Choose another with --data.chat_template, such as chatml, which renders tools and reasoning."
_ASKED, _ANSWERED, _NEXT = "OptimistAsked", "OptimistAnswered", "OptimistNext"
_RESPONSE_TAGS = re.compile(r"\A\s*<tool_response>\n?|\n?</tool_response>\s*\Z")
_CALL = Message("assistant", ("",), tool_calls=(ToolCall("look_up", {"word": _ANSWERED}, "call00001"),))


class TemplateError(UsageError):
    pass


class Form(NamedTuple):
    """One way to spell a conversation for a template. Templates disagree about each of these."""

    parts: str = "never"
    """Whether content is a list of parts: never, always, or where there are several."""
    arguments_as_json: bool = False
    null_content: bool = False
    """For a message that has only tool calls."""
    wraps_tools: bool = False
    """Whether a bare definition goes under the key `function`."""


class Ending(NamedTuple):
    """How a reply ends.

    Attributes:
        marker: The token that ends it.
        trailer: What the template puts after that, or None if the marker is not the template's and must be added.
    """

    marker: str
    trailer: str | None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, date: str = DEFAULT_DATE) -> None:
        self.tokenizer = tokenizer
        self.date = datetime.datetime.fromisoformat(date)
        self.source = tokenizer.chat_template or with_bos(DEFAULT_CHAT_TEMPLATE, tokenizer)
        self.eos = tokenizer.backend.id_to_token(tokenizer.eos_id)
        bos = "" if tokenizer.bos_id is None else tokenizer.backend.id_to_token(tokenizer.bos_id)
        others = {name: tokenizer.special_token(name) or "" for name in ("pad_token", "unk_token")}
        self.special_tokens = {"bos_token": bos, "eos_token": self.eos, **others}
        self.all_sources = "".join([self.source, *tokenizer.named_templates.values()])
        self.checked: dict[str, tuple[str | None, list[str]]] = {}
        """What it leaves out of each form of chat that has been tried."""

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, **variables: Any) -> str:
        renderer = self._renderer
        variables = self.special_tokens | variables | {"strftime_now": self.date.strftime}
        try:
            return renderer.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, tokenize=False, **variables
            )
        except Exception as error:  # a template can raise anything
            reason = str(error).strip().rstrip(".")[:300]
            raise TemplateError(f"the model's chat template fails on this chat: {reason}. {ADVICE}") from error

    def forms(self, conversation: Conversation) -> Iterator[Form]:
        """The spellings to try, from the most usual."""
        calls = [call for message in conversation.messages for call in message.tool_calls]
        as_json: tuple[bool, ...] = (False, True) if calls else (False,)
        if any(call.arguments_json for call in calls) and self._prints_python_dicts:
            as_json = (True, False)
        nulls = (False, True) if calls else (False,)
        wraps = (False, True) if any("function" not in tool for tool in conversation.tools) else (False,)
        return itertools.starmap(Form, itertools.product(self._part_forms, as_json, nulls, wraps))

    def spell(self, conversation: Conversation, form: Form) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages and the variables for `render`."""
        variables = dict(conversation.template_variables or {})
        if conversation.tools:
            variables["tools"] = [
                {"type": "function", "function": tool} if form.wraps_tools and "function" not in tool else tool
                for tool in conversation.tools
            ]
        return [self._spell_message(message, form) for message in conversation.messages], variables

    def prompt(self, conversation: Conversation) -> str:
        return self.render_whole(conversation, add_generation_prompt=True)

    def render_whole(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """In the first form that the template takes."""
        errors = []
        for form in self.forms(conversation):
            messages, variables = self.spell(conversation, form)
            try:
                return self.render(messages, add_generation_prompt, **variables)
            except TemplateError as error:
                errors.append(error)
        raise errors[0]

    def try_to_render(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses them, also after a system message."""
        for system in ((), (Message("system", ("Help.",)),)):
            try:
                return self.render_whole(Conversation("chat", (*system, *messages)), add_generation_prompt)
            except TemplateError:
                continue
        return ""

    @cached_property
    def reply_ending(self) -> Ending:
        chat = request(_ASKED), reply(_ANSWERED)
        last = _after(self.try_to_render(*chat), _ANSWERED)
        followed = _after(self.try_to_render(*chat, request(_NEXT)), _ANSWERED).partition(_NEXT)[0]
        tokens = list(self._added_tokens.finditer(last))
        if not tokens:
            return Ending(self._first_stop_token(followed) or self.eos, None)
        # What only ends the whole chat is no part of the turn, nor is a generation prompt that is always added.
        in_turn = [token for token in tokens if token.end() <= len(os.path.commonprefix([last, followed]))]
        opens_reply = _after(self.try_to_render(chat[0], add_generation_prompt=True), _ASKED).endswith(
            last[tokens[0].end() :]
        )
        marker = tokens[0] if opens_reply or not in_turn else in_turn[-1]
        return Ending(marker[0], last[marker.end() :])

    @cached_property
    def reply_opening(self) -> str:
        """What stands between a request and its reply. Empty if prose might have it too."""
        opening = _after(self.try_to_render(request(_ASKED), add_generation_prompt=True), _ASKED)
        closing = _after(self.try_to_render(request(_ASKED), reply(_ANSWERED)), _ASKED).partition(_ANSWERED)[0]
        shared = os.path.commonprefix([opening, closing]).strip()  # one of them may go on to open the reasoning
        return shared if re.search(r"[<\[#]", shared) else ""

    @cached_property
    def call_ending(self) -> Ending:
        """Some templates end a tool call with a token of its own."""
        marker, trailer = self.reply_ending
        if trailer is None:
            result = Message("tool", (_NEXT,), tool_call_id=_CALL.tool_calls[0].id, name=_CALL.tool_calls[0].name)
            followed = _after(self.try_to_render(request(_ASKED), _CALL, result), _ANSWERED).partition(_NEXT)[0]
            return Ending(self._first_stop_token(followed) or marker, None)
        last = _after(self.try_to_render(request(_ASKED), _CALL), _ANSWERED).removesuffix(trailer).rstrip()
        own = [token for token in self.tokenizer.special_ids if last.endswith(token)]
        return Ending(max(own, key=len, default=marker), trailer)

    @cached_property
    def _renderer(self) -> Any:
        """It only renders, so it needs no vocabulary, which would take a second to load."""
        import tokenizers
        import transformers

        renderer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
        renderer.chat_template = self.tokenizer.named_templates | {"default": self.source}
        return renderer

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        added = self.tokenizer.backend.get_added_tokens_decoder().values()
        return any_of(token.content for token in added if token.content.strip())

    @cached_property
    def _part_forms(self) -> tuple[str, ...]:
        def shows_text(form: Form) -> bool:
            try:
                text = self.render(
                    self.spell(Conversation("chat", (request(_ASKED), reply(_ANSWERED))), form)[0], False
                )
            except TemplateError:
                return False
            prints_the_list = re.search(f"""['"]text['"]: ?['"]({_ASKED}|{_ANSWERED})""", text)
            return _ASKED in text and _ANSWERED in text and not prints_the_list

        if not shows_text(Form("always")):
            return ("never",)
        return ("several", "never", "always") if shows_text(Form("never")) else ("always", "never")

    @cached_property
    def _prints_python_dicts(self) -> bool:
        return repr(_CALL.tool_calls[0].arguments) in self.try_to_render(request(_ASKED), _CALL)

    def _first_stop_token(self, text: str) -> str | None:
        """A template with no end marker may stop at the token that starts the next turn."""
        found = any_of(self.tokenizer.stop_tokens).search(text)
        return found[0] if found else None

    def _spell_message(self, message: Message, form: Form) -> dict[str, Any]:
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        spelled: dict[str, Any] = {"role": role, "content": message.content}
        if message.role == "tool" and "<tool_response>" in self.all_sources:  # Hermes' data has the tags too
            message = message._replace(parts=(_RESPONSE_TAGS.sub("", message.content),))
            spelled["content"] = message.content
        if form.null_content and message.tool_calls and not message.content:
            spelled["content"] = None
        elif form.parts == "always" or (form.parts == "several" and len(message.parts) > 1):
            parts = (message.content,) if message.input else message.parts
            spelled["content"] = [{"type": "text", "text": part} for part in parts]
        if message.reasoning:
            spelled |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.tool_calls:
            spelled["tool_calls"] = [_spell_call(call, form) for call in message.tool_calls]
        if message.tool_call_id:
            spelled["tool_call_id"] = message.tool_call_id
        if message.name:
            spelled["name"] = message.name
        return spelled


def _spell_call(call: ToolCall, form: Form) -> dict[str, Any]:
    arguments = (
        json.dumps(call.arguments, ensure_ascii=False, default=str) if form.arguments_as_json else call.arguments
    )
    function = {"name": call.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def with_bos(template: str, tokenizer: Tokenizer) -> str:
    """For one of our own templates."""
    return "{{ bos_token }}" + template if tokenizer.prefix else template


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _after(text: str, word: str) -> str:
    return text.rpartition(word)[2] if word in text else ""
