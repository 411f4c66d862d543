"""Goldfish loss (Hans et al., 2024): always drops the same targets of a passage, to prevent memorization."""

import numpy as np

CONTEXT = 13
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def drop_mask(tokens: np.ndarray, start: int, stop: int, k: int) -> np.ndarray:
    """A mask over tokens[start:stop]: true where the hash of the previous 13 tokens is 0 modulo k.

    The first 13 are kept. A resumed run must drop the same targets, so the hash must never change.
    """
    first = min(max(start, CONTEXT), stop)
    hashes = np.zeros(stop - first, np.uint64)
    if len(hashes):
        for back in range(CONTEXT, 0, -1):
            hashes = (hashes + tokens[first - back : stop - back].astype(np.uint64) + np.uint64(1)) * _MULTIPLIER
            hashes ^= hashes >> np.uint64(32)
    return np.concatenate([np.zeros(first - start, bool), hashes % np.uint64(k) == 0])
