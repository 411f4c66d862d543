"""Cuts a long document into pieces whose tokens, joined, are the whole document's."""

import itertools
import re
from collections.abc import Callable, Iterator

from optimist.data.readers import Document

CONTEXT_CHARACTERS = 64
SEARCHED_CHARACTERS = 2048
CUTS_TRIED = 12
LONGEST_PIECE = 1 << 18

# The ends of words. Tokenizers split there, but for some the next piece must start after the space.
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


def pieces(document: Document, encode: Callable[[str], list[int]]) -> Iterator[str]:
    """Yields about a block at a time. Only a stretch of `LONGEST_PIECE` with no safe place is cut regardless."""
    held = ""
    for block in document:
        if held and (cut := _safe_cut(held, encode)):
            yield held[: cut[0]]
            held = held[cut[1] :]
        elif len(held) >= LONGEST_PIECE:
            yield held
            held = ""
        held += block
    if held:
        yield held


def _safe_cut(text: str, encode: Callable[[str], list[int]]) -> tuple[int, int] | None:
    """Where one piece can end and the next begin, as tried out on the text around that place."""
    first, last = max(CONTEXT_CHARACTERS, len(text) - SEARCHED_CHARACTERS), len(text) - CONTEXT_CHARACTERS
    for match in itertools.islice(_WORD_END.finditer(text, first, last), CUTS_TRIED):
        end = match.start()
        left, right = text[end - CONTEXT_CHARACTERS : end], text[end : end + CONTEXT_CHARACTERS]
        whole, left_ids = encode(left + right), encode(left)
        for dropped in range(1 + (right[0] == " ")):
            if left_ids + encode(right[dropped:]) == whole:
                return end, end + dropped
    return None
