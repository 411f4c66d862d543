"""Renders a conversation as the text that the model sees, for both training and generation."""

import datetime
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from litgpt.prompts import prompt_styles, save_prompt_style

from args import UsageError
from optimist.data.finetune.chat_segments import RenderedChat, is_target, render_chat
from optimist.data.finetune.chat_template import DEFAULT_DATE, ChatTemplate, any_of
from optimist.data.finetune.conversation import (
    Conversation,
    Message,
    Segment,
    join_paragraphs,
    map_strings,
    reply,
    request,
    strings_in,
)
from optimist.data.tokenizer import Tokenizer
from optimist.utils.text import did_you_mean, first_surrogate

STYLE_FILE = "prompt.yaml"
TEMPLATED = "templated"  # counts as the kind of an example that has the model's markers already
DIALOGUE_KINDS = ("chat", TEMPLATED, "instruction", "completion")
_MAY_BE_TEMPLATED = ("instruction", "completion", "continuation")
ESCAPE = "\ufdd0"  # a Unicode noncharacter, inserted into a special token's string to keep it plain text


@dataclass(frozen=True)
class PromptSettings:
    """How a checkpoint's prompts were made: the content of prompt.yaml.

    Attributes:
        style: That of most examples.
        by_kind: The style of each kind of example.
        date: The one that the chat template sees.
    """

    style: str | None = None
    by_kind: dict[str, str] = field(default_factory=dict)
    date: str = DEFAULT_DATE
    parses_special_tokens: bool = False

    @classmethod
    def from_checkpoint(cls, folder: Path) -> "PromptSettings":
        """Optimist's or litgpt's."""
        for name in (STYLE_FILE, "prompt_style.yaml"):
            try:
                saved = yaml.safe_load((folder / name).read_text(encoding="utf-8"))
                if name != STYLE_FILE:
                    classes = {f"litgpt.prompts.{kind.__name__}": style for style, kind in prompt_styles.items()}
                    return cls(classes.get(saved["class_path"]))
                saved = {key: str(saved[key]) for key in {*saved, "style"}}
                style = saved.pop("style")
                date = saved.pop("date", DEFAULT_DATE)
                parses = saved.pop("parse_special_tokens", None) == "True"
                return cls(style, dict(sorted(saved.items())), datetime.date.fromisoformat(date).isoformat(), parses)
            except FileNotFoundError:
                continue
            except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
                raise UsageError(f"cannot read the prompt style in {folder / name}: {error}") from error
        return cls()

    def save(self, folder: Path) -> None:
        stored: dict[str, object] = {**self.by_kind, "style": self.style}
        if "chat" in stored.values():
            stored["date"] = self.date
        if self.parses_special_tokens:
            stored["parse_special_tokens"] = True
        (folder / STYLE_FILE).write_text(yaml.safe_dump(stored), encoding="utf-8")
        if self.style in prompt_styles:
            save_prompt_style(self.style, folder)

    def select_style(self, kind: str, asked: str, tokenizer: Tokenizer) -> str:
        if kind == "text":
            return "plain"
        if kind == TEMPLATED:
            return "chat" if tokenizer.chat_template and asked != "plain" else "plain"
        if kind == "chat":
            if asked not in ("auto", "chat"):
                raise UsageError(f"data.prompt_style is {asked}, but chats need the style chat.", "data.prompt_style")
            return "chat"
        if asked != "auto" or kind in self.by_kind:
            return self.by_kind[kind] if asked == "auto" else asked
        style = self.dialogue_style(tokenizer)
        if kind == "continuation" or (kind == "choice" and style != "chat"):
            return "plain"
        if kind == "instruction" and style == "plain":
            return "chat" if tokenizer.chat_template else "alpaca"
        return style

    def dialogue_style(self, tokenizer: Tokenizer) -> str:
        """The one in which the model has learned to answer. Training on plain text does not change it."""
        learned = [self.by_kind[kind] for kind in DIALOGUE_KINDS if kind in self.by_kind]
        if self.style not in (None, "plain"):
            return str(self.style)
        return learned[0] if learned else "chat" if tokenizer.chat_template else "plain"

    def after_training(self, style: str, by_kind: dict[str, str]) -> "PromptSettings":
        """Those of a model that was trained further, mostly in that style."""
        if by_kind.keys().isdisjoint(DIALOGUE_KINDS):
            by_kind = {kind: each for kind, each in self.by_kind.items() if kind in DIALOGUE_KINDS} | by_kind
        return replace(self, style=style, by_kind=by_kind)


