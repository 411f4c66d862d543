"""Seeds that follow from names, so that no random draw depends on the draws before it."""

import hashlib


def derive_seed(key: str) -> int:
    """The keys and this hash are part of the checkpoint format: a resumed run must draw the same numbers."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
