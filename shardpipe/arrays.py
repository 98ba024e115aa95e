"""Whole numbers in bulk: counting and numbering the items of groups, and compact arrays."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

Ints = NDArray[np.integer[Any]]

CHUNK = 1 << 17  # samples at a time in a pass over all of them, so that temporaries stay in cache


def narrowest(largest: int) -> type[np.int32] | type[np.int64]:
    """For arrays of millions of indexes, which are most of a large plan's memory."""
    return np.int32 if largest < 1 << 31 else np.int64


def tally(values: Ints, length: int) -> Ints:
    """`np.bincount`, without the 8-byte copy of its whole input."""
    if values.dtype == np.uint8 and len(values) >= CHUNK and values.flags.c_contiguous:
        return _tally_bytes(values, length)
    counts = np.zeros(length, np.int64)
    for some in chunks_of(len(values)):
        np.add.at(counts, values[some].astype(np.intp), 1)
    return counts


def _tally_bytes(values: Ints, length: int) -> Ints:
    """Two at a time, which is twice as quick."""
    even, most = len(values) // 2 * 2, min(length, 256)
    pairs = tally(values[:even].view("<u2"), 256 * most).reshape(most, 256)
    counts = np.bincount(values[even:], minlength=length)
    counts[:most] += pairs.sum(axis=0)[:most] + pairs.sum(axis=1)
    return counts


