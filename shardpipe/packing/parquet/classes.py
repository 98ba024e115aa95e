"""The class of each row, from the column `label` and the names that the files give its numbers."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardpipe.errors import ShardpipeError, describe, printable
from shardpipe.manifest.records import PARQUET, Record, same_column
from shardpipe.packing.labels import column_labels
from shardpipe.packing.parquet.table import Damage, Table, map_tables, numbered_name
from shardpipe.packing.splits import other_splits
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import expand_files
from shardpipe.storage.locations.splits import splits_in


class RowLabels:
    """By the rules for a metadata file. `others` are the source's files of other splits."""

    def __init__(self, tables: Sequence[Table], columns: list[str], others: list[str]) -> None:
        self.classes: list[str] = []
        self._numbers: dict[str | None, int | None] | None = {}  # None where they stay as they are
        self._column = column = _find_column(tables[0], columns)
        if not column:
            return
        self.classes = _declared_names(tables[0], column)
        for table in tables:
            if _declared_names(table, column) != self.classes:
                raise ShardpipeError(
                    printable(
                        f"{tables[0].url} and {table.url} have other classes for the numbers in "
                        f'"{column}". Pack them apart, or pass --without {column}.'
                    )
                )
        types = {str(table.schema.field(column).type) for table in tables} - {"null"}
        if all(form.startswith(("int", "uint")) for form in types):
            self._numbers = None
            return

        def read_other_splits() -> list[list[Record]]:
            urls = {*others, *_find_neighbours([table.url for table in tables])}
            return map_tables(self._read_other, sorted(urls - {table.url for table in tables}))

        records = [record for own in map_tables(self._distinct, tables) for record in own]
        numbers, self.classes = column_labels(records, read_other_splits)
        self._numbers = dict(zip((r.text("label") for r in records), numbers, strict=True))

    def number_of(self, record: Record) -> int | None:
        """Where classes have names, the Hub marks a row that has none with -1."""
        if not self._column:
            return None
        if self._numbers is not None:
            return self._numbers.get(record.text(self._column))
        number: int | None = record.columns[self._column]
        return None if self.classes and number is not None and number < 0 else number

    def _distinct(self, table: Table) -> list[Record]:
        """A record for each label of a file, up to a fraction, which shows that they are scores."""
        found: dict[object, None] = {}
        try:
            for batch in (b for rows in table.parts for b in table.read(rows, [self._column])):
                values = batch.column(0).to_pylist()
                found |= dict.fromkeys(value for value in values if value == value)
                if any(isinstance(value, float) and value % 1 > 0 for value in values):
                    break
        except ValueError as error:
            raise ShardpipeError(
                describe(table.url, None, f"{error}. Restore or remove it.")
            ) from None
        return [Record(table.url, table.url, {"label": value}) for value in found]

    def _read_other(self, url: str) -> list[Record]:
        with suppress(Damage):  # it is no table of this dataset
            if _find_column(table := Table(url), [self._column]):
                return self._distinct(table)
        return []


def _find_column(table: Table, columns: list[str]) -> str:
    """One with a single value in each row. Some datasets call their classes `labels`."""
    for field in table.schema:
        is_declared = field.name == "labels" and _declared_names(table, field.name)
        is_single = not field.type.num_fields and "binary" not in str(field.type)
        if (
            field.name in columns
            and is_single
            and (is_declared or same_column(field.name, "label"))
        ):
            return str(field.name)
    return ""


def _declared_names(table: Table, column: str) -> list[str]:
    names = table.features.get(column, {}).get("names")
    return list(map(str, names)) if isinstance(names, list) else []


def _find_neighbours(urls: list[str]) -> Iterator[str]:
    """The files of other splits that lie beside those of a source which names only its own."""
    for url in {posixpath.dirname(url): url for url in urls}.values():
        if not isinstance(url, Address):
            folders = [os.path.dirname(url), *map(str, other_splits(Path(url).parent))]
            files = [str(p) for folder in folders for p in Path(folder).glob("*.parquet")]
        elif not url.is_web:  # which has no listing
            files = expand_files(url.beside("*.parquet"), PARQUET)
        else:
            continue
        own = _split_of(url)
        yield from (file for file in files if own and _split_of(file) not in ("", own))


def _split_of(url: str) -> str:
    return "".join(splits_in("/".join(url.split("/")[-2:]))) + numbered_name(url)
