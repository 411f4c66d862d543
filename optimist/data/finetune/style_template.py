"""Spells a prompt style as a chat template, for tools that know no other way to make a prompt."""

import json
import re

from optimist.data.finetune.chat_template import with_bos
from optimist.data.finetune.conversation import Conversation, Message, request
from optimist.data.finetune.templates import DIALOGUE_KINDS, PromptTemplate

_ASKED, _SYSTEM = "OptimistAsked", "OptimistSystem"
_VARIABLES = {_ASKED: "message.content", _SYSTEM: "state.system"}


def as_chat_template(template: PromptTemplate) -> str | None:
    """None for a model that has only learned to continue text."""
    if template.style == "chat":
        return template.chat.source
    if template.style == "plain" and template.settings.by_kind.keys().isdisjoint(DIALOGUE_KINDS):
        return None
    alone, after_system = (_request(template, opening) for opening in ((), (Message("system", (_SYSTEM,)),)))
    source = (
        "{% set state = namespace(system='') %}{% for message in messages %}"
        "{% if message.role == 'assistant' %}{{ message.content + eos_token }}"
        "{% elif message.role != 'user' %}{% set state.system = message.content %}"
        "{% elif state.system %}" + after_system + "{% set state.system = '' %}"
        "{% else %}" + alone + "{% endif %}{% endfor %}"
    )
    return with_bos(source, template.tokenizer)


def _request(template: PromptTemplate, opening: tuple[Message, ...]) -> str:
    """A style ends a request with what starts its reply, so there is no generation prompt to add."""
    text = template.prompt_for(Conversation("chat", (*opening, request(_ASKED)))).removeprefix(template.bos)
    parts = filter(None, re.split(f"({_ASKED}|{_SYSTEM})", text))
    return "{{ " + " + ".join(_VARIABLES.get(part, json.dumps(part, ensure_ascii=False)) for part in parts) + " }}"
