"""`data.split_by sample`: held-out parts from all over the data. Stored runs depend on this very choice."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

TRAIN, VAL, TEST = range(3)


def part_sizes(count: int, weights: Sequence[float]) -> list[int]:
    """How many of `count` things each part gets. Training gets at least one."""
    bounds = [min(count, max(1, round(count * total / sum(weights)))) for total in itertools.accumulate(weights)]
    return [stop - start for start, stop in itertools.pairwise([0, *bounds])]


def is_enough(count: int, weights: Sequence[float]) -> bool:
    return all(size or not weight for size, weight in zip(part_sizes(count, weights), weights, strict=True))


def largest_group(count: int, weights: Sequence[float]) -> int:
    """More copies than this would make up a held-out part on their own."""
    return max(2, min(filter(None, part_sizes(count, weights)[1:]), default=0) // 4)


def spread_parts(keys: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """The part of each unit. Those with equal keys share theirs.

    The distinct units are divided into equal stretches, and one of each is held out. It is not always the stretch's
    last, since rows often repeat a pattern.
    """
    _, firsts, groups, copies = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    by_units, by_groups = part_sizes(len(keys), weights), part_sizes(len(firsts), weights)
    val, test = (max(size, min(1, wanted)) for size, wanted in zip(by_groups[1:], by_units[1:], strict=True))
    held = min(val + test, len(firsts) - 1)
    in_order = np.argsort(firsts)
    small = in_order[copies[in_order] <= largest_group(len(keys), weights)]
    candidates = small if len(small) >= max(held, len(firsts) / 2) else in_order

    parts = np.full(len(firsts), TRAIN, np.int8)
    for slot in range(held):
        start, stop = (len(candidates) * each // held for each in (slot, slot + 1))
        is_test = (slot + 1) * test // (val + test) > slot * test // (val + test)
        parts[candidates[start + _draw(slot) % (stop - start)]] = TEST if is_test else VAL
    return parts[groups]


def spread_spans(tokens: int, weights: Sequence[float]) -> list[np.ndarray]:
    """Each part's (start, stop) rows, for tokens that are not read. More held-out tokens give more and longer spans."""
    shares = np.array([0, weights[TRAIN] / 2, weights[VAL], weights[TEST], weights[TRAIN] / 2]).cumsum() / sum(weights)
    smallest = min(filter(None, weights[1:]), default=0) / sum(weights) * tokens
    stretches = min(1024, max(1, round(smallest**0.5 / 4)))
    bounds = np.rint((np.arange(stretches)[:, None] + shares) * (tokens / stretches)).astype(np.int64)
    parts = np.tile([TRAIN, VAL, TEST, TRAIN], stretches)
    return spans_by_part(bounds[:, 1:].ravel(), parts)


def spans_by_part(ends: np.ndarray, parts: np.ndarray) -> list[np.ndarray]:
    """From where each unit ends. Neighbors of one part become one span."""
    last = np.flatnonzero(np.append(parts[1:] != parts[:-1], True))
    spans = np.stack([np.append(0, ends[last[:-1]]), ends[last]], axis=1)
    return [spans[(parts[last] == part) & (spans[:, 0] < spans[:, 1])] for part in (TRAIN, VAL, TEST)]


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _draw(slot: int) -> int:
    return key_of(b"%d" % slot)
