"""Goldfish loss (Hans et al., 2024): a passage always loses the same targets, so the model cannot recite it."""

import numpy as np

CONTEXT = 13
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def dropped(tokens: np.ndarray, start: int, stop: int, k: int) -> np.ndarray:
    """For each of tokens[start:stop], whether a hash of the 13 before it is 0 modulo k. The first 13 are kept.

    A resumed run must drop what it dropped before, so the hash is part of the checkpoint format.
    """
    first = min(max(start, CONTEXT), stop)
    hashes = np.zeros(stop - first, np.uint64)
    for back in range(CONTEXT, 0, -1) if len(hashes) else ():
        hashes = (hashes + tokens[first - back : stop - back].astype(np.uint64) + np.uint64(1)) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return np.concatenate([np.zeros(first - start, bool), hashes % np.uint64(k) == 0])
