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
CHARACTERS_AT_ONCE = 1 << 21
PIECES_AT_ONCE = 1 << 13
OFFSET_DTYPE = np.dtype("<i8")


class TokenCache:
    def __init__(self, folder: Path) -> None:
        """Raises `OSError`, `ValueError` or `KeyError` where the folder is not whole."""
        manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        files.refuse_newer(folder, manifest["format_version"], FORMAT_VERSION)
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
    """The corpus's tokens. They are built once for each state of its files and tokenizer."""
    key = files.fingerprint([FORMAT_VERSION, tokenizer.fingerprint, [source.stamp() for source in sources]])
    folder = cache / "tokens" / key
    return TokenCache(files.cached_folder(folder, lambda staging: _build(staging, sources, tokenizer), _is_whole))


def _is_whole(folder: Path) -> bool:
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
        for batch in _in_batches(_pieces_and_ends(sources, tokenizer)):
            encoded = tokenizer.encode_all([piece for piece in batch if piece is not None])
            ids: list[int] = []
            ends = []
            for piece in batch:
                if piece is None:
                    ids.append(tokenizer.eos_id)
                    ends.append(tokens + len(ids))
                else:
                    ids += [] if in_document else tokenizer.prefix
                    ids += next(encoded)
                in_document = piece is not None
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


def _pieces_and_ends(sources: list[SourceFile], tokenizer: Tokenizer) -> Iterator[str | None]:
    """Each document's pieces, and then None. Empty documents are passed over."""
    sizes = [source.path.stat().st_size for source in sources]
    bytes_before = 0
    with console.ProgressBar("Tokenizing", sum(sizes), as_percentage=True) as bar:
        for source, size in zip(sources, sizes, strict=True):
            for document in read_documents(source, lambda position: bar.show(bytes_before + position)):  # noqa: B023
                piece = None
                for piece in pieces(document, tokenizer.encode):
                    yield piece
                if piece is not None:
                    yield None
            bytes_before += size


def _in_batches(items: Iterator[str | None]) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += len(item or "")
        if characters >= CHARACTERS_AT_ONCE or len(batch) >= PIECES_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch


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
