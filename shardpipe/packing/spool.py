"""A list, a look-up table and a sort that keep their items on disk, for the listing of a source.

Each holds up to `HELD` items in memory. With more it becomes a temporary SQLite database: a small
cache, and a file with no name, which goes with the object or the process.
"""

import pickle
import sqlite3
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any, Generic, TypeVar

from shardpipe.errors import ShardpipeError

_Item = TypeVar("_Item")

HELD = 2048  # samples of which any step may have the Python objects. A multiple of `_BLOCK`

_BLOCK = 8  # items that are pickled together, and so are all loaded to get at one
_CACHE_KIB = 256


class Spool(Sequence[_Item]):
    """A list that only grows. What is read from it may be a copy, so store a changed item anew."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._cursor: sqlite3.Cursor | None = None
        self._written = 0
        self._rest: list[_Item] = []
        self.extend(items)

    def append(self, item: _Item) -> None:
        self._rest.append(item)
        if len(self._rest) == HELD:
            self._write()

    def extend(self, items: Iterable[_Item]) -> None:
        items = iter(items)
        while True:
            self._rest += islice(items, HELD - len(self._rest))
            if len(self._rest) < HELD:
                return
            self._write()

    def __len__(self) -> int:
        return self._written + len(self._rest)

    def __iter__(self) -> Iterator[_Item]:
        return chain.from_iterable(self._blocks())

    def __getitem__(self, number: int) -> _Item:  # type: ignore[override]
        number = range(len(self))[number]
        if not self._cursor or number >= self._written:
            return self._rest[number - self._written]
        query = "SELECT value FROM items WHERE rowid = ?"
        (block,) = self._cursor.execute(query, (1 + number // _BLOCK,)).fetchone()
        item: _Item = pickle.loads(block)[number % _BLOCK]
        return item

    def _blocks(self) -> Iterator[list[_Item]]:
        if self._cursor:
            for (block,) in self._cursor.connection.execute(
                "SELECT value FROM items ORDER BY rowid"
            ):
                yield pickle.loads(block)
        yield self._rest

    def _write(self) -> None:
        self._cursor = self._cursor or _open(self)
        blocks = [(pickle.dumps(self._rest[n : n + _BLOCK]),) for n in range(0, HELD, _BLOCK)]
        self._cursor.executemany("INSERT INTO items (value) VALUES (?)", blocks)
        self._written, self._rest = self._written + HELD, []


class Lookup(Generic[_Item]):
    """Values by a key, which may have several. Those of one key keep their order."""

    def __init__(self, pairs: Iterable[tuple[str, _Item]]) -> None:
        self._held: dict[str, list[_Item]] = {}
        self._cursor: sqlite3.Cursor | None = None
        pairs = iter(pairs)
        if len(first := list(islice(pairs, HELD))) < HELD:
            for key, value in first:
                self._held.setdefault(key, []).append(value)
        else:
            self._cursor = _store(self, chain(first, pairs))
            self._cursor.execute("CREATE INDEX by_key ON items (key)")

    @staticmethod
    def of(keys: Iterable[str]) -> "Lookup[None]":
        """In the place of a set."""
        return Lookup(zip(keys, repeat(None)))

    def __bool__(self) -> bool:
        return bool(self._held or self._cursor)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self.find(key, 1))

    def find(self, key: str, most: int = sys.maxsize) -> list[_Item]:
        if not self._cursor:
            return self._held[key][:most] if key in self._held else []
        query = "SELECT value FROM items WHERE key = ? ORDER BY rowid LIMIT ?"
        return [
            pickle.loads(value) for (value,) in self._cursor.execute(query, (_encode(key), most))
        ]

    def first(self, key: str) -> _Item | None:
        return next(iter(self.find(key, 1)), None)

    def repeated(self) -> "Lookup[None]":
        """The keys that have several values."""
        if not self._cursor:
            return Lookup.of(key for key, values in self._held.items() if len(values) > 1)
        rows = self._cursor.execute("SELECT key FROM items GROUP BY key HAVING count(*) > 1")
        return Lookup.of(key.decode(errors="surrogatepass") for (key,) in rows)


def sort(items: Iterable[_Item], key: Callable[[_Item], str] = str) -> Sequence[_Item]:
    """As `sorted` does."""
    items = iter(items)
    if len(first := list(islice(items, HELD))) < HELD:
        return sorted(first, key=key)
    cursor = _store(result := Spool[_Item](), ((key(item), item) for item in chain(first, items)))
    rows = cursor.execute("SELECT value FROM items ORDER BY key, rowid")
    result.extend(pickle.loads(value) for (value,) in rows)
    cursor.connection.close()
    return result


@contextmanager
def spool_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise ShardpipeError(
            f"The listing of the source could not be kept in a temporary file: {error}. Set TMPDIR "
            "to a folder that has about 1 KB free for each sample."
        ) from None


def _open(owner: object) -> sqlite3.Cursor:
    database = sqlite3.connect("", check_same_thread=False)
    weakref.finalize(owner, database.close)
    return database.executescript(
        f"PRAGMA cache_size = -{_CACHE_KIB}; PRAGMA journal_mode = OFF;"
        "CREATE TABLE items (key BLOB, value BLOB)"
    )


def _store(owner: object, pairs: Iterable[tuple[str, Any]]) -> sqlite3.Cursor:
    rows = ((_encode(key), pickle.dumps(value)) for key, value in pairs)
    return _open(owner).executemany("INSERT INTO items VALUES (?, ?)", rows)


def _encode(key: str) -> bytes:
    """A file's name may be no text that SQLite takes. The bytes sort as the strings do."""
    return key.encode(errors="surrogatepass")
