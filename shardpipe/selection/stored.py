"""Keeps what is worked out for a large dataset in the cache, under a digest of all that went in.

That is its views, a stream's selection, and each epoch's plan. See docs/internals/order.md.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import cache, cached_property
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardpipe.arrays import CHUNK, LazyArray, chunks_of
from shardpipe.fields import BaseField
from shardpipe.manifest.view import View
from shardpipe.manifest.windows.manifest import WindowManifest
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
    except NoDigest:
        return NO_STORE


def origin_of(view: View) -> object:
    """All that a view was made from, for a digest. A manifest's JSON has its tables' checksum."""
    manifest = view.manifest
    table = manifest.table_columns if isinstance(manifest, WindowManifest) else None
    own = {name: value for name, value in view.__getstate__().items() if name != "manifest"}
    return str(manifest), json.dumps(manifest.head), manifest.roles, table, own


def derived(view: View, cache: Cache, make: Callable[..., Value], *arguments: object) -> Value:
    """`make(view, *arguments)`, which gives views of the same manifest, and warns of nothing."""
    store = store_for(cache, len(view.manifest), lambda: origin_of(view), lambda: arguments)
    given = view.manifest, view.samples, view.added, view.own_counts
    series = getattr(make, "func", make).__name__
    return store.get(series, (), lambda: make(view, *arguments), given)


class NoDigest(Exception):
    """For an object of a user's own class, which may act otherwise next time, or a huge list."""


def digest_of(facts: object) -> str:
    """Of plain values, arrays, and shardpipe's own objects. It is the same in every process."""
    digest = xxhash.xxh3_128()
    for piece in _pieces(facts):
        digest.update(f"{piece}\0".encode() if isinstance(piece, str) else piece)
    return digest.hexdigest()


def _pieces(value: object) -> Iterator[str | memoryview]:
    if value is None or isinstance(value, str | bytes | Number | Enum | np.generic):
        yield ascii(value)
    elif isinstance(value, np.ndarray | LazyArray) and value.dtype.kind in "biuf":
        yield f"{value.dtype}{value.shape}"
        rows = value if value.shape else value.reshape(1)
        yield from (np.ascontiguousarray(rows[some]).data for some in chunks_of(len(rows)))
    elif isinstance(value, np.dtype):
        yield str(value)
    elif isinstance(value, Set):
        yield str(sorted(map(digest_of, value)))
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, tuple | list) and len(value) <= CHUNK:
        yield f"{len(value)} items"
        for item in value:
            yield from _pieces(item)
    elif (kind := type(value)).__module__.startswith("shardpipe.") and hasattr(value, "__dict__"):
        yield kind.__qualname__
        for name, own in vars(value).items():
            if isinstance(value, BaseField) and callable(own):
                yield f"{name} is a function"  # of members, which no plan reads
            elif not isinstance(getattr(kind, name, None), cached_property):
                yield from _pieces((name, own))
    else:
        raise NoDigest


@cache
def _code() -> str:
    """Stored objects are of this very code, so no version has to be raised when it changes."""
    digest = hashlib.sha256(np.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob(f"*{Path(__file__).suffix}")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
