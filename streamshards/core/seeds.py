"""Randomness that is the same on every machine and with every version of NumPy.

Saved states rely on these functions: a change to one is a change of the state format.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_MASK = (1 << 64) - 1
_AT_A_TIME = 480  # NumPy keeps the GIL for up to 500 numbers


def stable_hash(*parts: int | str | None) -> int:
    digest = hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(seed: int, counter: int) -> int:
    """Output number `counter` of the SplitMix64 generator that starts at `seed`."""
    value = (seed + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def salt_again(salt: int, times_before: int) -> int:
    """A sample that comes again in one epoch gets new draws."""
    return scramble(salt, times_before) if times_before else salt


def repeats_among(names: Sequence[str]) -> dict[int, int]:
    """For each place at which a name comes again: how often it came before."""
    seen: Counter[str] = Counter()
    repeats = {}
    for place, name in enumerate(names if len(set(names)) < len(names) else ()):
        if seen[name]:
            repeats[place] = seen[name]
        seen[name] += 1
    return repeats


def uniform(seed: int, counter: int) -> float:
    return (scramble(seed, counter) >> 11) / (1 << 53)


def uniforms(seed: int, first: int) -> Iterator[float]:
    """`uniform(seed, counter)` from the counter `first` on, worked out many at a time."""

    def block(start: int) -> list[float]:
        counters: Any = np.arange(start, start + _AT_A_TIME, dtype=np.uint64)
        draws: Any = uniform(seed, counters)  # its arithmetic holds for an array as for a number
        return list(draws.tolist())

    return itertools.chain.from_iterable(map(block, itertools.count(first, _AT_A_TIME)))


def permuted(index: int, size: int, seed: int) -> int:
    """Entry `index` of a seeded permutation of `range(size)`, in constant memory."""
    # A Feistel network permutes a power of four; walking its cycle leads back into the range.
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(4):
            left, right = right, left ^ scramble(seed, right << 2 | turn) & low
        index = left << half | right
        if index < size:
            return index
