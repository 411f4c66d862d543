"""Renders an example as the text that the model sees, for both training and generation."""

import functools
import json
import re
import time
from collections.abc import Iterable, Iterator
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
ESCAPE = "\ufdd0"  # a Unicode noncharacter, inserted into a special token's string to keep it plain text
DEFAULT_CHAT_TEMPLATE = (
    r"{% for message in messages %}{{ message.role | capitalize }}{{ ':\n' + message.content }}"
    r"{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    r"{{ 'Assistant:\n' if add_generation_prompt }}"
)
_PROBE = "Optimist probe"


class Segment(NamedTuple):
    text: str
    is_reply: bool


class PromptTemplate:
    """Renders prompts and replies in one style. Special tokens appear in the output as their strings."""

    def __init__(self, tokenizer: Tokenizer, style: str) -> None:
        known = ["auto", "chat", "plain", *prompt_styles]
        if style not in known:
            suggestion = did_you_mean(style, known)
            raise UsageError(f"there is no prompt style {style!r}.{suggestion} Use: {', '.join(known)}.")
        self.tokenizer, self.style = tokenizer, style
        self.special_pattern = _any_of(tokenizer.special_ids)
        self.eos = tokenizer.backend.id_to_token(tokenizer.eos_id)
        self.bos = "".join(map(tokenizer.backend.id_to_token, tokenizer.prefix))
        prefix = "{{ bos_token }}" if self.bos else ""
        self.template = tokenizer.chat_template or prefix + DEFAULT_CHAT_TEMPLATE

    def escape(self, text: str) -> str:
        """Marks the special tokens' strings in a user's text, so that they are encoded as plain text."""
        while self.special_pattern.search(text):
            text = self.special_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)
        return text

    def prompt(self, instruction: Instruction) -> str:
        """The text before the reply."""
        if self.style == "chat":
            return self._render_chat(self._escape_turns(_as_chat(instruction).turns[:-1]), add_generation_prompt=True)
        request, extra, system = map(self.escape, (instruction.instruction, instruction.input, instruction.system))
        if self.style == "plain":
            text = _join(system, request, extra)
        elif self.style == "alpaca":
            text = prompt_styles["alpaca"]().apply(request, sys_prompt=system and f"{system}\n\n", input=extra)
        else:  # litgpt's other styles would drop the input
            text = prompt_styles[self.style]().apply(_join(request, extra), sys_prompt=system or None)
        return text if text.startswith(self.bos) else self.bos + text

    def render(self, example: Chat | Instruction | Completion) -> Iterator[list[Segment]]:
        """The sequences to train on. Only a chat whose template rewrites its earlier turns has more than one."""
        if isinstance(example, Completion):
            example = Instruction(example.prompt, output=example.completion)
        if isinstance(example, Instruction) and self.style != "chat":
            if example.output.strip():
                yield [Segment(self.prompt(example), False), Segment(self.escape(example.output) + self.eos, True)]
            return
        turns = self._escape_turns((example if isinstance(example, Chat) else _as_chat(example)).turns)
        segments: list[Segment] = []
        for index, turn in enumerate(turns):
            if turn.role != "assistant" or index == 0 or not turn.content.strip():
                continue
            prompt = self._render_chat(turns[:index], add_generation_prompt=True)
            seen = "".join(segment.text for segment in segments)
            if not prompt.startswith(seen):
                yield segments
                segments, seen = [], ""
            reply = self._render_reply(turns[: index + 1], prompt)
            segments += [Segment(prompt[len(seen) :], False), Segment(reply, True)]
        if segments:
            yield segments

    @functools.cached_property
    def end_of_reply(self) -> str:
        """The special token that ends a reply, and stops generation."""
        markers = _any_of([*self.tokenizer.special_ids, *self.tokenizer.named_tokens])
        marker = markers.search(self._reply_suffix) if self.style == "chat" else None
        return marker[0] if marker else self.eos

    @property
    def stop_id(self) -> int:
        return self.tokenizer.backend.token_to_id(self.end_of_reply)

    def save(self, folder: Path, by_schema: dict[str, str]) -> None:
        (folder / STYLE_FILE).write_text(yaml.safe_dump(by_schema | {"style": self.style}), encoding="utf-8")
        if self.style in prompt_styles:
            save_prompt_style(self.style, folder)

    def _render_reply(self, turns: list[Turn], prompt: str) -> str:
        full_text = self._render_chat(turns, add_generation_prompt=False)
        reply = full_text[len(prompt) :] if full_text.startswith(prompt) else turns[-1].content + self._reply_suffix
        before, marker, _ = reply.rpartition(self.end_of_reply)
        return (before if marker else reply.rstrip()) + self.end_of_reply

    @functools.cached_property
    def _reply_suffix(self) -> str:
        return self._render_chat([Turn("user", "?"), Turn("assistant", _PROBE)], False).rpartition(_PROBE)[2]

    def _escape_turns(self, turns: list[Turn]) -> list[Turn]:
        return [Turn(role, self.escape(content)) for role, content in turns]

    def _render_chat(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        tokenizer = self.tokenizer
        try:
            return _compile_template(self.template).render(
                messages=[turn._asdict() for turn in turns],
                add_generation_prompt=add_generation_prompt,
                bos_token="" if tokenizer.bos_id is None else tokenizer.backend.id_to_token(tokenizer.bos_id),
                eos_token=self.eos,
                tools=None,
                documents=None,
                **{name: tokenizer.special_token(name) or "" for name in ("pad_token", "unk_token")},
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
            raise UsageError(f"the model's chat template fails on this chat: {error}") from error


def load_styles(folder: Path) -> dict[str, str]:
    """The prompt styles that Optimist or litgpt finetuned a checkpoint with: the main `style`, and one per schema."""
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


def select_style(shape: str, asked: str, saved: dict[str, str], tokenizer: Tokenizer) -> str:
    if shape in ("choice", "text"):
        return "plain"
    if shape == "chat":
        if asked not in ("auto", "chat"):
            raise UsageError(f"data.prompt_style is {asked}, but chats need the style chat.", "data.prompt_style")
        return "chat"
    if asked != "auto":
        return asked
    if shape in saved or shape == "completion":
        return saved.get(shape, "plain")
    if saved.get("style", "plain") != "plain":
        return saved["style"]
    return "chat" if tokenizer.chat_template else "alpaca"


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _join(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _as_chat(example: Instruction) -> Chat:
    system = [Turn("system", example.system)] if example.system else []
    return Chat([*system, Turn("user", _join(example.instruction, example.input)), Turn("assistant", example.output)])


class _GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores the {% generation %} tag, with which transformers' templates mark replies."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _compile_template(template: str) -> jinja2.Template:
    """Compiles with the helpers that transformers provides, in a sandbox because checkpoints are untrusted."""

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    # A fixed date, or the examples would change at midnight and a run could not resume.
    environment.globals["strftime_now"] = lambda form: time.strftime(form, (2025, 1, 1, 0, 0, 0, 2, 1, 0))
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(template)
