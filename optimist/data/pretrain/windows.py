"""Cuts a corpus's tokens into samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from optimist.data import goldfish
from optimist.errors import RankError
from optimist.interfaces import IGNORE_INDEX, Batch, TokenSource

FindStarts = Callable[[int, np.ndarray], np.ndarray]
"""From a position and the ids from there on, to the indices among those at which a document starts. Never 0."""


@dataclass(frozen=True)
class TokenRange:
    """A part of a `TokenSource`, which can be sliced like an array."""

    source: TokenSource
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        ids = np.asarray(self.source.read(self.start + start, self.start + stop))
        if ids.shape != (stop - start,) or ids.dtype.kind not in "iu":
            name = type(self.source).__name__
            raise RankError(f"{name}.read must return {stop - start} integers, not {ids.dtype} of shape {ids.shape}.")
        return ids


class Windows:
    """Concatenated documents, cut into samples of `length` targets. With `keep_tail` a short last one is padded.

    With `find_starts`, a batch is one packed row, in which each document is a sequence of its own.
    """

    def __init__(
        self,
        tokens: np.ndarray | TokenRange,
        length: int,
        keep_tail: bool = False,
        goldfish_k: int | None = None,
        find_starts: FindStarts | None = None,
    ) -> None:
        self.find_starts = find_starts
        self.tokens = tokens
        self.length = length
        self.goldfish_k = goldfish_k
        self.count, tail = divmod(max(0, len(tokens) - 1), length)
        if keep_tail and tail:
            self.count += 1

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: Sequence[int]) -> Batch:
        inputs = np.zeros((len(indices), self.length), np.int64)
        targets = np.full_like(inputs, IGNORE_INDEX)
        tokens, columns, starts = 0, [], []
        for row, index in enumerate(indices):
            start = index * self.length
            context = min(start, goldfish.CONTEXT) if self.goldfish_k else 0
            ids = np.asarray(self.tokens[start - context : start + self.length + 1])
            length = len(ids) - context - 1
            inputs[row, :length] = ids[context:-1]
            targets[row, :length] = ids[context + 1 :]
            if self.goldfish_k:
                targets[row, :length][goldfish.drop_mask(ids, context + 1, len(ids), self.goldfish_k)] = IGNORE_INDEX
            if self.find_starts:
                found = self.find_starts(start, ids[context:])
                targets[row, found - 1] = IGNORE_INDEX  # the next document's first token
                columns.append(row * self.length + np.arange(length))
                starts += [tokens, *(tokens + found[found < length])]
            tokens += length
        if not starts:
            return Batch(inputs, targets, tokens)
        kept = np.concatenate(columns)[None]
        return Batch(inputs.ravel()[kept], targets.ravel()[kept], tokens, np.split(np.arange(tokens), starts[1:]))
