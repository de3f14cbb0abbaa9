"""Randomness as a function of counters: no generator state to save, and the same on every NumPy."""

import hashlib

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 6


def stream(*parts: int | str) -> np.uint64:
    """A key for one use of randomness, such as `stream("order", seed, epoch)`."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def scramble(key: np.uint64 | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """64 random bits for each counter (SplitMix64)."""
    bits = counters.astype(np.uint64) * _GOLDEN + key
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(key: np.uint64, counters: np.ndarray, columns: int) -> np.ndarray:
    """A row of float32 numbers in [-1, 1) for each counter."""
    bits = scramble(scramble(key, counters)[:, None], np.arange(columns))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-23) - np.float32(1)


def shuffled(key: np.uint64 | np.ndarray, positions: np.ndarray, size: int | np.ndarray) -> np.ndarray:
    """The entries at `positions` of a random permutation of `range(size)`, which is never stored.

    A Feistel network permutes the smallest square that holds `size`. Whatever lands outside the range
    goes through the network again, which keeps the mapping one to one. Each position may have its own key and
    size.
    """
    sizes = np.broadcast_to(size, len(positions)).astype(np.uint64)
    sides = np.sqrt(sizes - np.uint64(1)).astype(np.uint64) + np.uint64(1)
    round_keys = scramble(np.broadcast_to(key, len(positions)), np.arange(_FEISTEL_ROUNDS)[:, None])
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        side = sides[pending]
        left, right = np.divmod(values[pending], side)
        for round_key in round_keys[:, pending]:
            left, right = right, (left + (scramble(round_key, right) >> np.uint64(1))) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)
