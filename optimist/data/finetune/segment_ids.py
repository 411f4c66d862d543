"""Tokenizes rendered text. A prompt gets the same ids in training as in generation."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from optimist.data.finetune.conversation import Segment
from optimist.data.finetune.templates import ESCAPE, PromptTemplate, unescape

_ANCHOR = "\n"
_CONTEXT_SEGMENTS = 2
Encoded = tuple[np.ndarray, np.ndarray]  # a sequence's ids, and whether each belongs to a reply


def encode_prompt(template: PromptTemplate, text: str) -> list[int]:
    return next(_encode_all(template, [text]))


def encode_sequence(
    template: PromptTemplate, segments: list[Segment], on_apart: Callable[[], None] = lambda: None
) -> Encoded:
    """Calls `on_apart` if a chat's ids have to differ from transformers'."""
    if template.style == "chat" and not any(ESCAPE in segment.text for segment in segments):
        whole = _encode_whole(template, segments)
        if whole:
            return whole
        on_apart()
    return encode_by_prefix(template, segments)


def _encode_whole(template: PromptTemplate, segments: list[Segment]) -> Encoded | None:
    """As transformers does. None if a token would join the end of a prompt and the start of the reply's own text."""
    text = "".join(segment.text for segment in segments)
    ids, ends = template.tokenizer.encode_with_ends(text)
    is_reply = np.zeros(len(ids), bool)
    start = 0
    for segment in segments:
        stop = start + len(segment.text)
        if segment.is_reply:
            first = bisect.bisect_right(ends, start)
            if (ends[first - 1] if first else 0) < start:  # a token spans the boundary
                if segment.starts_with_content:
                    return None
                if not text[start : ends[first]].strip():
                    first += 1
            is_reply[first : max(bisect.bisect_left(ends, stop) + 1, bisect.bisect_right(ends, stop))] = True
        start = stop
    return np.array(ids, np.uint32), is_reply


def encode_by_prefix(template: PromptTemplate, segments: list[Segment]) -> Encoded:
    """No token spans two segments."""
    parts = []
    ids: list[int] = []
    for index, segment in enumerate(segments):
        # Only the last few segments can change a token, and encoding all again would take quadratic time.
        before = "".join(each.text for each in segments[max(0, index - _CONTEXT_SEGMENTS) : index])
        before_ids = ids if index <= _CONTEXT_SEGMENTS else encode_prompt(template, before)
        ids = encode_prompt(template, before + segment.text)
        is_continued = ids[: len(before_ids)] == before_ids
        parts.append(ids[len(before_ids) :] if is_continued else _encode_continuation(template, segment.text))
    is_reply = np.repeat([segment.is_reply for segment in segments], list(map(len, parts)))
    return np.fromiter(itertools.chain.from_iterable(parts), np.uint32), is_reply


def _encode_all(template: PromptTemplate, texts: list[str]) -> Iterator[list[int]]:
    for text, ids in zip(texts, template.tokenizer.encode_all(texts, with_specials=True), strict=True):
        yield _encode_escaped(template, text) if ESCAPE in text else ids


def _encode_escaped(template: PromptTemplate, text: str) -> list[int]:
    tokenizer = template.tokenizer
    ids: list[int] = []
    for index, part in enumerate(re.split(f"({template.special_pattern.pattern})", text)):
        ids += [tokenizer.special_ids[part]] if index % 2 else tokenizer.encode(unescape(part))
    return ids


def _encode_continuation(template: PromptTemplate, text: str) -> list[int]:
    """Encodes text as a continuation, because SentencePiece adds a space at the start of a text."""
    anchor, anchored, alone = _encode_all(template, [_ANCHOR, _ANCHOR + text, text])
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone
