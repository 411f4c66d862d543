"""From a conversation to its samples. Each turn is rendered or named in a warning."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from args import ExampleArgs, UsageError
from optimist.data.finetune.chat_segments import is_target
from optimist.data.finetune.conversation import Conversation, reply, request
from optimist.data.finetune.report import Report
from optimist.data.finetune.segment_ids import encode_prompt, encode_sequence
from optimist.data.finetune.templates import TEMPLATED, PromptSettings, PromptTemplate
from optimist.data.finetune.truncation import TokenizedExample, Truncation
from optimist.data.tokenizer import Tokenizer

USUAL_CHARACTERS_PER_TOKEN = 6
_APART = (
    "tokenized a reply apart from its prompt in {} | In the whole chat, one token would join the two, which generation "
    "never sees. A space or a newline at the start of a reply is the usual cause."
)


class ExampleEncoder:
    """`saved` has the styles that the checkpoint was trained with."""

    samples_per_example = 1
    """That must stay together."""

    def __init__(self, data: ExampleArgs, tokenizer: Tokenizer, length: int, saved: PromptSettings) -> None:
        self.data = data
        self.tokenizer = tokenizer
        self.length = length
        date = data.template_date or saved.date
        self.settings = dataclasses.replace(saved, date=date, parses_special_tokens=data.parse_special_tokens)
        self._templates: dict[str, PromptTemplate] = {}
        self.template(data.prompt_style)  # refuses an unknown style before the files are read

    def template(self, style: str) -> PromptTemplate:
        if style not in self._templates:
            self._templates[style] = PromptTemplate(self.tokenizer, style, self.settings)
        return self._templates[style]

    def cache_key(self) -> list[Any]:
        """All that decides the samples and the warnings, besides the files and the checkpoint's styles."""
        data, tokenizer = self.data, self.tokenizer
        template = [tokenizer.settings.get("chat_template"), self.template("plain").chat.special_tokens]
        reading = [data.shape, data.columns, data.answer_form, data.parse_special_tokens, data.mask_prompt]
        rendering = [self._asked_style(), self.settings.date, self.length]
        return [tokenizer.fingerprint, tokenizer.stop_tokens, template, reading, rendering]

    def encode(self, conversation: Conversation, where: str, report: Report) -> TokenizedExample:
        try:
            kind, conversation = self._with_kind(conversation, where, report)
            template = self.template(self.select_style(kind))
            if kind == "completion" and self.data.prompt_style == "auto" and template.style != "plain":
                conversation = _without_joining_space(conversation)
            rendered = template.render(conversation, lambda text: self._is_too_long(template, text))
        except UsageError as error:
            raise UsageError(f"{where}: {error}", error.option) from error
        report.styles[f"{kind} {template.style}"] += 1
        if not rendered.sequences:
            if conversation.has_wrong_reply:
                report.note("left out {} whose replies are all marked as not to be learned", where)
            else:
                lacking = {"choice": "answer", "text": "text"}.get(conversation.kind, "reply")
                report.warn(f"dropped {{}} with no {lacking}", where)
            return TokenizedExample([])
        has_results = any(message.role == "tool" for message in conversation.messages)
        keeps_mask = not self.data.mask_prompt and (conversation.has_wrong_reply or has_results)
        for warning in (*rendered.warnings, *_warnings_about_turns(conversation)):
            report.warn(warning, where)
        if conversation.rejected:
            report.note("only the chosen reply is learned in {}, where --objective.name dpo would use both", where)
        if keeps_mask:
            report.note("the prompts stay masked in {} with a tool's result or a wrong reply", where)

        truncation = Truncation(self.length, self.data.mask_prompt or keeps_mask, report, where)
        encoded = [
            encode_sequence(template, segments, lambda: report.warn(_APART, where)) for segments in rendered.sequences
        ]
        if conversation.kind == "text":
            return truncation.windows(encoded[0])
        if conversation.kind == "choice":
            return truncation.cut_question(encoded, conversation.options.index(conversation.messages[1].content))
        return truncation.cut_end(encoded, rendered.is_cut)

    def encode_prompt(self, conversation: Conversation, where: str, report: Report) -> tuple[PromptTemplate, list[int]]:
        """For a conversation that has no reply yet. The ids are those that training would put before one."""
        answered = conversation._replace(messages=(*conversation.messages, reply("...")))
        kind, marked = self._with_kind(conversation if conversation.kind == "text" else answered, where, report)
        template = self.template(self.select_style(kind))
        report.styles[f"{kind} {template.style}"] += 1
        text = template.prompt_for(conversation._replace(is_templated=marked.is_templated))
        return template, encode_prompt(template, text) or [self.tokenizer.eos_id]

    def _with_kind(self, conversation: Conversation, where: str, report: Report) -> tuple[str, Conversation]:
        if self.data.prompt_style in ("auto", "chat", "plain") and self.template("plain").holds_markers(conversation):
            report.note("read the model's markers as tokens in {} that had them already", where)
            return TEMPLATED, conversation._replace(is_templated=True)
        return conversation.kind, conversation

    def _asked_style(self) -> str:
        return "chat" if self.data.chat_template else self.data.prompt_style

    def select_style(self, kind: str) -> str:
        style = self.settings.select_style(kind, self._asked_style(), self.tokenizer)
        if kind == "text" and self.data.prompt_style not in ("auto", style):
            raise UsageError("data.prompt_style cannot apply: the file holds plain text.")
        return style

    def _is_too_long(self, template: PromptTemplate, text: str) -> bool:
        could_be = len(text) > USUAL_CHARACTERS_PER_TOKEN * self.length
        return could_be and len(encode_prompt(template, text)) > self.length


def prompt_ids_change(template: PromptTemplate) -> bool:
    """Whether the generation prompt's last tokens are others once a reply follows, as GPT-2's are after blank lines."""
    try:
        sequences = template.render(Conversation("chat", (request("Hello."), reply("Hello.")))).sequences
    except UsageError:
        return False
    prompt = encode_prompt(template, sequences[0][0].text)
    return (
        sequences[0][1].starts_with_content
        and encode_sequence(template, sequences[0])[0].tolist()[: len(prompt)] != prompt
    )


def _without_joining_space(conversation: Conversation) -> Conversation:
    """A completion often starts with the space that would join it to its prompt. A template sets them apart itself."""
    *earlier, last = conversation.messages
    if last.content[:1] != " " or last.content[1:2].isspace():
        return conversation
    return conversation._replace(messages=(*earlier, last._replace(parts=(last.content[1:],))))


def _warnings_about_turns(conversation: Conversation) -> Iterator[str]:
    messages = conversation.messages
    if conversation.kind == "text":
        return
    last = max(index for index in range(len(messages)) if is_target(messages, index))
    asked = messages[last - 1]
    if asked.role == "user" and (asked.is_empty or (conversation.options and asked.content.startswith("\nA. "))):
        yield "kept {} with an empty question, instruction or prompt"
    if any(not message.is_empty for message in messages[last + 1 :]):
        yield "left out the turns after the last trained reply of {} | Check that the last reply's role is assistant."
    if messages[0].trained and not messages[0].is_empty:
        yield "did not train on the first turn of {}, a reply that has no prompt"
    if any(message.trained and message.is_empty for message in messages):
        yield "did not train on an empty reply in {}"
