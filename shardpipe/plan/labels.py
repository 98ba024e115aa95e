"""The bucket of every visit, kept deflated: a byte for each would be most of a plan's memory."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints

OPEN_CHUNKS = 8  # kept inflated, so that a small window does not pay for a whole chunk


class Labels:
    """A read-only array, made from chunks of `CHUNK` values, and read in slices."""

    def __init__(self, chunks: Iterable[Ints], dtype: np.dtype[Any]) -> None:
        deflated = list(map(_deflate, chunks))
        self._chunk = lru_cache(OPEN_CHUNKS)(
            lambda number: np.frombuffer(zlib_ng.decompress(deflated[number]), dtype)
        )

    def between(self, start: int, stop: int) -> Ints:
        first = start // CHUNK
        parts = [
            self._chunk(number)[max(0, start - number * CHUNK) : stop - number * CHUNK]
            for number in range(first, max(first + 1, -(-stop // CHUNK)))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _deflate(chunk: Ints) -> bytes:
    # Shuffled labels hold no long matches, and looking for some would take most of the time.
    deflater = zlib_ng.compressobj(strategy=zlib_ng.Z_HUFFMAN_ONLY)
    return deflater.compress(chunk.data) + deflater.flush()
