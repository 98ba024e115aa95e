"""Reads one table: Parquet, CSV or JSON lines."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.formats.cells import values_of
from shardpipe.formats.records import read_records, same_column
from shardpipe.manifest.columns import Cells, Labels, cells_of
from shardpipe.storage.locations.expand import has_suffix
from shardpipe.storage.sequential import open_sequential

KEY = "key"
SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".jsonl", ".ndjson")

_WAY_OUT = 'A table is joined by that column, which has each sample\'s key, such as "000123".'


class Table(NamedTuple):
    """The rows of one file. A column is read when it is called for, and is None if it is nested."""

    keys: list[str]
    columns: dict[str, Callable[[], Cells | None]]
    origin: Callable[[int], str]


def read_table(url: str) -> Table:
    if not has_suffix(url, *SUFFIXES):
        raise ShardpipeError(
            printable(f"{url} is no table: those end in {', '.join(SUFFIXES)}. Save it as one.")
        )
    try:
        with open_sequential(url) as whole:
            data = whole.file.read()
    except OSError as error:
        raise ShardpipeError(printable(f"Cannot read the table {url}: {error.strerror}.")) from None
    return _parquet(url, data) if has_suffix(url, ".parquet", ".pq") else _text(url, data)


def _text(url: str, data: bytes) -> Table:
    records = read_records(url, data, KEY, _WAY_OUT)
    keys = [_spelt(record.value(KEY)) for record in records]

    def origin(row: int) -> str:
        return f'{records[row].place} (key "{keys[row]}")'

    def cells(name: str) -> Cells | None:
        values = values_of(records, name)
        nested = any(isinstance(value, list | dict) for value in values)
        return None if nested else cells_of(name, values, origin)

    names = dict.fromkeys(name for record in records for name in record.columns)
    return Table(keys, {name: partial(cells, name) for name in _besides_key(names)}, origin)


def _parquet(url: str, data: bytes) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ShardpipeError("Parquet needs pyarrow: pip install 'shardpipe[tables]'") from None

    def read(name: str) -> Any:
        try:
            return file.read([name], use_threads=False).column(0).combine_chunks()
        except (pyarrow.ArrowException, OSError) as error:
            raise ShardpipeError(printable(f"{url} is damaged: {error}")) from None

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    except (pyarrow.ArrowException, OSError) as error:
        raise ShardpipeError(printable(f"{url} is not Parquet, or is cut short: {error}")) from None
    names = file.schema_arrow.names
    if not (key := next((name for name in names if same_column(name, KEY)), None)):
        raise ShardpipeError(
            printable(f"{url} has no column {KEY}, only {abridge(names)}. {_WAY_OUT}")
        )
    keys = list(map(_spelt, read(key).to_pylist()))
    return Table(
        keys,
        {name: lambda name=name: _arrow_cells(read(name)) for name in _besides_key(names)},  # type: ignore[misc]
        lambda row: f'{url} (key "{keys[row]}")',
    )


def _arrow_cells(array: Any) -> Cells | None:
    import pyarrow
    from pyarrow import types

    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_temporal(array.type):  # in ISO form, so that they compare in order
        array = array.cast(pyarrow.string())
    elif types.is_decimal(array.type) or types.is_null(array.type):
        array = array.cast(pyarrow.float64())
    present = np.asarray(array.is_valid())
    if types.is_floating(array.type):
        values = array.to_numpy(zero_copy_only=False)
        return Cells("number", values, values == values)
    if types.is_integer(array.type):
        return Cells("number", np.asarray(array.fill_null(0)), present)
    if types.is_boolean(array.type):
        return Cells("boolean", np.asarray(array.fill_null(False)), present)
    if "string" not in str(array.type) or types.is_nested(array.type):
        return None
    coded = array.cast(pyarrow.large_string()).dictionary_encode()
    labels = Labels.of(coded.dictionary.to_pylist())
    return Cells("text", np.asarray(coded.indices.fill_null(0)), present, labels)


def _besides_key(names: Any) -> Iterator[str]:
    """Nor the row numbers that a data frame writes."""
    return (n for n in names if not (same_column(n, KEY) or re.match("__index_level|Unnamed: ", n)))


def _spelt(key: object) -> str:
    """A table may hold keys as numbers, and a column with a gap as floats."""
    if isinstance(key, float) and key.is_integer():
        key = int(key)
    return "" if key is None else str(key).strip()
