"""Divides a plain text file into documents at its end-of-text markers, in bounded memory."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence


def split_at_markers(blocks: Iterable[str], markers: Sequence[str]) -> Iterator[Iterator[str]]:
    """Each document's blocks, without the markers. The blank space after a last marker is no document."""
    for _, pieces in itertools.groupby(_numbered_pieces(blocks, markers), lambda piece: piece[0]):
        yield (text for _, text in pieces)


def _numbered_pieces(blocks: Iterable[str], markers: Sequence[str]) -> Iterator[tuple[int, str]]:
    pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
    number, pending, has_text = 0, "", False
    for block in blocks:
        *ended, rest = pattern.split(pending + block)
        for text in ended:
            if has_text or text.strip():
                yield number, text
            number, has_text = number + 1, False
        # A marker may go on in the next block. Otherwise a block is passed on as it came.
        starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
        end = len(rest) - max((len(start) for start in starts if rest.endswith(start)), default=0)
        if has_text or not number or rest[:end].strip():
            yield number, rest[:end]
            has_text, rest = True, rest[end:]
        pending = rest
    if pending.strip() or (has_text and pending):
        yield number, pending
