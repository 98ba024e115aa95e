"""Works out the next part of a plan on a thread. NumPy lets the trainer run in the meantime."""

import threading
from collections.abc import Callable

from shardpipe.plan.memo import Key, Memo, Value


class Lookahead(Memo[Key, Value]):
    """A `Memo` that starts on the next result as soon as it is told which that is."""

    def __init__(self) -> None:
        super().__init__()
        self._coming: dict[Key, tuple[threading.Thread, list[Value]]] = {}

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        def prepared(key: Key) -> Value:
            thread, results = self._coming.pop(key, (None, []))
            if thread:
                thread.join()  # in a forked child, at once and with no result
            return results.pop() if results else make(key)

        return super().get(key, prepared)

    def prepare(self, key: Key, make: Callable[[Key], Value]) -> None:
        if key not in self._coming and key not in self._latest:
            results: list[Value] = []
            thread = threading.Thread(target=lambda: results.append(make(key)))
            self._coming = {key: (thread, results)}
            thread.start()