def occurring(values: Ints, length: int) -> tuple[Ints, Ints]:
    """Which of the numbers below `length` occur, in order, and how often each does."""
    if length > len(values):
        return np.unique(values, return_counts=True)
    counts = tally(values, length)
    found = np.flatnonzero(counts)
    return found, counts[found]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Several `np.arange(start, start + length)`, one after the other."""
    before = np.cumsum(lengths) - lengths
    numbers: Ints = np.arange(lengths.sum()) + np.repeat(starts - before, lengths)
    return numbers


def number_within(groups: Ints, group_count: int) -> tuple[Ints, Ints]:
    """For sorted group numbers: each item's number within its group, and each group's size."""
    sizes = np.bincount(groups, minlength=group_count)
    return np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups], sizes


PAGE = 64  # consecutive flags, for which the numbers before them are counted

Flags = NDArray[np.bool_]


class Subset(NDArrayOperatorsMixin):
    """The numbers at which `flags` is True, in order. It reads like a one-dimensional array.

    Indexing works out only what is asked for. Operators and NumPy's functions make the whole array.
    """

    def __init__(self, flags: Flags) -> None:
        self._fill(len(flags), (flags[at : at + CHUNK] for at in range(0, len(flags), CHUNK)))

    @classmethod
    def of_chunks(cls, length: int, chunks: Iterable[Flags]) -> "Subset":
        """From `length` flags that come `CHUNK` at a time, and so are never all in memory."""
        subset = cls.__new__(cls)
        subset._fill(length, chunks)
        return subset

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, indexes: Ints | Flags | slice) -> Ints:
        if isinstance(indexes, slice):
            start, stop, step = indexes.indices(len(self))
            if step != 1 or start >= stop:
                return self[np.arange(start, stop, step)]
            first, last = self._pages_at(np.array([start, stop - 1]))
            found = np.flatnonzero(np.unpackbits(self._bits[first : last + 1]).view(np.bool_))
            found = found[start - self._before[first] : stop - self._before[first]]
            return (found + int(first) * PAGE).astype(self.dtype)
        given = np.asarray(indexes)
        wanted = np.flatnonzero(given) if given.dtype == np.bool_ else given.astype(np.int64)
        if len(wanted) and not -len(self) <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"an index is outside the {len(self):,} numbers")
        numbers = np.empty(len(wanted), self.dtype)
        for start in range(0, len(wanted), CHUNK):
            some = wanted[start : start + CHUNK] % len(self)
            pages = self._pages_at(some)
            counted = np.unpackbits(self._bits[pages], axis=1).cumsum(axis=1, dtype=np.uint8)
            within = (counted > (some - self._before[pages]).astype(np.uint8)[:, None]).argmax(1)
            numbers[start : start + CHUNK] = pages * PAGE + within
        return numbers

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Ints:
        whole = np.empty(len(self), dtype or self.dtype)
        for start in range(0, len(self), CHUNK):
            whole[start : start + CHUNK] = self[start : start + CHUNK]
        return whole

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(value) if value is self else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def flags(self) -> Iterator[Flags]:
        """Those that it was made from, `CHUNK` at a time."""
        for start in range(0, self._length, CHUNK):
            bits = self._bits[start // PAGE : (start + CHUNK) // PAGE]
            yield np.unpackbits(bits, count=min(CHUNK, self._length - start)).view(np.bool_)

    def count_before(self, numbers: Ints) -> Ints:
        """How many of its numbers are smaller than each of these. For one of them, its index."""
        pages, within = np.divmod(numbers.astype(np.int64), PAGE)
        flags = np.unpackbits(self._bits.take(pages, axis=0, mode="clip"), axis=1)  # past the end
        counts: Ints = (flags & (np.arange(PAGE) < within[:, None])).sum(axis=1, dtype=np.int64)
        return counts + self._before[pages]

    def _fill(self, length: int, chunks: Iterable[Flags]) -> None:
        self._length, self.dtype = length, np.min_scalar_type(length)
        pages = -(-length // PAGE)
        self._bits = np.zeros((pages, PAGE // 8), np.uint8)
        self._before = np.zeros(pages + 1, narrowest(length))  # the numbers on earlier pages
        for start, flags in zip(range(0, length, CHUNK), chunks, strict=True):
            padded = np.pad(flags, (0, -len(flags) % PAGE)).reshape(-1, PAGE)
            first, last = start // PAGE, start // PAGE + len(padded)
            self._bits[first:last] = np.packbits(padded, axis=1)
            counts = padded.view(np.uint8).sum(axis=1, dtype=np.uint8)
            self._before[first + 1 : last + 1] = self._before[first] + counts.cumsum(dtype=np.int64)

    def _pages_at(self, indexes: Ints) -> Ints:
        # In the table's own type: any other would make NumPy convert all of it.
        return self._before.searchsorted(indexes.astype(self._before.dtype), "right") - 1


class LazyArray(NDArrayOperatorsMixin):
    """An array whose rows a function works out from their numbers. It reads like any other.

    Indexing works out only what is asked for. All else makes the whole array, and does not keep it.
    `compute` takes an array of numbers, or a slice of up to `CHUNK` of them.
    """

    def __init__(self, length: int, compute: Callable[[Ints | slice], NDArray[Any]]) -> None:
        self._length, self._compute = length, compute
        empty = compute(np.zeros(0, np.int64))
        self.dtype, self.shape = empty.dtype, (length, *empty.shape[1:])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(self._length)[index]
            if index.step == 1:
                return self._fill(len(index), lambda part: _as_slice(index[part]))
        given = np.asarray(index)
        numbers = np.flatnonzero(given) if given.dtype == np.bool_ else given.astype(np.int64)
        flat = numbers.ravel() % max(1, self._length)
        found = self._fill(len(flat), flat.__getitem__)
        return found.reshape(numbers.shape + self.shape[1:])[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [value[:] if isinstance(value, LazyArray) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # which NumPy and pickle look for
            raise AttributeError(name)
        return getattr(self[:], name)

    def item(self, number: int) -> Any:
        return self[number].item()

    def _fill(self, count: int, where: Callable[[slice], Any]) -> NDArray[Any]:
        values = np.empty((count, *self.shape[1:]), self.dtype)
        for start in range(0, count, CHUNK):
            values[start : start + CHUNK] = self._compute(where(slice(start, start + CHUNK)))
        return values


def lazy_array(length: int, compute: Callable[[Ints | slice], NDArray[Any]]) -> NDArray[Any]:
    """A `LazyArray`, for wherever an array is expected."""
    return cast(NDArray[Any], LazyArray(length, compute))


def _as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop)


class Runs:
    """Groups of consecutive items, such as the windows of each file. A group may be empty."""

    def __init__(self, ends: Ints) -> None:
        self.edges = np.concatenate([np.zeros(1, np.int64), ends], dtype=np.int64)

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def lengths(self) -> Ints:
        return np.diff(self.edges)

    def spread(self, values: NDArray[Any], items: Ints | slice) -> NDArray[Any]:
        """From a value for each group to one for each of some items."""
        groups, repeats = self._locate(items)
        return values[groups] if repeats is None else np.repeat(values[groups], repeats, axis=0)

    def spread_lazily(self, values: NDArray[Any]) -> NDArray[Any]:
        """The same for all items, as a `LazyArray`."""
        return lazy_array(len(self), partial(self.spread, values))

    def groups(self, items: Ints | slice) -> Ints:
        groups, repeats = self._locate(items)
        return np.repeat(numbers_in(groups), 1 if repeats is None else repeats)

    def places(self, items: Ints | slice) -> Ints:
        """The number of each within its group."""
        return np.asarray(numbers_in(items) - self.spread(self.edges, items))

    def _locate(self, items: Ints | slice) -> tuple[Ints | slice, Ints | None]:
        """The group of each or, for a slice, a slice of groups and the items in each."""
        if not isinstance(items, slice):
            return self.edges.searchsorted(items, "right") - 1, None
        first = int(self.edges.searchsorted(items.start, "right")) - 1
        edges = self.edges[first : int(self.edges.searchsorted(items.stop)) + 1]
        return slice(first, first + len(edges) - 1), np.diff(edges.clip(items.start, items.stop))


def numbers_in(where: Ints | slice) -> Ints:
    """A slice must have its start and its stop."""
    return np.arange(where.start, where.stop) if isinstance(where, slice) else where


def join_chunks(chunks: Iterable[NDArray[Any]], length: int, dtype: DTypeLike) -> NDArray[Any]:
    """`np.concatenate`, without all the chunks in memory beside the result."""
    whole, done = np.empty(length, dtype), 0
    for chunk in chunks:
        whole[done : done + len(chunk)] = chunk
        done += len(chunk)
    return whole


def chunks_of(length: int, stride: int = CHUNK) -> Iterator[slice]:
    return (slice(start, min(start + stride, length)) for start in range(0, length, stride))
