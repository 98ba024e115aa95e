"""Keeps the plan that is in use, and works out the next one on a thread."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """A cache of two results of a pure function. NumPy lets the trainer run in the meantime."""

    def __init__(self) -> None:
        self._present: dict[Key, Value] = {}
        self._coming: dict[Key, tuple[threading.Thread, list[Value]]] = {}

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        if (value := self._present.get(key)) is not None:
            return value
        self._present = {}  # first, so that three are never in memory together
        thread, results = self._coming.pop(key, (None, []))
        if thread:
            thread.join()  # in a forked child, at once and with no result
        value = results.pop() if results else make(key)
        self._present = {key: value}
        return value

    def prepare(self, key: Key, make: Callable[[Key], Value]) -> None:
        if key not in self._coming and key not in self._present:
            results: list[Value] = []
            thread = threading.Thread(target=lambda: results.append(make(key)))
            self._coming = {key: (thread, results)}
            thread.start()
