"""Random numbers that never change: hashes of a key and a counter, in integer arithmetic.

NumPy's generators may change their output between releases, which would move every checkpoint.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Ints, chunks_of, numbers_in

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64)


@lru_cache(64)
def derive(*parts: int | str) -> int:
    """A 64-bit key for one purpose. Unlike a sum, (1, 0) and (0, 1) have nothing in common."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "little")


def draws(key: int | Ints, counters: Ints) -> NDArray[np.uint64]:
    """The SplitMix64 output for each counter. It is a bijection: no two counters draw alike."""
    x: NDArray[np.uint64] = counters.astype(np.uint64) * _GOLDEN + np.asarray(key, np.uint64)
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> np.uint64(31)
    return x


def permutation(key: int, length: int) -> Ints:
    """0 to `length` - 1 in random order. Draws never tie, so every sorting method agrees."""
    return np.argsort(draws(key, np.arange(length)))


def in_order_of_draws(keys: Ints, counters: range) -> Iterator[tuple[slice, Ints]]:
    """[key, place]: the counters, sorted by what they draw, for a stretch of places at a time.

    Sorting the draws and undoing them is several times quicker than `argsort`, in half the memory.
    """
    drawn = np.empty((len(keys), len(counters)), np.uint64)
    stretches = list(chunks_of(len(counters), max(1, CHUNK // len(keys))))
    for some in stretches:
        drawn[:, some] = draws(keys, counters.start + numbers_in(some))
    drawn.sort(axis=1)
    for some in stretches:
        yield some, _counters(keys, drawn[:, some])


def _counters(keys: Ints, drawn: NDArray[np.uint64]) -> Ints:
    """The reverse of `draws`."""
    x = drawn ^ drawn >> np.uint64(31) ^ drawn >> np.uint64(62)
    for shift, factor in _ROUNDS[::-1]:
        x *= np.uint64(pow(int(factor), -1, 1 << 64))
        x ^= x >> shift ^ x >> (shift + shift)
    counters: Ints = (x - keys) * np.uint64(pow(int(_GOLDEN), -1, 1 << 64))
    return counters.view(np.int64)


def golden_stride(count: int) -> int:
    """Strides of this length visit each of `count` points once, evenly spread at every moment."""
    stride = count * 618_034 // 1_000_000
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride
