"""Lays an example out as the text that the model sees. Training and generation both go through here."""

import functools
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.ext
import jinja2.sandbox
import yaml
from litgpt.prompts import prompt_styles, save_prompt_style

from args import UsageError
from optimist.data.examples.schemas import Chat, Completion, Instruction, Turn
from optimist.data.tokenizer import Tokenizer
from optimist.text import did_you_mean

STYLE_FILE = "prompt.yaml"
BREAK = "\ufdd0"  # a noncharacter. Inside a special token's spelling, it marks the spelling as the user's text
TEMPLATE_FOR_MODELS_WITHOUT_ONE = (
    r"{% for message in messages %}{{ message.role | capitalize }}{{ ':\n' + message.content }}"
    r"{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    r"{{ 'Assistant:\n' if add_generation_prompt }}"
)
_PROBE = "Optimist probe"


class Segment(NamedTuple):
    text: str
    is_reply: bool


class PromptTemplate:
    """Its texts spell the special tokens that they mean."""

    def __init__(self, tokenizer: Tokenizer, style: str) -> None:
        known = ["auto", "chat", "plain", *prompt_styles]
        if style not in known:
            raise UsageError(
                f"there is no prompt style {style!r}.{did_you_mean(style, known)} Use: {', '.join(known)}."
            )
        self.tokenizer, self.style = tokenizer, style
        spellings = sorted((token for token in tokenizer.special_ids if len(token) > 1), key=len, reverse=True)
        self.specials = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.eos = tokenizer.backend.id_to_token(tokenizer.eos_id)
        self.bos = "".join(map(tokenizer.backend.id_to_token, tokenizer.prefix))
        self.template = tokenizer.chat_template or "{{ bos_token }}" * bool(self.bos) + TEMPLATE_FOR_MODELS_WITHOUT_ONE

    def as_text(self, text: str) -> str:
        while self.specials.search(text):
            text = self.specials.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)
        return text

    def prompt(self, instruction: Instruction) -> str:
        """All that comes before the reply."""
        if self.style == "chat":
            return self._render(self._escaped(_as_chat(instruction).turns[:-1]), ready_to_reply=True)
        request, extra, system = map(self.as_text, (instruction.instruction, instruction.input, instruction.system))
        if self.style == "plain":
            text = "\n\n".join(filter(None, [system, request, extra]))
        elif self.style == "alpaca":
            text = prompt_styles["alpaca"]().apply(request, sys_prompt=system and f"{system}\n\n", input=extra)
        else:  # litgpt's other styles would drop the input
            text = prompt_styles[self.style]().apply(
                "\n\n".join(filter(None, [request, extra])), sys_prompt=system or None
            )
        return text if text.startswith(self.bos) else self.bos + text

    def layouts(self, example: Chat | Instruction | Completion) -> Iterator[list[Segment]]:
        """The sequences to train on. Only a chat whose template rewrites its earlier turns has more than one."""
        if isinstance(example, Completion):
            example = Instruction(example.prompt, output=example.completion)
        if isinstance(example, Instruction) and self.style != "chat":
            if example.output.strip():
                yield [Segment(self.prompt(example), False), Segment(self.as_text(example.output) + self.eos, True)]
            return
        turns = self._escaped((example if isinstance(example, Chat) else _as_chat(example)).turns)
        pieces: list[Segment] = []
        for index, turn in enumerate(turns):
            if turn.role != "assistant" or not index or not turn.content.strip():
                continue
            prompt, seen = self._render(turns[:index], ready_to_reply=True), "".join(piece.text for piece in pieces)
            if not prompt.startswith(seen):
                yield pieces
                pieces, seen = [], ""
            pieces += [Segment(prompt[len(seen) :], False), Segment(self._reply(turns[: index + 1], prompt), True)]
        if pieces:
            yield pieces

    @functools.cached_property
    def end_of_reply(self) -> str:
        """The special token with which the model learns to stop."""
        marker = self.specials.search(self._after_a_reply) if self.style == "chat" else None
        return marker[0] if marker else self.eos

    @property
    def stop_id(self) -> int:
        return self.tokenizer.backend.token_to_id(self.end_of_reply)

    def save(self, folder: Path, by_shape: dict[str, str]) -> None:
        (folder / STYLE_FILE).write_text(yaml.safe_dump(by_shape | {"style": self.style}), encoding="utf-8")
        if self.style in prompt_styles:
            save_prompt_style(self.style, folder)

    def _reply(self, turns: list[Turn], prompt: str) -> str:
        whole = self._render(turns, ready_to_reply=False)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else turns[-1].content + self._after_a_reply
        before, marker, _ = reply.rpartition(self.end_of_reply)
        return (before if marker else reply.rstrip()) + self.end_of_reply

    @functools.cached_property
    def _after_a_reply(self) -> str:
        return self._render([Turn("user", "?"), Turn("assistant", _PROBE)], False).rpartition(_PROBE)[2]

    def _escaped(self, turns: list[Turn]) -> list[Turn]:
        return [Turn(role, self.as_text(content)) for role, content in turns]

    def _render(self, turns: list[Turn], ready_to_reply: bool) -> str:
        tokenizer = self.tokenizer
        try:
            return _compiled(self.template).render(
                messages=[turn._asdict() for turn in turns],
                add_generation_prompt=ready_to_reply,
                bos_token="" if tokenizer.bos_id is None else tokenizer.backend.id_to_token(tokenizer.bos_id),
                eos_token=self.eos,
                tools=None,
                documents=None,
                **{name: tokenizer.spelling(name) or "" for name in ("pad_token", "unk_token")},
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
            raise UsageError(f"the model's chat template fails on this chat: {error}") from error


def saved_styles(folder: Path) -> dict[str, str]:
    """What a checkpoint was finetuned with, by Optimist or by litgpt: its main `style`, and each shape's."""
    for name in (STYLE_FILE, "prompt_style.yaml"):
        try:
            saved = yaml.safe_load((folder / name).read_text(encoding="utf-8"))
            if name == STYLE_FILE:
                return {key: str(saved[key]) for key in {*saved, "style"}}
            classes = {f"litgpt.prompts.{kind.__name__}": style for style, kind in prompt_styles.items()}
            return {"style": classes[saved["class_path"]]} if saved["class_path"] in classes else {}
        except FileNotFoundError:
            continue
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise UsageError(f"cannot read the prompt style in {folder / name}: {error}") from error
    return {}


def style_for(shape: str, asked: str, saved: dict[str, str], tokenizer: Tokenizer) -> str:
    if shape in ("choice", "text"):
        return "plain"
    if shape == "chat":
        if asked not in ("auto", "chat"):
            raise UsageError(f"data.prompt_style is {asked}, but chats take the style chat.", "data.prompt_style")
        return "chat"
    if asked != "auto":
        return asked
    if shape in saved or shape == "completion":
        return saved.get(shape, "plain")
    if saved.get("style", "plain") != "plain":
        return saved["style"]
    return "chat" if tokenizer.chat_template else "alpaca"


def _as_chat(example: Instruction) -> Chat:
    request = "\n\n".join(filter(None, [example.instruction, example.input]))
    system = [Turn("system", example.system)] if example.system else []
    return Chat([*system, Turn("user", request), Turn("assistant", example.output)])


class _GenerationTag(jinja2.ext.Extension):
    """transformers lets a template mark its replies. They are found here without the mark."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    """In a sandbox, since a template comes with a checkpoint, and with what transformers offers to templates."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    # A fixed day, or the examples would change at midnight and a run could not resume.
    environment.globals["strftime_now"] = lambda form: time.strftime(form, (2025, 1, 1, 0, 0, 0, 2, 1, 0))
    environment.globals["raise_exception"] = refuse
    return environment.from_string(template)
