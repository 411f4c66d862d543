"""Where the documents in a sample start, for `data.mask_documents`. Only what a sample needs is read."""

import bisect
import functools
from collections.abc import Iterator

import numpy as np

from args import UsageError
from optimist.data.pretrain.splitting import Spans
from optimist.data.pretrain.token_cache import TokenCache
from optimist.data.pretrain.windows import TokenRange
from optimist.data.tokenizer import Tokenizer

CACHED_ENDS = 1 << 14  # the upper levels of the binary search
SEARCHED_TOKENS = 1 << 22


class DocumentStarts:
    """A `FindStarts`. Ids that were tokenized elsewhere may hold several documents in one record, or have no index."""

    def __init__(self, name: str, tokens: TokenRange, tokenizer: Tokenizer | None) -> None:
        self.tokens = tokens
        self.source = tokens.source.source if isinstance(tokens.source, Spans) else tokens.source
        ends = self.source.document_ends
        self.documents = 0 if ends is None else len(ends)
        self.end_of = functools.lru_cache(CACHED_ENDS)(lambda document: int(ends[document]))  # type: ignore[index]
        is_text = isinstance(self.source, TokenCache) and getattr(self.source, "tokenizer", tokenizer) is not None
        self.tokenizer = None if is_text else tokenizer
        self.last_id = tokenizer.eos_id if is_text and tokenizer else None
        if not self.documents:
            self._check_has_markers(name)

    def __call__(self, start: int, ids: np.ndarray) -> np.ndarray:
        is_start = self._marked(ids)
        offset = 0
        may_end = self.last_id is None or self.last_id in ids
        for first, stop in self._in_source(self.tokens.start + start, len(ids)):
            is_start[offset] = True  # what came before it went to another split
            document = bisect.bisect(range(self.documents), first, key=self.end_of) if may_end else self.documents
            while document < self.documents and (end := self.end_of(document)) < stop:
                is_start[offset + end - first] = True
                document += 1
            offset += stop - first
        return 1 + np.flatnonzero(is_start[1:])

    def _in_source(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        spans = self.tokens.source
        return spans.pieces(start, start + count) if isinstance(spans, Spans) else iter([(start, start + count)])

    def _marked(self, ids: np.ndarray) -> np.ndarray:
        is_start = np.zeros(len(ids), bool)
        if self.tokenizer:
            is_start[1:] = ids[:-1] == self.tokenizer.eos_id
            if self.tokenizer.bos_id not in (None, self.tokenizer.eos_id):
                is_start |= ids == self.tokenizer.bos_id
        return is_start

    def _check_has_markers(self, name: str) -> None:
        problem = f"data.mask_documents cannot apply: {name} has no index of its documents"
        if self.tokenizer is None:
            raise UsageError(
                f"{problem}. Give its --tokenizer_dir, whose end-of-text token marks them.", "data.mask_documents"
            )
        count = min(len(self.source), SEARCHED_TOKENS)
        blocks = (self.source.read(at, min(count, at + (1 << 16))) for at in range(0, count, 1 << 16))
        if not any(self._marked(np.append(block, -1)).any() for block in blocks):
            marker = f"the end-of-text id {self.tokenizer.eos_id:,}"
            raise UsageError(
                f"{problem}, and {marker} is not in its first {count:,} tokens. Check --tokenizer_dir.",
                "data.mask_documents",
            )
