"""Memory for batches, used again once the last tensor on it is gone.

The kernel clears every page that it hands out, which costs up to a tenth of decoding into it.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Memory = Any  # any writable buffer


class BufferPool:
    """Lends arrays, and takes each one's memory back when its last view is gone.

    Args:
        new: Makes memory of a capacity, or returns None if it will make no more.
        min_bytes: Smaller arrays are left to malloc, as are those for which `new` has no memory.
        most_idle: The most buffers of one capacity that are kept while nobody uses them.
    """

    def __init__(
        self, new: Callable[[int], Memory | None], min_bytes: int, most_idle: int | None = None
    ) -> None:
        self._new, self._min_bytes = new, min_bytes
        self._idle: defaultdict[int, deque[Memory]] = defaultdict(lambda: deque(maxlen=most_idle))
        self._loans: dict[int, weakref.finalize[Any, Bytes]] = {}  # by the id of their memory

    @classmethod
    def private(cls) -> "BufferPool":
        """For batches that stay in this process."""
        return cls(lambda capacity: np.empty(capacity, np.uint8).data, 1 << 20, most_idle=2)

    def allocate(self, size: int) -> Bytes:
        """Any thread may call this."""
        if size < self._min_bytes:
            return np.empty(size, np.uint8)
        capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
        idle = self._idle[capacity]
        try:
            memory = idle.pop()  # with no test first: another thread may take it in between
        except IndexError:
            if (memory := self._new(capacity)) is None:
                return np.empty(size, np.uint8)
        whole = np.frombuffer(memory, np.uint8)  # every view of it keeps it alive
        self._loans[id(memory)] = weakref.finalize(whole, _take_back, memory, idle, self._loans)
        return whole[:size]

    def in_use(self) -> list[tuple[Memory, Bytes]]:
        """Each buffer that is lent, and the array that covers it."""
        loans = filter(None, [loan.peek() for loan in self._loans.copy().values()])
        return [(arguments[0], whole) for whole, _, arguments, _ in loans]

    def retire(self, memory: Memory) -> None:
        """Never lend a buffer that is in use again."""
        self._loans.pop(id(memory)).detach()


def _take_back(memory: Memory, idle: deque[Memory], loans: dict[int, Any]) -> None:
    del loans[id(memory)]
    idle.append(memory)
