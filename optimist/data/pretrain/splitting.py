"""Divides a corpus's tokens into the training, validation and test parts of `data.split`."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from args import DataArgs
from optimist.data import spreading
from optimist.data.pretrain.token_cache import TokenCache
from optimist.interfaces import TokenSource
from optimist.utils import files

SHORTEST_PIECE = 1024
PIECES_IN_A_PART = 64
TOKENS_PER_READ = 1 << 22
_PARTS = ("train", "val", "test")


class Spans:
    """Some spans of a source's tokens, as one `TokenSource`."""

    document_ends: Any = None

    def __init__(self, source: TokenSource, spans: np.ndarray) -> None:
        self.source = source
        self.spans = spans
        self.ends = np.cumsum(spans[:, 1] - spans[:, 0])
        self.max_token_id = source.max_token_id
        self.identify()

    def identify(self) -> None:
        """Again if the source's fingerprint has changed."""
        digest = hashlib.sha256(self.spans.astype("<i8").tobytes()).hexdigest()
        self.fingerprint = files.fingerprint([self.source.fingerprint, digest])

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def read(self, start: int, stop: int) -> np.ndarray:
        arrays = [self.source.read(*piece) for piece in self.pieces(start, stop)]
        return np.concatenate(arrays) if arrays else np.zeros(0, np.int64)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where a range of these tokens is in the source."""
        while start < stop:
            index = np.searchsorted(self.ends, start, side="right")
            shift, end = int(self.spans[index, 1] - self.ends[index]), min(stop, int(self.ends[index]))
            yield start + shift, end + shift
            start = end


def splits_by_position(source: TokenSource, data: DataArgs) -> bool:
    """An explicit split of ids that were tokenized elsewhere means what it does in Megatron."""
    if data.split_by:
        return data.split_by == "position"
    return data.split is not None and not isinstance(source, TokenCache)


def split_bounds(document_ends: Sequence[int] | np.ndarray, weights: tuple[float, ...]) -> tuple[list[int], bool]:
    """Consecutive parts' bounds in tokens, and whether they are between documents: they are if each gets one."""
    shares = [total / sum(weights) for total in itertools.accumulate(weights, initial=0.0)]
    documents = [round(share * len(document_ends)) for share in shares]
    sizes = [stop - start for start, stop in itertools.pairwise(documents)]
    if all(size or not weight for size, weight in zip(sizes, weights, strict=True)):
        return [int(document_ends[count - 1]) if count else 0 for count in documents], True
    return [round(share * int(document_ends[-1])) for share in shares], False


def spread_split(source: TokenSource, data: DataArgs) -> list[Spans]:
    """Text is read once, to find its duplicates. Other sources are not read."""
    weights = data.split_weights()
    if not isinstance(source, TokenCache):
        return [Spans(source, spans) for spans in spreading.spread_spans(len(source), weights)]

    def build(folder: Path) -> None:
        np.savez(folder / "spans.npz", **dict(zip(_PARTS, _spread_documents(source, weights), strict=True)))  # type: ignore[arg-type]

    key = files.fingerprint([source.fingerprint, len(source.document_ends), [each / sum(weights) for each in weights]])
    folder = files.cached_folder(files.cache_root(data.cache_dir) / "splits" / key, build, lambda at: bool(_load(at)))
    return [Spans(source, spans) for spans in _load(folder)]


def _load(folder: Path) -> list[np.ndarray]:
    """Empty if it is missing or damaged. The archive has checksums."""
    try:
        with (folder / "spans.npz").open("rb") as file, np.load(file) as archive:
            return [archive[name] for name in _PARTS]
    except Exception:  # zipfile and NumPy raise many kinds
        return []


def _spread_documents(source: TokenCache, weights: tuple[float, ...]) -> list[np.ndarray]:
    """A document that would fill much of a held-out part is cut into pieces, the same way in each copy."""
    smallest = min(filter(None, weights[1:])) / sum(weights) * len(source)
    documents = source.all_document_ends()
    ends = _piece_ends(documents, max(SHORTEST_PIECE, int(smallest / PIECES_IN_A_PART)))
    if not spreading.is_enough(len(ends), weights):
        ends = _piece_ends(documents, max(2, int(smallest)))
    keys = np.empty(len(ends), np.uint64)
    index = start = 0
    while index < len(ends):
        stop = max(index + 1, int(np.searchsorted(ends, start + TOKENS_PER_READ)))
        ids = source.read(start, int(ends[stop - 1])).astype("<u4")
        bounds = itertools.pairwise([0, *(ends[index:stop] - start).tolist()])
        keys[index:stop] = [spreading.key_of(ids[first:end].tobytes()) for first, end in bounds]
        index, start = stop, int(ends[stop - 1])
    return spreading.spans_by_part(ends, spreading.spread_parts(keys, weights))


def _piece_ends(document_ends: np.ndarray, longest: int) -> np.ndarray:
    """Each document is cut into equal pieces of at most that length."""
    lengths = np.diff(document_ends, prepend=0)
    long = np.flatnonzero(lengths > longest)
    cuts = [
        end - length + np.arange(1, pieces) * length // pieces
        for end, length, pieces in zip(document_ends[long], lengths[long], -(-lengths[long] // longest), strict=True)
    ]
    return np.sort(np.concatenate([document_ends, *cuts]))
