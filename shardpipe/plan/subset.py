"""Keeps the numbers of selected samples in a byte each, where an array would take four."""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints

PAGE = 256  # consecutive numbers, which differ only in their lowest byte


class Subset(NDArrayOperatorsMixin):
    """The numbers at which `flags` is True, in order. It reads like a one-dimensional array.

    Indexing works out only what is asked for. Operators and NumPy's functions make the whole array.
    """

    def __init__(self, flags: NDArray[np.bool_]) -> None:
        self.dtype = np.min_scalar_type(len(flags))
        self._low_bytes = np.empty(np.count_nonzero(flags), np.uint8)
        counts, done = [np.zeros(1, np.int64)], 0
        for start in range(0, len(flags), CHUNK):
            found = np.flatnonzero(flags[start : start + CHUNK])
            self._low_bytes[done : done + len(found)] = found.astype(np.uint8)
            counts.append(np.diff(found.searchsorted(np.arange(0, CHUNK + 1, PAGE))))
            done += len(found)
        self._before = np.cumsum(np.concatenate(counts))  # [page + 1]: the numbers on earlier pages

    def __len__(self) -> int:
        return len(self._low_bytes)

    def __getitem__(self, indexes: Ints | NDArray[np.bool_] | slice) -> Ints:
        low_bytes = self._low_bytes[indexes]
        if isinstance(indexes, slice):
            start, stop, step = indexes.indices(len(self))
            if step != 1 or start >= stop:
                return self[np.arange(start, stop, step)]
            first, last = self._pages_at(np.array([start, stop - 1]))
            counts = np.diff(self._before[first : last + 2].clip(start, stop))
            pages = np.repeat(np.arange(first, last + 1, dtype=self.dtype), counts)
        else:
            given = np.asarray(indexes)
            wanted = np.flatnonzero(given) if given.dtype == np.bool_ else given.astype(np.int64)
            pages = self._pages_at(wanted % max(1, len(self))).astype(self.dtype)
        numbers: Ints = pages << 8 | low_bytes
        return numbers

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Ints:
        whole = np.empty(len(self), dtype or self.dtype)
        for start in range(0, len(self), CHUNK):
            whole[start : start + CHUNK] = self[start : start + CHUNK]
        return whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(value) if value is self else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def _pages_at(self, indexes: Ints) -> Ints:
        return self._before.searchsorted(indexes, "right") - 1
