"""Token files as one `TokenSource`."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.pretrain.concatenation import Concatenation, DocumentEnds
from optimist.data.pretrain.token_files.layouts import LayoutReader
from optimist.data.ranges import RangeReader
from optimist.data.sources import SourceFile
from optimist.errors import RankError
from optimist.storage.remote import RemotePath

SAMPLED_BLOCKS = 32
MOST_SAMPLED_BLOCKS = 512
SAMPLED_TOKENS = 16
REMOTE_THREADS = 32


class TokenFiles:
    """Opening them reads only their headers.

    Attributes:
        id_limit: The rows of the model's embedding, once they are known. Ids are checked against it as they are read.
    """

    max_token_id: int | None = None

    def __init__(self, sources: list[SourceFile], token_dtype: str | None) -> None:
        self.reader = RangeReader()
        self.id_limit = math.inf
        self.is_remote = any(isinstance(source.path, RemotePath) for source in sources)
        layouts = LayoutReader(self.reader, token_dtype)
        try:
            self.layouts = self._map(lambda source: layouts.layout(source.path, source.index), sources)
        except OSError as error:
            raise UsageError(f"cannot read {error.filename or error}: {error.strerror}.") from error
        self.tokens = Concatenation([layout.tokens for layout in self.layouts])
        if not len(self):
            raise UsageError(f"there are no tokens in {sources[0].path}{' or the other files' if sources[1:] else ''}.")
        counts = [layout.documents for layout in self.layouts if layout.documents is not None]
        has_documents = len(counts) == len(self.layouts)
        self.document_ends: Any = DocumentEnds(self.tokens, counts, self._document_end) if has_documents else None
        self.fingerprint = self._fingerprint()

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.tokens.read(start, stop, self._read_checked)

    def _fingerprint(self) -> str:
        """Of the files' lengths and of a sample of their ids, since reading them all may take days."""
        blocks = min(MOST_SAMPLED_BLOCKS, max(SAMPLED_BLOCKS, len(self.layouts)))
        starts = sorted({block * max(0, len(self) - SAMPLED_TOKENS) // (blocks - 1) for block in range(blocks)})
        samples = self._map(lambda at: self.tokens.read(at, min(len(self), at + SAMPLED_TOKENS), self._read), starts)
        ids = np.concatenate([self.tokens.starts, *samples], dtype="<i8", casting="unsafe")
        return hashlib.sha256(ids.tobytes()).hexdigest()[:24]

    def _map(self, function: Any, items: list) -> list:
        if not self.is_remote:
            return list(map(function, items))
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            return list(pool.map(function, items))

    def _read(self, index: int, start: int, stop: int) -> np.ndarray:
        layout = self.layouts[index]
        size = (stop - start) * layout.dtype.itemsize
        content = self.reader.read(layout.path, layout.offset + start * layout.dtype.itemsize, size)
        if len(content) < size:
            raise RankError(f"{layout.path} has been truncated since the run started.")
        return np.frombuffer(content, layout.dtype).astype(np.int64)

    def _read_checked(self, index: int, start: int, stop: int) -> np.ndarray:
        ids = self._read(index, start, stop)
        layout = self.layouts[index]
        if ids.min() < 0 or ids.max() >= self.id_limit:
            place = int(np.argmax((ids < 0) | (ids >= self.id_limit)))
            advice = "data.token_dtype, " if layout.format == "bare array" else ""
            raise RankError(
                f"{layout.path} has the token id {ids[place]:,} at position {start + place:,}, which is outside the "
                f"model's vocabulary{f' of {self.id_limit:,}' if self.id_limit < math.inf else ''}. "
                f"Check {advice}tokenizer_dir and model_config.vocab_size."
            )
        return ids

    def _document_end(self, index: int, document: int) -> int:
        layout = self.layouts[index]
        assert layout.document_end is not None
        end = layout.document_end(document)
        if not 0 <= end <= layout.tokens:
            raise UsageError(f"the index of {layout.path} is damaged: a document ends at token {end:,}.")
        return end
