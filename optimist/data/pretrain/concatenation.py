"""Several runs of tokens as one, for the sources that are made of files or shards."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


class Concatenation:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.starts = list(itertools.accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, position: int) -> tuple[int, int]:
        """The part that has a position, and the position within it."""
        index = bisect.bisect(self.starts, position) - 1
        return index, position - self.starts[index]

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each part that a range overlaps, and the range within it."""
        while start < stop:
            index, offset = self.locate(start)
            size = min(stop, self.starts[index + 1]) - start
            yield index, offset, offset + size
            start += size

    def read(self, start: int, stop: int, read_part: Callable[[int, int, int], np.ndarray]) -> np.ndarray:
        arrays = [read_part(*piece) for piece in self.pieces(start, stop)]
        return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, np.int64), *arrays], dtype=np.int64)


class DocumentEnds(Sequence[int]):
    """The ends of all parts' documents, read on demand. A split by position needs only a few of them."""

    def __init__(self, tokens: Concatenation, counts: Sequence[int], end_in_part: Callable[[int, int], int]) -> None:
        self.tokens = tokens
        self.documents = Concatenation(counts)
        self.end_in_part = end_in_part

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        part, document = self.documents.locate(chosen)
        return self.tokens.starts[part] + self.end_in_part(part, document)

    def tolist(self) -> list[int]:
        return self[:]
