"""Turns a data file into batches of token ids, in bounded memory."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from optimist.data.readers import Document, read_documents, read_ids
from optimist.data.readers.decoding import OnPosition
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
        encoded = tokenizer.encode_all([chunk for chunk in batch if chunk is not None])
        ids: list[int] = []
        ends = []
        for chunk in batch:
            if chunk is None:
                ids.append(tokenizer.eos_id)
                ends.append(len(ids))
            else:
                ids += [] if in_document else tokenizer.prefix
                ids += next(encoded)
            in_document = chunk is not None
        yield np.array(ids, np.uint32), ends


def _read_chunks(source: SourceFile, tokenizer: Tokenizer, on_position: OnPosition) -> Iterator[str | None]:
    """Yields each document's chunks, followed by None. Skips empty documents."""
    for document in read_documents(source, on_position):
        chunk = None
        for chunk in split_into_chunks(document, tokenizer.encode):
            yield chunk
        if chunk is not None:
            yield None


def _batched(items: Iterator[str | None]) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += len(item or "")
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
