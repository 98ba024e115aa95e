"""Finds the Parquet files of a source, and offers the rows of one split in parts."""

import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.manifest.records import Record
from shardpipe.packing.collection import Collection, LooseSample, Measure, Part, SourceOptions
from shardpipe.packing.files import as_utf8, make_keys
from shardpipe.packing.metadata import FOLDER
from shardpipe.packing.parquet.cells import may_hold_files
from shardpipe.packing.parquet.classes import RowLabels
from shardpipe.packing.parquet.rows import SampleMaker, unreadable
from shardpipe.packing.parquet.table import Damage, Rows, Table, map_tables, numbered_name
from shardpipe.packing.splits import SplitDeclaration, by_column, by_names, choose_split
from shardpipe.packing.spool import Spool
from shardpipe.storage.address import Address, is_remote

_Cells = tuple[str, ...]  # a row's values in the columns that may name its split


def collect_parquet(
    urls: list[str], root: Path | None, options: SourceOptions, is_whole: bool
) -> Collection:
    """`root` is the source, if that is a local folder. `is_whole` if it means all of a set."""
    if options.split and os.path.isfile(options.split):
        raise ShardpipeError("For Parquet, --split takes the name of a split, and no list.")
    collection = Collection()
    names = dict(zip(urls, _short_names(urls), strict=True))
    declarations = list(_splits_by_name(list(names.values())))
    chosen = urls
    if any(declaration.separating() for declaration in declarations):
        chosen = list(
            compress(urls, choose_split(declarations, list(names.values()), options, collection))
        )
        collection.ignored["files of other splits"] = collection.ignored.pop(
            "samples of other splits", Spool()
        )
    if is_whole:
        _refuse_missing([names[url] for url in chosen])
    tables = _open_tables(chosen, options, collection)
    local = [Path(url).parent for url in chosen if not is_remote(url)]
    folders = dict.fromkeys(filter(None, [options.images, root, *local]))
    maker = SampleMaker(tables, [Path(os.path.abspath(folder)) for folder in folders], options)
    labels = RowLabels(tables, maker.columns, [url for url in urls if url not in set(chosen)])
    collection.classes = labels.classes
    maker.describe(collection)
    split = _RowSplit(tables, [names[table.url] for table in tables], options, collection)

    in_several = len({posixpath.dirname(names[url]) for url in chosen}) > 1
    stems = dict(zip(chosen, _make_stems(chosen), strict=True))
    for table in tables:
        more = {FOLDER: posixpath.dirname(names[table.url])} if in_several else {}
        reader = _PartReader(table, stems[table.url], more, maker, labels, split)
        collection.parts += [
            Part(count, partial(reader.read, rows))
            for rows in table.parts
            if (count := split.count(table, rows))
        ]
    versions = ascii([(stems[table.url], table.file.version) for table in tables])
    collection.measure = partial(Measure, hashlib.sha256(versions.encode()).hexdigest())
    return collection


def embeds_files(url: str) -> bool:
    """Whether a table has files in its cells, and does not just describe others."""
    with suppress(Damage, ShardpipeError):
        return any(may_hold_files(field.type) for field in Table(url).schema)
    return False


class _RowSplit:
    """The rows that are packed, where a column tells splits apart."""

    def __init__(
        self,
        tables: Sequence[Table],
        names: list[str],
        options: SourceOptions,
        collection: Collection,
    ) -> None:
        self.columns = [] if options.allow_splits else _find_split_columns(tables[0])
        counts = map_tables(self._count_cells, tables)
        self._counts = dict(zip((table.url for table in tables), counts, strict=True))
        # Rows that are alike in their file and in these columns are chosen together.
        groups = [
            (name, cells)
            for name, parts in zip(names, counts, strict=True)
            for cells in sorted(set[_Cells]().union(*parts.values()))
        ]
        declarations = [
            declaration
            for number, column in enumerate(self.columns)
            for declaration in by_column(column, (cells[number] for _, cells in groups))
        ]
        declarations += _splits_by_name([name for name, _ in groups])
        kept = choose_split(declarations, list(map(str, groups)), options, Collection())
        self._kept = {cells for _, cells in compress(groups, kept)}
        total = sum(len(rows.numbers) for table in tables for rows in table.parts)
        if others := total - sum(self.count(t, rows) for t in tables for rows in t.parts):
            collection.advice.append(f"Rows of other splits: {others:,}. They were left out.")

    def count(self, table: Table, rows: Rows) -> int:
        return sum(n for cells, n in self._counts[table.url][rows].items() if cells in self._kept)

    def choose(self, batch: Any) -> list[bool]:
        return [cells in self._kept for cells in self._cells(batch)]

    def _count_cells(self, table: Table) -> dict[Rows, Counter[_Cells]]:
        if not self.columns:
            return {rows: Counter({(): len(rows.numbers)}) for rows in table.parts}
        try:
            return {
                rows: Counter(
                    c for batch in table.read(rows, self.columns) for c in self._cells(batch)
                )
                for rows in table.parts
            }
        except ValueError as error:
            raise ShardpipeError(
                describe(table.url, None, f"{error}. Restore or remove it.")
            ) from None

    def _cells(self, batch: Any) -> list[_Cells]:
        texts = [list(map(_as_text, batch.column(name).to_pylist())) for name in self.columns]
        return list(zip(*texts, strict=True)) if texts else [()] * len(batch)


