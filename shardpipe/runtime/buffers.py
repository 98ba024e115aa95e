"""Memory for batches, used again once the last tensor on it is gone.

The kernel clears every page that it hands out, which costs up to a tenth of decoding into it.
"""

import weakref
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

MIN_BYTES = 1 << 20  # less is recycled well enough by malloc
SPARES = 2  # of each capacity

Bytes = NDArray[np.uint8]


class Buffers:
    def __init__(self) -> None:
        self._free: defaultdict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=SPARES))

    def allocate(self, size: int) -> Bytes:
        if size < MIN_BYTES:
            return np.empty(size, np.uint8)
        capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
        free = self._free[capacity]
        try:
            memory = free.pop()  # with no test first: another thread may take it in between
        except IndexError:
            memory = np.empty(capacity, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, size)  # every view of it keeps it alive
        weakref.finalize(lent, free.append, memory)
        return lent
