"""Reads one table: Parquet, CSV or JSON lines."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.formats.cells import values_of
from shardpipe.formats.records import (
    PARQUET,
    open_parquet,
    parquet_errors,
    read_records,
    same_column,
)
from shardpipe.manifest.columns import MAX_TEXT_BYTES, Cells, Labels, cells_of
from shardpipe.storage.locations.expand import has_suffix
from shardpipe.storage.sequential import open_sequential

KEY = "key"
SUFFIXES = (*PARQUET, ".csv", ".tsv", ".jsonl", ".ndjson")
MAX_KEY_BYTES = 4096  # the longest path that file systems take

_WAY_OUT = 'A table is joined by that column, which has each sample\'s key, such as "000123".'


class Table(NamedTuple):
    """The rows of one file. A column is read when called for, and is None if it cannot be one."""

    keys: list[str]
    columns: dict[str, Callable[[], Cells | None]]


def read_file(what: str, url: str) -> bytes:
    try:
        with open_sequential(url) as whole:
            return whole.file.read()
    except OSError as error:
        cause = error.strerror or "No such file"
        raise ShardpipeError(printable(f"Cannot read the {what} {url}: {cause}.")) from None


def read_table(url: str) -> Table:
    if not has_suffix(url, *SUFFIXES):
        raise ShardpipeError(
            printable(f"{url} is no table: those end in {', '.join(SUFFIXES)}. Save it as one.")
        )
    return (_parquet if has_suffix(url, *PARQUET) else _text)(url, read_file("table", url))


def _text(url: str, data: bytes) -> Table:
    records = read_records(url, data, KEY, _WAY_OUT)
    keys = [_spell_key(record.value(KEY), record.place) for record in records]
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

    return Table(keys, {name: partial(read, name) for name in _besides_key(rows_with)})


def _parquet(url: str, data: bytes) -> Table:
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

    if (cells := read(KEY if KEY in names else key, MAX_KEY_BYTES)) is None:
        raise ShardpipeError(printable(f"{url}: {key} is no number or short text. {_WAY_OUT}"))
    keys = [_spell_key(value, url) for value in cells.array().tolist()]
    return Table(keys, {name: partial(read, name) for name in _besides_key(names)})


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
    if not (is_spelt or (is_bytes and longest == MAX_KEY_BYTES)):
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
    return Cells("text", np.concatenate(codes), present, Labels.of(list(texts)))


def _besides_key(names: Iterable[str]) -> list[str]:
    """Nor the row numbers that a data frame writes."""
    return [n for n in names if not (same_column(n, KEY) or re.match("__index_level|Unnamed: ", n))]


def _spell_key(key: object, place: str) -> str:
    """A table may hold keys as numbers, and a column with a gap as floats."""
    if isinstance(key, float) and key.is_integer():
        if abs(key) >= 2**53:
            raise ShardpipeError(
                printable(f"{place}: the key {key} has lost digits. Save the keys as text.")
            )
        key = int(key)
    return "" if key is None or key != key else str(key).strip()