class PromptTemplate:
    """Renders prompts and replies in one style. Special tokens appear in the output as their strings."""

    def __init__(self, tokenizer: Tokenizer, style: str, settings: PromptSettings | None = None) -> None:
        known = ["auto", "chat", "plain", *prompt_styles]
        if style not in known:
            suggestion = did_you_mean(style, known)
            raise UsageError(f"there is no prompt style {style!r}.{suggestion} Use: {', '.join(known)}.")
        self.tokenizer = tokenizer
        self.style = style
        self.settings = settings or PromptSettings()
        self.special_pattern = any_of(tokenizer.special_ids)
        self.chat = ChatTemplate(tokenizer, self.settings.date)
        self.eos = self.chat.eos
        self.bos = "".join(map(tokenizer.backend.id_to_token, tokenizer.prefix))

    @property
    def end_of_reply(self) -> str:
        """The token that ends a reply, and stops generation."""
        return self.chat.reply_ending.marker if self.style == "chat" else self.eos

    @property
    def stop_id(self) -> int:
        return self.tokenizer.backend.token_to_id(self.end_of_reply)

    @property
    def stop_ids(self) -> set[int]:
        """With the token that ends a tool call."""
        markers = {self.end_of_reply, self.chat.call_ending.marker if self.style == "chat" else self.eos}
        return set(map(self.tokenizer.backend.token_to_id, markers))

    def prompt(self, text: str, input: str = "", system: str = "") -> str:
        """The text before the reply to a request."""
        messages = (*([Message("system", (system,))] if system else []), request(text, input))
        conversation, _ = self._escaped(Conversation("instruction", messages))
        if self.style == "chat":
            return self.chat.prompt(conversation)
        return self._with_bos(
            self._styled(conversation.messages[-1], conversation.messages[0].content if system else "")
        )

    def prompt_for(self, conversation: Conversation) -> str:
        """The text before the reply to a whole conversation, or the text that a document is to go on from."""
        conversation, _ = self._escaped(conversation)
        if conversation.kind == "text" or conversation.is_templated:
            return self._with_bos(conversation.messages[0].content)
        if self.style == "chat":
            return self.chat.prompt(conversation)
        (segments,) = self._render_in_style(conversation._replace(messages=(*conversation.messages, reply("..."))))
        return "".join(segment.text for segment in segments[:-1])

    def render(self, conversation: Conversation, is_too_long: Callable[[str], bool] = lambda _: False) -> RenderedChat:
        """The sequences to train on: one for each option of a question, or for each piece of a split chat."""
        conversation, warnings = self._escaped(self._without_end_of_text(conversation))
        messages = conversation.messages
        if conversation.kind == "text":
            text = self._with_bos(self._with_eos(messages[0].content))
            return RenderedChat([] if messages[0].is_empty else [[Segment(text, True)]], warnings)
        if conversation.kind == "choice":
            options = conversation.options if messages[1:] else ()
            return RenderedChat([self._render_option(messages[0], option) for option in options], warnings)
        if conversation.is_templated:
            return RenderedChat(self._render_as_it_is(messages), warnings)
        if self.style != "chat":
            return RenderedChat(self._render_in_style(conversation), warnings)
        if self.settings.parses_special_tokens:  # the template adds the end marker
            conversation = conversation._replace(messages=tuple(map(self._without_end_marker, messages)))
        rendered = render_chat(self.chat, conversation, is_too_long)
        return rendered._replace(warnings=warnings + rendered.warnings)

    def holds_markers(self, conversation: Conversation) -> bool:
        """Whether it is a text, or a lone prompt and its reply, that was put in the model's template beforehand."""
        messages = conversation.messages
        is_lone = (
            len(messages) == 2 and messages[0].role == "user" and not (conversation.tools or messages[1].reasoning)
        )
        if conversation.kind != "text" and not (is_lone and conversation.kind in _MAY_BE_TEMPLATED):
            return False
        text = messages[0].content
        if self.tokenizer.starts_with_special_token(text):
            return True
        opening = self.tokenizer.chat_template and self.chat.reply_opening
        return bool(opening) and str(opening) in text

    def _render_as_it_is(self, messages: tuple[Message, ...]) -> list[list[Segment]]:
        if not is_target(messages, 1):
            return []
        answer = messages[1].content
        is_ended = answer.rstrip().endswith((self.end_of_reply, self.eos))
        answer = answer.rstrip() if is_ended else answer + self.end_of_reply
        return [[Segment(self._with_bos(messages[0].content), False), Segment(answer, True)]]

    def _render_option(self, question: Message, option: str) -> list[Segment]:
        if self.style != "chat":
            prompt = self._with_bos(self._styled(question, ""))
            return [Segment(prompt, False), Segment(option + self.eos, True)]
        return render_chat(
            self.chat, Conversation("chat", (question, reply(option.lstrip()))), lambda _: False
        ).sequences[0]

    def _without_end_of_text(self, conversation: Conversation) -> Conversation:
        """Many trainers ask their users to append it to a text or a completion. Here that is done for them."""
        if conversation.kind not in ("text", "completion") or conversation.is_templated:
            return conversation
        *earlier, last = conversation.messages
        text = last.content.rstrip()
        ending = next((marker for marker in (self.eos, self.end_of_reply) if text.endswith(marker)), None)
        if ending is None or last.role != "assistant":
            return conversation
        return conversation._replace(messages=(*earlier, last._replace(parts=(text.removesuffix(ending),))))

    def _escaped(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """Marks the special tokens' strings in a user's text, so that they are encoded as plain text."""
        text = "".join(strings_in(conversation, with_keys=True))
        if first_surrogate(text) is not None:
            raise UsageError("the text holds half of a surrogate pair. Fix or remove it.")
        are_tokens = self.settings.parses_special_tokens or conversation.is_templated
        spelled = None if are_tokens else self.special_pattern.search(text)
        if not (spelled or ESCAPE in text):
            return conversation, []

        def escape(piece: str) -> str:
            piece = piece.replace(ESCAPE, 2 * ESCAPE)
            while spelled and self.special_pattern.search(piece):
                piece = self.special_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], piece)
            return piece

        joined = tuple(message._replace(parts=("".join(message.parts),)) for message in conversation.messages)
        warning = (
            "read the spelling of a special token as plain text in {} | "
            "--data.parse_special_tokens true would make it that token."
        )
        return map_strings(conversation._replace(messages=joined), escape), [warning] if spelled else []

    def _render_in_style(self, conversation: Conversation) -> list[list[Segment]]:
        """Earlier turns come first, each request in the same style."""
        messages = conversation.messages
        system = ""
        segments: list[Segment] = []
        has_more = conversation.tools or any(message.reasoning or message.tool_calls for message in messages)
        if has_more or any(message.role == "tool" for message in messages):
            raise UsageError(f"the style {self.style} cannot show tools or reasoning. Set --data.chat_template chatml.")
        for index, message in enumerate(messages):
            if message.role == "assistant":
                segments.append(Segment(self._with_eos(message.content), is_target(messages, index)))
            elif message.role == "user":
                text = self._styled(message, system)
                system = ""
                segments.append(Segment(text.removeprefix(self.bos) if segments else self._with_bos(text), False))
            else:
                system = join_paragraphs(system, message.content)
        while segments and not segments[-1].is_reply:
            segments.pop()
        return [segments] if segments else []

    def _styled(self, message: Message, system: str) -> str:
        if self.style == "plain":
            return join_paragraphs(system, message.content)
        style = prompt_styles[self.style]()
        if self.style == "alpaca":
            return style.apply("".join(message.parts), sys_prompt=system and f"{system}\n\n", input=message.input)
        # litgpt's other styles would drop the input, and some the system text.
        text = style.apply(message.content, sys_prompt=system or None)
        return text if system in text else style.apply(join_paragraphs(system, message.content))

    def _with_bos(self, text: str) -> str:
        return text if text.startswith(self.bos) else self.bos + text

    def _with_eos(self, text: str) -> str:
        return text.rstrip() if text.rstrip().endswith(self.eos) else text + self.eos

    def _without_end_marker(self, message: Message) -> Message:
        *earlier, last = message.parts
        if message.role != "assistant" or not last.rstrip().endswith(self.end_of_reply):
            return message
        return message._replace(parts=(*earlier, last.rstrip().removesuffix(self.end_of_reply)))


def unescape(text: str) -> str:
    return re.sub(f"{ESCAPE}({ESCAPE}?)", r"\1", text)
