"""Token cache 1, which has one folder for a whole corpus, and the caches that spelled special tokens out."""

import functools
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.readers import read_documents
from optimist.data.sources import SourceFile
from optimist.data.tokenizer import Tokenizer
from optimist.utils import console, files


class WholeCorpusCache:
    def __init__(self, folder: Path) -> None:
        """Raises `OSError`, `ValueError` or `KeyError` if the cache is incomplete."""
        manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        files.check_format_version(folder, manifest["format_version"], 1)
        self.folder = folder
        self.digest: str = manifest["sha256"]
        self.max_token_id: int | None = manifest["largest_id"]
        self.tokens = np.memmap(folder / "tokens.bin", manifest["dtype"], "r", shape=manifest["tokens"])
        self.document_ends: Any = np.memmap(folder / "documents.bin", "<i8", "r", shape=manifest["documents"])
        self.fingerprint = self.digest[:24]

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.tokens[start:stop]

    def all_document_ends(self) -> np.ndarray:
        return np.asarray(self.document_ends)

    def is_intact(self, eos_id: int) -> bool:
        """It has one checksum, so this reads it all."""
        if files.sha256(self.folder / "tokens.bin") != self.digest:
            return False
        ends = self.document_ends
        is_ordered = ends[0] > 0 and ends[-1] == len(self) and (ends[1:] > ends[:-1]).all()
        return bool(is_ordered and (self.tokens[ends - 1] == eos_id).all())


def has_markers(source: SourceFile, tokenizer: Tokenizer, cached: Path) -> bool:
    """Whether a release's tokens for the file, in `cached`, are no longer what it is read as. It is searched once."""
    record = cached.with_name(f".{cached.name}.searched")
    key = files.fingerprint(source.stamp())
    answers = _answers(record)
    if key not in answers:
        answers[key] = any(_is_marked(document, source, tokenizer) for document in read_documents(source))
        with suppress(OSError), record.open("a") as file:  # a cache may be read-only
            file.write(f"{key} {answers[key]}\n")
    return answers[key]


def _is_marked(document: Iterable[str], source: SourceFile, tokenizer: Tokenizer) -> bool:
    markers, tail = tokenizer.end_of_text_markers, ""
    for block in document:
        if not tail and tokenizer.starts_with_special_token(block):
            return True
        tail = tail[-256:] + block
        if source.format == "text" and any(marker in tail for marker in markers):
            return True
    return tail.rstrip().endswith(tuple(markers))


@functools.cache
def _answers(record: Path) -> dict[str, bool]:
    lines = map(str.split, record.read_text().splitlines()) if record.exists() else ()
    return {words[0]: words[1] == "True" for words in lines if words[1:] in (["True"], ["False"])}


def find_cache(root: Path, tokenizer_fingerprint: str, eos_id: int, stamps: Iterable[Any]) -> WholeCorpusCache | None:
    """That of the files with these stamps, if there is one and it is undamaged."""
    if not (root / "tokens").is_dir():
        return None
    folder = root / "tokens" / files.fingerprint([1, tokenizer_fingerprint, list(stamps)])
    if not folder.exists():
        return None
    try:
        cache = WholeCorpusCache(folder)
        if cache.is_intact(eos_id):
            return cache
    except UsageError:
        raise
    except (OSError, KeyError, TypeError, ValueError):
        pass
    console.warn(f"the token cache {folder} is damaged, and is not used. You can delete it.")
    return None
