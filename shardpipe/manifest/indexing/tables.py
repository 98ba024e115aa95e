"""Columns from tables, joined to the samples by key. No shard is read."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.columns import (
    BUILT_IN,
    MAX_TEXT_BYTES,
    Cells,
    Column,
    Piece,
    TextValues,
    assemble,
    cells_of,
)
from shardpipe.manifest.format import TABLE_JOIN
from shardpipe.manifest.indexing.join import EXAMPLES, count_keys, describe_unmatched
from shardpipe.manifest.keys import KeyIndex
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.records import (
    PARQUET,
    open_parquet,
    parquet_errors,
    read_file,
    read_records,
    same_column,
    values_of,
)
from shardpipe.storage.address import has_suffix, is_remote

SUFFIXES = (*PARQUET, ".csv", ".tsv", ".jsonl", ".ndjson")

KEY = "key"
_MAX_KEY_BYTES = 4096  # the longest path that file systems take
_MANY_TEXTS = 1 << 16  # distinct ones, past which a column of mostly such is left out

_WAY_OUT = 'A table is joined by that column, which has each sample\'s key, such as "000123".'


def table_columns(manifest: Manifest, urls: list[str]) -> tuple[dict[str, Column], dict[str, Any]]:
    """The columns, and a record of the keys that did not match."""
    join = _TableJoin(manifest, index := KeyIndex(manifest))
    for url, within in zip(urls, scopes_of(urls, manifest, index), strict=True):
        join.add(url, _read_table(url), within)
    record = join.record()
    for line in describe_unmatched(TABLE_JOIN, record):
        warn(line.replace(f'"{TABLE_JOIN}"', TABLE_JOIN))
    if join.skipped:
        warn(
            "Columns of the table that hold long or unique texts, or lists, were not taken: "
            f"{abridge(sorted(join.skipped))}."
        )
    return join.columns(), record


def scopes_of(urls: list[str], manifest: Manifest, index: KeyIndex) -> list[range | None]:
    """For each table, the samples of the shard that it lies beside, or None for all."""
    ends = manifest.shard_samples.cumsum().tolist()
    shards = {
        _stem(shard.url): range(end - count, end)
        for shard, count, end, is_used in zip(
            manifest.shards, manifest.shard_samples, ends, manifest.shard_used, strict=True
        )
        if count or not is_used  # not the tars of a joined column
    }
    scopes = []
    for url in urls:
        stem = _stem(url)  # 00000.scores.csv is beside 00000.tar too
        while stem not in shards and (shorter := os.path.splitext(stem)[0]) != stem:
            stem = shorter
        scopes.append(shards.get(stem))
    # One table that is named like one of the shards may be for all, if keys say which is which.
    # A subset cannot tell whether they do.
    is_lone = len(set(scopes) - {None}) < 2 and not manifest.head.get("excluded")
    if is_lone and not index.repeated:
        return [None] * len(urls)
    return scopes


class _TableJoin:
    """The rows of one table after another, given to the samples with their keys."""

    def __init__(self, manifest: Manifest, index: KeyIndex) -> None:
        self._manifest, self._index = manifest, index
        self._matched = np.zeros(len(manifest), np.bool_)
        self._pieces: defaultdict[str, list[Piece]] = defaultdict(list)
        self._rows, self._texts = 0, Counter[str]()
        self._unmatched, self._first_unmatched = 0, list[str]()
        self._joined: set[str] = set()  # the columns of which some table has met a sample
        self._first_rows: dict[str, tuple[str, list[str]]] = {}  # of each: a table and some keys
        self.skipped: set[str] = set()

    def add(self, url: str, table: "_TableFile", within: range | None) -> None:
        if within is None and self._index.repeated:
            self._refuse_shared_keys(url, sorted(set(table.keys)))
        rows, samples = self._index.find(table.keys, within)
        self._matched[samples] = True
        unmatched = np.setdiff1d(np.arange(len(table.keys)), rows)
        self._unmatched, self._rows = self._unmatched + len(unmatched), self._rows + len(table.keys)
        self._first_unmatched += [
            table.keys[n] for n in unmatched[: EXAMPLES - len(self._first_unmatched)]
        ]

        samples = samples.astype(np.min_scalar_type(len(self._manifest)))
        for name, read in table.columns.items():
            if len(rows):
                self._joined.add(name)
            self._first_rows.setdefault(name, (url, table.keys[:3]))
            if name in self.skipped or (cells := read()) is None or self._is_bulky(name, cells):
                self.skipped.add(name)
                self._pieces.pop(name, None)
                continue
            own = cells._replace(values=cells.values[rows], present=cells.present[rows])
            piece = Piece(samples, own, lambda row: self._manifest.name_of(samples[row]))
            self._pieces[name].append(piece)

    def record(self) -> dict[str, Any]:
        lost = [rows for name, rows in self._first_rows.items() if name not in self._joined]
        if lost or not self._matched.any():
            url, keys = lost[0] if lost else (TABLE_JOIN, self._first_unmatched)
            raise ShardpipeError(
                printable(
                    f"Cannot join {url}: no key matches. The samples have "
                    f'keys such as "{self._index.example}", and the table has '
                    f"{abridge(keys, 3) or 'no row'}."
                )
            )
        return {
            "samples without it": count_keys(self._manifest, ~self._matched),
            "keys without a sample": {"count": self._unmatched, "first": self._first_unmatched},
        }

    def columns(self) -> dict[str, Column]:
        columns = {}
        for name, pieces in self._pieces.items():
            column = assemble(name, len(self._manifest), pieces)
            for samples, cells, origin in pieces:  # a key with two rows: the later has won
                given, stored = (own.array(cells.present) for own in (cells, column(samples)))
                differs = np.flatnonzero(cells.present)[given != stored]
                if len(differs):
                    raise ShardpipeError(
                        printable(
                            f"The table has several rows for {origin(int(differs[0]))}, "
                            f'which differ in "{name}". Keep one.'
                        )
                    )
            while name in BUILT_IN or name in columns:
                name = f"table_{name}"
            columns[name] = column
        return columns

    def _refuse_shared_keys(self, url: str, keys: list[str]) -> None:
        rows, samples = self._index.find(keys)
        if len(shared := np.flatnonzero(np.bincount(rows) > 1)):
            first, second = map(self._manifest.name_of, samples[rows == shared[0]][:2])
            raise ShardpipeError(
                printable(
                    f"A row of {url} may be for {first} or for {second}. Where shards share keys, "
                    "give --table one for each shard, beside it and with its name, as 00.parquet "
                    "is for 00.tar. Or add the values with Dataset.with_column()."
                )
            )

    def _is_bulky(self, name: str, cells: Cells) -> bool:
        if cells.labels is None:
            return False
        self._texts[name] += len(cells.labels)
        longest = np.diff(cells.labels.ends, prepend=0).max(initial=0)
        return bool(longest > MAX_TEXT_BYTES) or self._texts[name] > max(
            _MANY_TEXTS, self._rows / 2
        )


def _stem(url: str) -> str:
    """A shard's or a table's place, without its ending, however the way to its folder is spelt."""
    if is_remote(url):
        url = url.partition("?")[0]
    else:
        url = os.path.join(os.path.realpath(os.path.dirname(url)), os.path.basename(url))
    return os.path.splitext(re.sub(r"(?i)(\.tar)\.\w+$", r"\1", url))[0]


class _TableFile(NamedTuple):
    """The rows of one file. A column is read when called for, and is None if it cannot be one."""

    keys: list[str]
    columns: dict[str, Callable[[], Cells | None]]


def _read_table(url: str) -> _TableFile:
    if not has_suffix(url, *SUFFIXES):
        raise ShardpipeError(
            printable(f"{url} is no table: those end in {', '.join(SUFFIXES)}. Save it as one.")
        )
    read = _read_parquet_table if has_suffix(url, *PARQUET) else _read_text_table
    return read(url, read_file("table", url))


def _read_text_table(url: str, data: bytes) -> _TableFile:
    records = read_records(url, data, KEY, _WAY_OUT)
    keys = [format_key(record.value(KEY), record.place) for record in records]
    rows_with = defaultdict(list)
    for row, record in enumerate(records):
        for name in record.columns:
            rows_with[name].append(row)

    def read(name: str) -> Cells | None:
        rows = rows_with[name]
        values = values_of([records[row] for row in rows], name)
        if any(isinstance(value, list | dict) for value in values):
            return None
        own = cells_of(name, values, lambda n: f'{records[rows[n]].place} (key "{keys[rows[n]]}")')
        every, present = np.zeros(len(keys), own.values.dtype), np.zeros(len(keys), np.bool_)
        every[rows], present[rows] = own.values, own.present
        return own._replace(values=every, present=present)

    return _TableFile(keys, {name: partial(read, name) for name in _besides_key(rows_with)})


def _read_parquet_table(url: str, data: bytes) -> _TableFile:
    names = (file := open_parquet(url, data)).schema_arrow.names
    if not (key := next((name for name in names if same_column(name, KEY)), None)):
        raise ShardpipeError(
            printable(f"{url} has no column {KEY}, only {abridge(names)}. {_WAY_OUT}")
        )
    chunks = defaultdict(list)  # for each column, what the footer says of its parts
    with parquet_errors(url):
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                chunks[chunk.path_in_schema].append(chunk)
    # A text that is stored once for many rows is read once. Arrow cannot do so with deltas.
    coded = [n for n, own in chunks.items() if not any("DELTA" in str(c.encodings) for c in own)]
    file = open_parquet(url, data, metadata=file.metadata, read_dictionary=coded)

    def read(name: str, longest: int = MAX_TEXT_BYTES) -> Cells | None:
        room = 2 * longest  # with what a format adds to each value
        if name not in chunks or any(
            chunk.total_uncompressed_size > room * (chunk.num_values + 100)
            for chunk in chunks[name]
        ):
            return None  # it is nested, or has long texts
        with parquet_errors(f'{url}, column "{name}"'):
            return _arrow_cells(file.read([name], use_threads=False).column(name), longest)

    if (cells := read(KEY if KEY in names else key, _MAX_KEY_BYTES)) is None:
        raise ShardpipeError(printable(f"{url}: {key} is no number or short text. {_WAY_OUT}"))
    keys = [format_key(value, url) for value in cells.array().tolist()]
    return _TableFile(keys, {name: partial(read, name) for name in _besides_key(names)})


def _arrow_cells(array: Any, longest: int) -> Cells | None:
    import pyarrow
    from pyarrow import compute, types

    kind = array.type.value_type if types.is_dictionary(array.type) else array.type
    if types.is_nested(kind):
        return None
    is_bytes = "binary" in str(kind)
    if types.is_duration(kind):
        seconds = array.cast(kind).to_numpy() / np.timedelta64(1, "s")
        return Cells("number", seconds, seconds == seconds)
    if types.is_decimal(kind) and not kind.scale:  # how databases export 64-bit numbers
        for exact in pyarrow.int64(), pyarrow.uint64():
            with suppress(pyarrow.ArrowInvalid):
                return _arrow_cells(array.cast(exact), longest)
    elif types.is_decimal(kind) or types.is_null(kind):
        kind = pyarrow.float64()
    if types.is_floating(kind):
        values = array.cast(kind).to_numpy()
        return Cells("number", values, values == values)
    present = array.is_valid().to_numpy()
    if types.is_integer(kind):
        return Cells("number", array.cast(kind).fill_null(0).to_numpy(), present)
    if types.is_boolean(kind):
        return Cells("boolean", array.cast(kind).fill_null(False).to_numpy(), present)
    is_spelt = "string" in str(kind) or types.is_temporal(kind) or types.is_decimal(kind)
    if not (is_spelt or (is_bytes and longest == _MAX_KEY_BYTES)):
        return None

    texts: dict[str, int] = {}
    codes = [np.zeros(0, np.int32)]
    for chunk in array.chunks:
        if not types.is_dictionary(chunk.type):
            chunk = chunk.cast(pyarrow.large_string()).dictionary_encode()
        own = chunk.dictionary.cast(pyarrow.large_string())
        if (compute.max(compute.binary_length(own)).as_py() or 0) > longest:
            return None
        numbers = [texts.setdefault(text or "", len(texts)) for text in own.to_pylist()]
        codes.append(np.array([*numbers, 0], np.int32)[chunk.indices.fill_null(0).to_numpy()])
    return Cells("text", np.concatenate(codes), present, TextValues.of(list(texts)))


def _besides_key(names: Iterable[str]) -> list[str]:
    """Nor the row numbers that a data frame writes."""
    return [n for n in names if not (same_column(n, KEY) or re.match("__index_level|Unnamed: ", n))]


def format_key(key: object, place: str) -> str:
    """A table may hold keys as numbers, and a column with a gap as floats."""
    if isinstance(key, float) and key.is_integer():
        if abs(key) >= 2**53:
            raise ShardpipeError(
                printable(f"{place}: the key {key} has lost digits. Save the keys as text.")
            )
        key = int(key)
    return "" if key is None or key != key else str(key).strip()
