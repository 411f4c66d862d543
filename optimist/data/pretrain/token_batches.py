"""Turns a data file into batches of token ids, in bounded memory."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from optimist.data.readers import Document, read_documents, read_ids
from optimist.data.readers.decoding import OnPosition
from optimist.data.readers.markers import split_at_markers
from optimist.data.sources import SourceFile
from optimist.data.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 21
BATCH_CHUNKS = 1 << 13
BATCH_ROWS_OF_IDS = 256
MAX_CHUNK_CHARACTERS = 1 << 18
CONTEXT_CHARACTERS = 64
SEARCH_CHARACTERS = 2048
MAX_SPLIT_ATTEMPTS = 12
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


class Chunk(NamedTuple):
    text: str
    is_marked_up: bool
    """Whether its document starts with a special token. The others that it spells are then tokens too."""


def token_batches(
    source: SourceFile, tokenizer: Tokenizer | None, on_position: OnPosition
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Ids, and the positions among them at which documents end. Without a tokenizer, the records hold the ids."""
    if tokenizer is None:
        documents = filter(len, read_ids(source, on_position))
        while rows := list(itertools.islice(documents, BATCH_ROWS_OF_IDS)):
            yield np.concatenate(rows), list(itertools.accumulate(map(len, rows)))
        return
    in_document = False
    for batch in _batched(_read_chunks(source, tokenizer, on_position)):
        chunks = [chunk for chunk in batch if chunk is not None]
        encoded = {
            is_marked: tokenizer.encode_all([text for text, kind in chunks if kind == is_marked], is_marked)
            for is_marked in (False, True)
        }
        ids: list[int] = []
        ends = []
        for chunk in batch:
            if chunk is None:
                ids.append(tokenizer.eos_id)
                ends.append(len(ids))
            else:
                own = next(encoded[chunk.is_marked_up])
                has_start = in_document or (chunk.is_marked_up and own[:1] == tokenizer.prefix)
                ids += own if has_start else tokenizer.prefix + own
            in_document = chunk is not None
        yield np.array(ids, np.uint32), ends


def _read_chunks(source: SourceFile, tokenizer: Tokenizer, on_position: OnPosition) -> Iterator[Chunk | None]:
    """Yields each document's chunks, followed by None. Skips empty documents."""
    for document in _documents(source, tokenizer, on_position):
        blocks = filter(None, document)
        first = next(blocks, None)
        if first is None:
            continue
        is_marked_up = tokenizer.starts_with_special_token(first)
        encode = (lambda text: next(tokenizer.encode_all([text], True))) if is_marked_up else tokenizer.encode
        for text in split_into_chunks(itertools.chain([first], blocks), encode):
            yield Chunk(text, is_marked_up)
        yield None


def _documents(source: SourceFile, tokenizer: Tokenizer, on_position: OnPosition) -> Iterator[Document]:
    """Within a record the end-of-text marker is plain text, as on a web page about it. At its end, it is the end."""
    markers = tuple(tokenizer.end_of_text_markers)
    for document in read_documents(source, on_position):
        if source.format == "text":
            yield from split_at_markers(document, markers)
            continue
        blocks = list(document)
        ending = "".join(blocks[-2:]).rstrip()
        if ending.endswith(markers):
            blocks[-2:] = [ending.removesuffix(next(filter(ending.endswith, markers)))]
        yield blocks


def _batched(items: Iterator[Chunk | None]) -> Iterator[list[Chunk | None]]:
    batch: list[Chunk | None] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += len(item.text) if item else 0
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_CHUNKS:
            yield batch
            batch, characters = [], 0
    yield batch


def split_into_chunks(document: Document, encode: Callable[[str], list[int]]) -> Iterator[str]:
    """Yields chunks that tokenize like the full text, unless `MAX_CHUNK_CHARACTERS` pass with no safe split."""
    pending = ""
    for block in document:
        halves = _split_safely(pending, encode) if pending else None
        if halves:
            chunk, pending = halves
            yield chunk
        elif len(pending) >= MAX_CHUNK_CHARACTERS:
            yield pending
            pending = ""
        pending += block
    if pending:
        yield pending


def _split_safely(text: str, encode: Callable[[str], list[int]]) -> tuple[str, str] | None:
    """Splits near the end, at a word boundary where the surrounding text keeps its tokens."""
    first, last = max(CONTEXT_CHARACTERS, len(text) - SEARCH_CHARACTERS), len(text) - CONTEXT_CHARACTERS
    for match in itertools.islice(_WORD_END.finditer(text, first, last), MAX_SPLIT_ATTEMPTS):
        end = match.start()
        left, right = text[end - CONTEXT_CHARACTERS : end], text[end : end + CONTEXT_CHARACTERS]
        full_ids, left_ids = encode(left + right), encode(left)
        if left_ids + encode(right) == full_ids:
            return text[:end], text[end:]
        if right[0] == " " and left_ids + encode(right[1:]) == full_ids:  # the tokenizer prepends its own space
            return text[:end], text[end + 1 :]
    return None
