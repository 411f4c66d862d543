"""Turns laid-out text into ids, so that a prompt has the same ids in training as in generation."""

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
from optimist.data.examples.templates import BREAK, PromptTemplate, Segment

LAYOUTS_AT_ONCE = 512
_ANCHOR = "\n"


def encode_prompt(prompter: PromptTemplate, text: str) -> list[int]:
    return next(_encode_all(prompter, [text]))


def encode_layouts(
    prompter: PromptTemplate, layouts: Iterable[list[Segment]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids of each layout, and whether each belongs to a reply."""
    pending = iter(layouts)
    while batch := list(itertools.islice(pending, LAYOUTS_AT_ONCE)):
        texts = [text for pieces in batch for text in itertools.accumulate(piece.text for piece in pieces)]
        encoded = _encode_all(prompter, texts)
        for pieces in batch:
            parts, before = [], list[int]()
            for piece, so_far in zip(pieces, encoded, strict=False):
                fuses = so_far[: len(before)] != before  # a token spans the border, which generation never sees
                parts.append(_encode_within(prompter, piece.text) if fuses else so_far[len(before) :])
                before = so_far
            is_reply = np.repeat([piece.is_reply for piece in pieces], list(map(len, parts)))
            yield np.fromiter(itertools.chain.from_iterable(parts), np.uint32), is_reply


def _encode_all(prompter: PromptTemplate, texts: list[str]) -> Iterator[list[int]]:
    for text, ids in zip(texts, prompter.tokenizer.encode_all(texts, with_specials=True), strict=True):
        yield _encode_around_specials(prompter, text) if BREAK in text else ids


def _encode_around_specials(prompter: PromptTemplate, text: str) -> list[int]:
    tokenizer, ids = prompter.tokenizer, list[int]()
    for index, part in enumerate(re.split(f"({prompter.specials.pattern})", text)):
        ids += [tokenizer.special_ids[part]] if index % 2 else tokenizer.encode(part.replace(BREAK, ""))
    return ids


def _encode_within(prompter: PromptTemplate, text: str) -> list[int]:
    """As the middle of a text: at its start, SentencePiece would add a space."""
    anchor, anchored, alone = _encode_all(prompter, [_ANCHOR, _ANCHOR + text, text])
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone


class TokenizedRecord(NamedTuple):
    """What became of one record. One that was dropped has no samples."""

    samples: list[Sample]
    choice: Choice | None = None


@dataclass
class ExampleTokenizer:
    length: int
    mask_prompt: bool
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The places of the records that each remark is about."""
    length_needed: int | None = None
    """The least length at which some dropped record would have had a target."""

    def fit(self, file: ExampleFile, prompter: PromptTemplate) -> list[TokenizedRecord]:
        layouts = []
        for where, example in file.examples:
            try:
                layouts.append(_layouts(example, prompter))
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from error
        encoded = encode_layouts(prompter, (layout for own in layouts for layout in own))
        return [
            self._fit(where, example, [next(encoded) for _ in own])
            for (where, example), own in zip(file.examples, layouts, strict=True)
        ]

    def report(self) -> None:
        for remark, places in self.remarks.items():
            console.warn(f"{remark.format(console.plural(len(places), 'example'))}. The first is {places[0]}.")

    def _fit(self, where: str, example: Example, encoded: list[tuple[np.ndarray, np.ndarray]]) -> TokenizedRecord:
        if not encoded:
            lack = {Question: "answer", Text: "text"}.get(type(example), "reply")
            self.remarks[f"dropped {{}} with no {lack}"].append(where)
            return TokenizedRecord([])
        if _asks_nothing(example):
            self.remarks["kept {} with an empty question, instruction or prompt"].append(where)
        if isinstance(example, Question):
            return self._fit_question(where, example, encoded)
        if isinstance(example, Text):
            ids, is_target = encoded[0]
            starts = range(0, len(ids) - 1, self.length)
            return TokenizedRecord(
                [Sample(ids, is_target, start, min(start + self.length + 1, len(ids))) for start in starts]
            )

        samples = []
        for ids, is_reply in encoded:
            is_target = is_reply | (not self.mask_prompt)
            targets = np.flatnonzero(is_target[1:]) + 1
            if (kept := targets[targets <= self.length]).size:
                samples.append(Sample(ids, is_target, 0, int(kept[-1]) + 1))
            elif targets.size:
                self._needs(int(targets[0]))
        if not samples:
            self.remarks[f"dropped {{}} whose reply starts after {self.length:,} tokens"].append(where)
        elif any(len(ids) > self.length + 1 for ids, _ in encoded):
            self.remarks[f"cut the end off {{}} of more than {self.length:,} tokens"].append(where)
        return TokenizedRecord(samples)

    def _fit_question(
        self, where: str, question: Question, encoded: list[tuple[np.ndarray, np.ndarray]]
    ) -> TokenizedRecord:
        assert question.answer is not None
        ids, is_reply = encoded[question.answer]
        options = [option_ids[is_option][:-1] for option_ids, is_option in encoded]  # scored without the end of text
        longest = max(map(len, options))
        if longest >= self.length:
            self._needs(longest + 1)
            self.remarks[f"dropped {{}} with an option of {self.length:,} tokens or more"].append(where)
            return TokenizedRecord([])
        prompt = ids[~is_reply]
        start = max(0, len(prompt) + longest - self.length)
        if start:
            self.remarks[f"cut the start off {{}} of more than {self.length:,} tokens"].append(where)
        sample = Sample(ids, is_reply | (not self.mask_prompt), start, len(ids))
        return TokenizedRecord([sample], Choice(prompt[start:], options, question.answer))

    def _needs(self, length: int) -> None:
        self.length_needed = min(length, self.length_needed or length)


def _asks_nothing(example: Example) -> bool:
    asked = [text for name, text in vars(example).items() if name in ("question", "instruction", "input", "prompt")]
    return bool(asked) and not "".join(asked).strip()


def _layouts(example: Example, prompter: PromptTemplate) -> list[list[Segment]]:
    if isinstance(example, Text):
        text = prompter.bos + prompter.as_text(example.text) + prompter.eos
        return [[Segment(text, True)]] if example.text.strip() else []
    if isinstance(example, Question):
        prompt = Segment(prompter.bos + prompter.as_text(example.prompt()), False)
        replies = (prompter.as_text(example.reply(index)) + prompter.eos for index in range(len(example.options)))
        return [] if example.answer is None else [[prompt, Segment(reply, True)] for reply in replies]
    return list(prompter.layouts(example))
