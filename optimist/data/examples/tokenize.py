"""Tokenizes and truncates rendered examples. A prompt gets the same ids in training as in generation."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from args import UsageError
from optimist import console
from optimist.data.examples import Choice, Sample
from optimist.data.examples.multiple_choice import Question
from optimist.data.examples.schemas import Example, ExampleFile, Text
from optimist.data.examples.templates import ESCAPE, PromptTemplate, Segment

BATCH_SEQUENCES = 512
_ANCHOR = "\n"
Encoded = tuple[np.ndarray, np.ndarray]  # a sequence's ids, and whether each belongs to a reply


def encode_prompt(template: PromptTemplate, text: str) -> list[int]:
    return next(_encode_all(template, [text]))


def encode_sequences(template: PromptTemplate, sequences: Iterable[list[Segment]]) -> Iterator[Encoded]:
    pending = iter(sequences)
    while batch := list(itertools.islice(pending, BATCH_SEQUENCES)):
        texts = [text for segments in batch for text in itertools.accumulate(segment.text for segment in segments)]
        encoded = _encode_all(template, texts)
        for segments in batch:
            parts, previous_ids = [], list[int]()
            for segment, prefix_ids in zip(segments, encoded, strict=False):
                if prefix_ids[: len(previous_ids)] == previous_ids:
                    parts.append(prefix_ids[len(previous_ids) :])
                else:  # a token spans the boundary, which generation never sees
                    parts.append(_encode_continuation(template, segment.text))
                previous_ids = prefix_ids
            is_reply = np.repeat([segment.is_reply for segment in segments], list(map(len, parts)))
            yield np.fromiter(itertools.chain.from_iterable(parts), np.uint32), is_reply


def _encode_all(template: PromptTemplate, texts: list[str]) -> Iterator[list[int]]:
    for text, ids in zip(texts, template.tokenizer.encode_all(texts, with_specials=True), strict=True):
        yield _encode_escaped(template, text) if ESCAPE in text else ids


def _encode_escaped(template: PromptTemplate, text: str) -> list[int]:
    tokenizer, ids = template.tokenizer, list[int]()
    for index, part in enumerate(re.split(f"({template.special_pattern.pattern})", text)):
        ids += [tokenizer.special_ids[part]] if index % 2 else tokenizer.encode(part.replace(ESCAPE, ""))
    return ids


def _encode_continuation(template: PromptTemplate, text: str) -> list[int]:
    """Encodes text as a continuation, because SentencePiece adds a space at the start of a text."""
    anchor, anchored, alone = _encode_all(template, [_ANCHOR, _ANCHOR + text, text])
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone


class TokenizedRecord(NamedTuple):
    """The samples of one record. A dropped record has none."""

    samples: list[Sample]
    choice: Choice | None = None


@dataclass
class ExampleTokenizer:
    length: int
    mask_prompt: bool
    warnings: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each warning, the file and line of the records that it applies to."""
    length_needed: int | None = None
    """The smallest length at which a dropped record would have had a target."""

    def tokenize(self, file: ExampleFile, template: PromptTemplate) -> list[TokenizedRecord]:
        """Renders, tokenizes and truncates the file's examples."""
        rendered = []
        for where, example in file.examples:
            try:
                rendered.append(_render(example, template))
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from error
        encoded = encode_sequences(template, itertools.chain.from_iterable(rendered))
        return [
            self._truncate(where, example, [next(encoded) for _ in sequences])
            for (where, example), sequences in zip(file.examples, rendered, strict=True)
        ]

    def report(self) -> None:
        for warning, locations in self.warnings.items():
            console.warn(f"{warning.format(console.plural(len(locations), 'example'))}. The first is {locations[0]}.")

    def _truncate(self, where: str, example: Example, encoded: list[Encoded]) -> TokenizedRecord:
        if not encoded:
            missing = {Question: "answer", Text: "text"}.get(type(example), "reply")
            self.warnings[f"dropped {{}} with no {missing}"].append(where)
            return TokenizedRecord([])
        if _has_empty_prompt(example):
            self.warnings["kept {} with an empty question, instruction or prompt"].append(where)
        if isinstance(example, Question):
            return self._truncate_question(where, example, encoded)
        if isinstance(example, Text):
            ids, is_target = encoded[0]
            starts = range(0, len(ids) - 1, self.length)
            windows = [Sample(ids, is_target, start, min(start + self.length + 1, len(ids))) for start in starts]
            return TokenizedRecord(windows)

        samples = []
        for ids, is_reply in encoded:
            is_target = is_reply if self.mask_prompt else np.ones_like(is_reply)
            targets = np.flatnonzero(is_target[1:]) + 1
            if (kept := targets[targets <= self.length]).size:
                samples.append(Sample(ids, is_target, 0, int(kept[-1]) + 1))
            elif targets.size:
                self._record_length_needed(int(targets[0]))
        if not samples:
            self.warnings[f"dropped {{}} whose reply starts after {self.length:,} tokens"].append(where)
        elif any(len(ids) > self.length + 1 for ids, _ in encoded):
            self.warnings[f"truncated the end of {{}} of more than {self.length:,} tokens"].append(where)
        return TokenizedRecord(samples)

    def _truncate_question(self, where: str, question: Question, encoded: list[Encoded]) -> TokenizedRecord:
        assert question.answer is not None
        ids, is_reply = encoded[question.answer]
        options = [option_ids[is_option][:-1] for option_ids, is_option in encoded]  # scored without EOS
        longest = max(map(len, options))
        if longest >= self.length:
            self._record_length_needed(longest + 1)
            self.warnings[f"dropped {{}} with an option of {self.length:,} tokens or more"].append(where)
            return TokenizedRecord([])
        prompt = ids[~is_reply]
        start = max(0, len(prompt) + longest - self.length)
        if start:
            self.warnings[f"truncated the start of {{}} of more than {self.length:,} tokens"].append(where)
        is_target = is_reply if self.mask_prompt else np.ones_like(is_reply)
        return TokenizedRecord(
            [Sample(ids, is_target, start, len(ids))], Choice(prompt[start:], options, question.answer)
        )

    def _record_length_needed(self, length: int) -> None:
        self.length_needed = min(length, self.length_needed or length)


def _has_empty_prompt(example: Example) -> bool:
    prompts = [text for name, text in vars(example).items() if name in ("question", "instruction", "input", "prompt")]
    return bool(prompts) and not "".join(prompts).strip()


def _render(example: Example, template: PromptTemplate) -> list[list[Segment]]:
    if isinstance(example, Text):
        text = template.bos + template.escape(example.text) + template.eos
        return [[Segment(text, True)]] if example.text.strip() else []
    if isinstance(example, Question):
        prompt = Segment(template.bos + template.escape(example.prompt()), False)
        replies = (template.escape(example.reply(index)) + template.eos for index in range(len(example.options)))
        return [] if example.answer is None else [[prompt, Segment(reply, True)] for reply in replies]
    return list(template.render(example))
