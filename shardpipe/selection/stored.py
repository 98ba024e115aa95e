"""Keeps what is worked out for a large dataset in the cache, under a digest of all that went in.

That is its selection, and each epoch's plan. docs/internals/order.md says what a user sees of it.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import cache, cached_property
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardpipe.arrays import LazyArray, chunks_of
from shardpipe.fields import BaseField
from shardpipe.plan.store import NO_STORE, Store, Value
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.cache.plans import PlanFile

MIN_STORED = 5_000_000  # samples or visits: fewer are planned in a fraction of a second


class CachedStore(Store):
    """That of some data and settings.

    Their digests are in every key. Results with the same `data` belong to the same series, so
    those of another seed or of a timeline's earlier entry go away as an old epoch's do.
    """

    def __init__(self, cache: Cache, data: str, settings: str) -> None:
        self._cache, self._data, self._settings = cache, data, settings

    def get(
        self, series: object, key: object, make: Callable[[], Value], given: Sequence[object] = ()
    ) -> Value:
        return self._file(series, key, given).load_or_make(make)

    def find(self, series: object, key: object, given: Sequence[object] = ()) -> Any:
        return self._file(series, key, given).load()

    def _file(self, series: object, key: object, given: Sequence[object]) -> PlanFile:
        family = digest_of([self._data, series])
        name = digest_of([family, self._settings, key, _code()])
        return PlanFile(self._cache, family[:16], name[:16], given)


def store_for(
    cache: Cache | None, size: int, data: Callable[[], object], settings: Callable[[], object]
) -> Store:
    """The store for work on `size` samples. The functions are called only if it is to keep any."""
    if cache is None or size < MIN_STORED:
        return NO_STORE
    try:
        return CachedStore(cache, digest_of(data()), digest_of(settings()))
    except UnknownCode:
        return NO_STORE


class UnknownCode(Exception):
    """An object of a user's own class, which may do something else in the next run."""


def digest_of(facts: object) -> str:
    """Of plain values, arrays, and shardpipe's own objects. It is the same in every process."""
    digest = xxhash.xxh3_128()
    for piece in _pieces(facts):
        digest.update(f"{piece}\0".encode() if isinstance(piece, str) else piece)
    return digest.hexdigest()


def _pieces(value: object) -> Iterator[str | memoryview]:
    if value is None or isinstance(value, str | bytes | Number | Enum | np.generic):
        yield ascii(value)
    elif isinstance(value, np.ndarray | LazyArray):
        yield f"{value.dtype}{value.shape}"
        yield from (np.ascontiguousarray(value[some]).data for some in chunks_of(len(value)))
    elif isinstance(value, np.dtype):
        yield str(value)
    elif isinstance(value, Set):
        yield str(sorted(map(digest_of, value)))
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _pieces(item)
    elif (kind := type(value)).__module__.startswith("shardpipe."):
        yield kind.__qualname__
        for name, own in vars(value).items():
            if isinstance(value, BaseField) and callable(own):
                yield f"{name} is a function"  # of members, which no plan reads
            elif not isinstance(getattr(kind, name, None), cached_property):
                yield from _pieces((name, own))
    else:
        raise UnknownCode


@cache
def _code() -> str:
    """Stored objects are of this very code, so no version has to be raised when it changes."""
    digest = hashlib.sha256(np.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob(f"*{Path(__file__).suffix}")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
