"""The token cache: a corpus as one memory-mapped array of ids. docs/formats.md describes its files."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from args import UsageError
from optimist import console, files
from optimist.data.readers import Document, read_documents
from optimist.data.sources import SourceFile
from optimist.data.tokenizer import Tokenizer

FORMAT_VERSION = 1
BATCH_CHARACTERS = 1 << 21
BATCH_CHUNKS = 1 << 13
OFFSET_DTYPE = np.dtype("<i8")
MAX_CHUNK_CHARACTERS = 1 << 18
CONTEXT_CHARACTERS = 64
SEARCH_CHARACTERS = 2048
MAX_SPLIT_ATTEMPTS = 12
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


class TokenCache:
    def __init__(self, folder: Path) -> None:
        """Raises `OSError`, `ValueError` or `KeyError` if the cache is incomplete."""
        manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        files.check_format_version(folder, manifest["format_version"], FORMAT_VERSION)
        self.folder = folder
        self.digest: str = manifest["sha256"]
        self.max_token_id: int | None = manifest["largest_id"]
        self.tokens = np.memmap(folder / "tokens.bin", manifest["dtype"], "r", shape=manifest["tokens"])
        self.document_ends: Any = np.memmap(folder / "documents.bin", OFFSET_DTYPE, "r", shape=manifest["documents"])
        self.fingerprint = self.digest[:24]

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.tokens[start:stop]


def tokenize(sources: list[SourceFile], tokenizer: Tokenizer, cache: Path) -> TokenCache:
    """Returns the corpus's token cache, rebuilding it only if a file or the tokenizer has changed."""
    key = files.fingerprint([FORMAT_VERSION, tokenizer.fingerprint, [source.stamp() for source in sources]])
    folder = cache / "tokens" / key
    return TokenCache(files.cached_folder(folder, lambda staging: _build(staging, sources, tokenizer), _is_valid))


def _is_valid(folder: Path) -> bool:
    try:
        TokenCache(folder)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return True


def _build(folder: Path, sources: list[SourceFile], tokenizer: Tokenizer) -> None:
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    digest = hashlib.sha256()
    tokens = documents = largest_id = 0
    in_document = False
    with (folder / "tokens.bin").open("wb") as token_file, (folder / "documents.bin").open("wb") as document_file:
        for batch in _batched(_read_chunks(sources, tokenizer)):
            encoded = tokenizer.encode_all([chunk for chunk in batch if chunk is not None])
            ids: list[int] = []
            ends = []
            for chunk in batch:
                if chunk is None:
                    ids.append(tokenizer.eos_id)
                    ends.append(tokens + len(ids))
                else:
                    ids += [] if in_document else tokenizer.prefix
                    ids += next(encoded)
                in_document = chunk is not None
            array = np.array(ids, dtype)
            token_file.write(array.data)
            digest.update(array.data)
            document_file.write(np.array(ends, OFFSET_DTYPE).data)
            tokens, documents = tokens + len(ids), documents + len(ends)
            largest_id = max(largest_id, int(array.max(initial=0)))
    if not documents:
        raise UsageError(f"there is no text in {sources[0].path}{' or the other files' if sources[1:] else ''}.")
    manifest = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype.str,
        "tokens": tokens,
        "documents": documents,
        "largest_id": largest_id,
        "sha256": digest.hexdigest(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def _read_chunks(sources: list[SourceFile], tokenizer: Tokenizer) -> Iterator[str | None]:
    """Yields each document's chunks, followed by None. Skips empty documents."""
    sizes = [source.path.stat().st_size for source in sources]
    bytes_before = 0
    with console.ProgressBar("Tokenizing", sum(sizes), as_percentage=True) as bar:
        for source, size in zip(sources, sizes, strict=True):
            for document in read_documents(source, lambda position: bar.show(bytes_before + position)):  # noqa: B023
                chunk = None
                for chunk in split_into_chunks(document, tokenizer.encode):
                    yield chunk
                if chunk is not None:
                    yield None
            bytes_before += size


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
        if pending and (halves := _split_safely(pending, encode)):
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
