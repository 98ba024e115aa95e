"""Random numbers that never change: hashes of a key and a counter, in integer arithmetic.

NumPy's generators may change their output between releases, which would move every checkpoint.
"""

import hashlib
import json
import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints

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


def golden_stride(count: int) -> int:
    """Strides of this length visit each of `count` points once, evenly spread at every moment."""
    stride = count * 618_034 // 1_000_000
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride
