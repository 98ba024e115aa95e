"""A job's rows, kept as columns. With small samples, an object for each would cost the most."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from shardpipe.decode.job import Row, Size
from shardpipe.storage.shard import Extent, Extents, Shard


class Column(NamedTuple):
    extensions: list[str | None]  # None where a sample lacks the member
    extents: Extents


@dataclass(frozen=True)
class Table(Sequence[Row]):
    keys: list[str]
    urls: list[str]
    seeds: list[int]
    sizes: list[Size | None]
    columns: dict[str, Column]  # by batch key

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __iter__(self) -> Any:
        return iter(self._rows)

    @cached_property
    def _rows(self) -> list[Row]:
        rows = list(map(Row, self.keys, self.urls, self.seeds, self.sizes, ({} for _ in self.keys)))
        for name, (extensions, extents) in self.columns.items():
            for row, extension, extent in zip(rows, extensions, map(Extent, *extents), strict=True):
                row.members[name] = None if extension is None else (extension, extent)
        return rows


def extents_by_row(rows: Sequence[Row]) -> Iterable[Sequence[Extent]]:
    """Where the members of a manifest's rows are. One that a sample lacks may have size 0."""
    if isinstance(rows, Table):
        return zip(*(map(Extent, *column.extents) for column in rows.columns.values()), strict=True)
    return ([cast(Extent, member[1]) for member in row.members.values() if member] for row in rows)


def moved(rows: Sequence[Row], extents: Sequence[tuple[Shard, int, int, int]]) -> Sequence[Row]:
    """Rows whose members are at `extents` instead, and whose URLs hold no secret."""
    if isinstance(rows, Table):
        step = len(rows.columns)
        columns = {
            name: Column(
                column.extensions, Extents(*map(list, zip(*extents[i::step], strict=True)))
            )
            for i, (name, column) in enumerate(rows.columns.items())
        }
        return replace(rows, urls=list(map(str, rows.urls)), columns=columns)
    new = iter(extents)
    return [
        row._replace(
            url=str(row.url),
            members={k: m and (m[0], Extent(*next(new))) for k, m in row.members.items()},
        )
        for row in rows
    ]


def stored_bytes(rows: Sequence[Row]) -> int:
    if isinstance(rows, Table):
        return sum(sum(column.extents.sizes) for column in rows.columns.values())
    sources = (member[1] for row in rows for member in row.members.values() if member)
    return sum(len(source) if isinstance(source, bytes) else source.size for source in sources)