class _PartReader:
    """Reads the samples of one file."""

    def __init__(
        self,
        table: Table,
        stem: str,
        more: dict[str, str],
        maker: SampleMaker,
        labels: RowLabels,
        split: _RowSplit,
    ) -> None:
        self._table, self._stem, self._more = table, stem, more
        self._maker, self._labels, self._split = maker, labels, split

    def read(self, rows: Rows) -> Iterator[LooseSample]:
        """After damage, the rows that are left come as bad samples, so that each is counted."""
        numbers, left = iter(rows.numbers), self._split.count(self._table, rows)
        try:
            for batch in self._table.read(rows, [*self._maker.columns, *self._split.columns]):
                found = zip(
                    self._maker.read_rows(batch), self._split.choose(batch), numbers, strict=False
                )
                for row, is_kept, number in found:
                    if is_kept:
                        left -= 1
                        yield self._make(number, row)
        except Damage as damage:
            for _, number in zip(range(left), numbers, strict=False):
                yield self._make(number, ValueError(f"the file from here on: {damage}"))

    def _make(self, number: int, row: dict[str, Any] | ValueError) -> LooseSample:
        key, place = f"{self._stem}_{number:06}", f"{self._table.url}, row {number}"
        if isinstance(row, ValueError):
            return unreadable(key, place, row)
        record = Record(self._table.url, place, row)
        return self._maker.make(key, record, self._labels.number_of(record), self._more)


def _open_tables(urls: list[str], options: SourceOptions, collection: Collection) -> list[Table]:
    """Those that have rows. One that is no Parquet is a fault."""

    def open_table(url: str) -> Table | str:
        try:
            return Table(url)
        except Damage as damage:
            return describe(url, None, f"{damage}.")

    opened = map_tables(open_table, urls)
    collection.faults += [fault for fault in opened if isinstance(fault, str)]
    tables = [table for table in opened if isinstance(table, Table) and table.parts]
    if not tables:
        raise ShardpipeError(" ".join(["The source has no row to pack.", *collection.faults[:1]]))
    for table in tables:
        if odd := sorted(set(table.schema.names) ^ set(tables[0].schema.names)):
            raise ShardpipeError(
                printable(
                    f"Only one of {tables[0].url} and {table.url} has the column(s) "
                    f"{abridge(odd)}. Give a folder or a pattern of files with the same columns."
                )
            )
    return tables


def _refuse_missing(names: list[str]) -> None:
    """Names such as train-00002-of-00003.parquet show a download that broke off."""
    sets = defaultdict(set)
    for name in names:
        if match := re.fullmatch(r"(.*-)(\d+)-of-(\d+)(-[0-9a-f]+)?\.\w+", name):
            sets[match[1], match[3]].add(int(match[2]))
    for (start, total), numbers in sets.items():
        if len(numbers) < int(total):
            missing = next(
                n for n in range(int(total) in numbers, int(total) + 1) if n not in numbers
            )
            given = ",".join(f"{n:0{len(total)}}" for n in sorted(numbers)[:2])
            pattern = f"{start}{{{given}}}" if "," in given else start + given
            raise ShardpipeError(
                printable(
                    f"The source has {len(numbers):,} of {int(total):,} files, and lacks "
                    f"{start}{missing:0{len(total)}}-of-{total}. Fetch the rest or, to pack only "
                    f"some, give their numbers, as in '{pattern}-of-*.parquet'."
                )
            )


def _short_names(urls: list[str]) -> list[str]:
    """Paths from the folder that holds them all."""
    paths = [f"/{url.root}/{url.key}" if isinstance(url, Address) else url for url in urls]
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    return [as_utf8(posixpath.relpath(path, folder)) for path in paths]


def _make_stems(urls: list[str]) -> Sequence[str]:
    """What each file's keys start with: its stem, after its folders if another has that stem."""
    paths = _short_names(urls)
    names = list(map(posixpath.basename, paths))
    return make_keys(names if len(set(names)) == len(names) else paths)


def _splits_by_name(names: list[str]) -> Iterator[SplitDeclaration]:
    yield from by_names(names)
    yield from by_column("split", map(numbered_name, names), "the names of its files")


def _find_split_columns(table: Table) -> list[str]:
    """Those whose first rows could name splits."""
    names = [
        field.name
        for field in table.schema
        if re.search("string|^u?int|^bool", str(field.type)) and not field.type.num_fields
    ]
    with suppress(ValueError):  # damage, which is reported with the rows that it costs
        first = next(table.read(table.parts[0], names)).to_pydict() if names else {}
        return [
            name
            for name, cells in first.items()
            if any(any(each.splits) for each in by_column(name, map(_as_text, cells)))
            or (not any(cells) and any(by_column(name, ["0"])))
        ]
    return []


def _as_text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()
