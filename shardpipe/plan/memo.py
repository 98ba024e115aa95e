"""Keeps the part of a plan that is in use."""

from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """The latest result of a pure function."""

    def __init__(self) -> None:
        self._latest: dict[Key, Value] = {}

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        if (value := self._latest.get(key)) is None:
            self._latest = {}  # first, so that the old result is not in memory beside the new
            value = make(key)
            self._latest = {key: value}
        return value

    def prepare(self, key: Key, make: Callable[[Key], Value]) -> None:
        """A hint that `key` will be asked for next. A subclass may start on it."""
