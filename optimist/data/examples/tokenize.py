"""Turns laid-out text into ids, so that a prompt has the same ids in training as in generation."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from optimist.data.prompts import BREAK, Piece, Prompter

LAYOUTS_AT_ONCE = 512
_ANCHOR = "\n"


def encode_prompt(prompter: Prompter, text: str) -> list[int]:
    return next(_encode_all(prompter, [text]))


def encode_layouts(prompter: Prompter, layouts: Iterable[list[Piece]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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


def _encode_all(prompter: Prompter, texts: list[str]) -> Iterator[list[int]]:
    for text, ids in zip(texts, prompter.tokenizer.encode_all(texts, with_specials=True), strict=True):
        yield _encode_around_specials(prompter, text) if BREAK in text else ids


def _encode_around_specials(prompter: Prompter, text: str) -> list[int]:
    tokenizer, ids = prompter.tokenizer, list[int]()
    for index, part in enumerate(re.split(f"({prompter.specials.pattern})", text)):
        ids += [tokenizer.special_ids[part]] if index % 2 else tokenizer.encode(part.replace(BREAK, ""))
    return ids


def _encode_within(prompter: Prompter, text: str) -> list[int]:
    """As the middle of a text: at its start, SentencePiece would add a space."""
    anchor, anchored, alone = _encode_all(prompter, [_ANCHOR, _ANCHOR + text, text])
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone
