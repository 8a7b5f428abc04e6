"""Goldfish loss: a passage always loses the same targets, so the model cannot learn it by heart."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FNV_OFFSET = 2166136261
FNV_PRIME = np.uint32(16777619)


def context_hashes(tokens: ArrayLike, h: int) -> NDArray[np.uint32]:
    """For each position, FNV-1a-32 of the `h` tokens before it: 4 little-endian bytes and 0xFF each."""
    octets = np.ascontiguousarray(tokens, dtype="<u4").view(np.uint8).reshape(-1, 4)
    hashes = np.full(len(octets), FNV_OFFSET, np.uint32)
    for back in range(min(h, len(octets) - 1), 0, -1):
        for octet in (*octets[:-back].T, np.uint8(0xFF)):
            hashes[back:] = (hashes[back:] ^ octet) * FNV_PRIME
    return hashes


def dropped(tokens: ArrayLike, k: int, h: int) -> NDArray[np.bool_]:
    """Which of a document's tokens take no loss: about one in `k`."""
    return np.equal(context_hashes(tokens, h) % k, 0)
