"""Windows from the rows of a table, which are given to the samples by key. No shard is read."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.video.timing import Floats
from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.columns import (
    BUILT_IN,
    Column,
    Piece,
    UnstorableValue,
    as_array,
    assemble,
    cells_of_array,
    to_python,
)
from shardpipe.manifest.indexing.tables import KEY, SUFFIXES, format_key, scopes_of
from shardpipe.manifest.keys import KeyIndex
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.records import read_file, read_records, same_column, values_of
from shardpipe.manifest.windows.cuts import ListedCuts
from shardpipe.manifest.windows.stored import BOUNDS, FILE, Form, WindowList, bounds_of, to_number
from shardpipe.storage.address import has_suffix, safe_repr
from shardpipe.storage.locations.expand import expand_files

Table = dict[str, NDArray[Any]]

_WAY_OUT = 'A table of windows has the columns key (such as "000123"), start and end.'
_TAKEN = {*BUILT_IN, FILE, "seconds", "frames", "fps"}


def cut_by_table(files: Manifest, table: Any) -> ListedCuts:
    """`table` is a user's: columns in memory, or where some files are."""
    index = KeyIndex(files)
    parts: list[tuple[str, Table, range | None]]
    if hasattr(table, "column_names") or hasattr(table, "keys"):  # Arrow, or a dict or data frame
        parts = [("The table", _take_columns(table), None)]
    else:
        urls = expand_files(table, SUFFIXES)
        parts = list(zip(urls, map(_read_file, urls), scopes_of(urls, files, index), strict=True))
    file_of = _find_files(files, index, parts)
    order = np.argsort(file_of, kind="stable")[np.count_nonzero(file_of < 0) :]
    columns = {name: own[order] for name, own in _concatenate([own for _, own, _ in parts]).items()}
    counts = np.bincount(file_of[order], minlength=len(files))
    listed = WindowList.of(Form(), counts, _read_bounds(columns))
    return ListedCuts(files, listed, partial(_write_rows, columns), _make_columns(columns))


def _take_columns(table: Any) -> Table:
    names = table.column_names if hasattr(table, "column_names") else list(table.keys())
    columns = {str(name): as_array(table[name]) for name in names}
    lengths = {name: len(own) if own.ndim else None for name, own in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        found = [f"{n}: {'no list' if own is None else f'{own:,}'}" for n, own in lengths.items()]
        raise ShardpipeError(
            f"Each column of a table is a list with a value for each window, and these have "
            f"{abridge(found)}."
        )
    return _name_bounds("The table", columns)


def _read_file(url: str) -> Table:
    if not has_suffix(url, *SUFFIXES):
        raise ShardpipeError(
            printable(f"{url} is no table: those end in {', '.join(SUFFIXES)}. {_WAY_OUT}")
        )
    records = read_records(url, read_file("table", url), KEY, _WAY_OUT)
    names = dict.fromkeys(name for record in records for name in record.columns)
    columns = {
        name: [own.value(KEY) for own in records]  # as it is spelt, with its zeros
        if same_column(name, KEY)
        else values_of(records, name)
        for name in names
    }
    columns = columns or {name: [] for name in (KEY, *BOUNDS[:2])}
    return _name_bounds(url, {name: as_array(own) for name, own in columns.items()})


def _name_bounds(place: str, columns: Table) -> Table:
    """With our spelling of the columns that we know, which it must have."""
    known = (KEY, *BOUNDS)
    columns = {next(filter(partial(same_column, n), known), n): own for n, own in columns.items()}
    names = columns.keys()
    if KEY not in names or not (names >= {*BOUNDS[:2]} or names >= {*BOUNDS[2:]}):
        raise ShardpipeError(
            printable(f"{place} has the columns {abridge(list(names), 30) or 'none'}. ")
            + f"{_WAY_OUT} Those are seconds: for frames, name them start_frame and end_frame."
        )
    return columns


def _find_files(
    files: Manifest, index: KeyIndex, parts: Sequence[tuple[str, Table, range | None]]
) -> Ints:
    """[row]: its sample, or -1."""
    found, unmatched = [], []
    for place, table, within in parts:
        numbers: dict[Any, int] = {}
        try:
            number_of = [numbers.setdefault(key, len(numbers)) for key in table[KEY].tolist()]
        except TypeError:
            raise ShardpipeError(printable(f"{place}: a key is a list. {_WAY_OUT}")) from None
        keys = [format_key(key, place) for key in numbers]
        matched, samples = index.find(keys, within)
        if len(shared := np.flatnonzero(np.bincount(matched) > 1)):
            first, second = map(files.name_of, samples[matched == shared[0]][:2])
            raise ShardpipeError(
                f"{printable(place)} has a window that may be of {first} or of {second}. Where "
                "shards share keys, give a table for each shard, beside it and with its name, as "
                "00.csv is for 00.tar. Or list the windows in each sample's JSON."
            )
        sample_of = np.full(len(keys), -1)
        sample_of[matched] = samples
        found.append(sample_of[np.array(number_of, np.int64)])
        unmatched += [keys[number] for number in np.flatnonzero(sample_of < 0).tolist()]
    file_of = np.concatenate(found)
    if (lost := np.count_nonzero(file_of < 0)) == len(file_of):
        raise ShardpipeError(
            f'No key of the table matches a sample. The samples have keys such as "{index.example}"'
            f", and the table has {abridge(unmatched, 3) or 'no row'}."
        )
    if lost:
        warn(f"{lost:,} row(s) of the table have the key of no sample: {abridge(unmatched)}.")
    return file_of


def _concatenate(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    names = dict.fromkeys(name for table in tables for name in table)
    return {
        name: np.concatenate([own.get(name, np.full(len(own[KEY]), None)) for own in tables])
        for name in names
    }


def _read_bounds(columns: Table) -> Floats:
    def numbers(name: str) -> Floats:
        if (values := columns.get(name)) is None:
            return np.full(len(columns[KEY]), np.nan)
        if values.dtype.kind in "iuf" and values.ndim == 1:
            return values.astype(np.float64)
        cells = values if values.dtype.kind == "m" else values.tolist()
        return np.fromiter(map(to_number, cells), np.float64, len(values))

    return bounds_of(np.stack(list(map(numbers, BOUNDS))))


def _make_columns(table: Table) -> dict[str, Column]:
    """Of the table's other columns, those that hold single numbers or short texts."""
    columns = {}
    for name, values in table.items():
        if name not in (KEY, *BOUNDS) and values.ndim == 1:
            with suppress(UnstorableValue):
                piece = Piece(slice(None), cells_of_array(name, values, str), str)
                column = assemble(name, len(values), [piece])
                columns[f"table_{name}" if name in _TAKEN else name] = column
    return columns


def _write_rows(table: Table, windows: Ints) -> list[bytes]:
    rows = zip(*(values[windows] for values in table.values()), strict=True)
    named = ({name: _plain(value) for name, value in zip(table, row, strict=True)} for row in rows)
    return [json.dumps(row, default=_spell).encode() for row in named]


def _plain(value: object) -> object:
    value = to_python(value)
    return None if isinstance(value, float) and math.isnan(value) else value


def _spell(value: Any) -> object:
    """What JSON has no type for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else safe_repr(value)
