"""A job's rows, kept as columns. With small samples, an object for each would cost the most."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from shardpipe.decode.job import Member, Row, Size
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
    sources: list[str] | None = None  # in a Mix, the name of each row's source
    names: dict[str, list[str]] = field(default_factory=dict)  # and the columns of each source

    @classmethod
    def mixed(cls, tables: Mapping[str, "Table"], sources: list[str]) -> "Table":
        """One row for each of `sources`: the next of that source's table."""

        def merged(lists: Iterable[list[Any]]) -> list[Any]:
            rest = dict(zip(tables, map(iter, lists), strict=True))
            return list(map(next, map(rest.__getitem__, sources)))

        parts, columns = tables.values(), {}
        for name in dict.fromkeys(name for part in parts for name in part.columns):
            own = [part.columns.get(name) or _blank(len(part)) for part in parts]
            extents = map(merged, zip(*(column.extents for column in own), strict=True))
            columns[name] = Column(merged(column.extensions for column in own), Extents(*extents))
        return cls(
            merged(part.keys for part in parts),
            merged(part.urls for part in parts),
            merged(part.seeds for part in parts),
            merged(part.sizes for part in parts),
            columns,
            sources,
            {source: list(part.columns) for source, part in tables.items()},
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __iter__(self) -> Any:
        return iter(self._rows)

    def extents(self) -> Extents:
        """Where all members are, column after column. One that a sample lacks has size 0."""
        joined = Extents([], [], [], [])
        for _, (shards, offsets, sizes, crcs) in self.columns.values():
            joined.shards.extend(shards)
            joined.offsets.extend(offsets)
            joined.sizes.extend(sizes)
            joined.crcs.extend(crcs)
        return joined

    def moved(self, extents: Extents) -> "Table":
        """The same rows with their members at `extents` instead, and no secret in their URLs."""
        columns, count = {}, len(self)
        for i, (name, column) in enumerate(self.columns.items()):
            own: list[Any] = [values[i * count : (i + 1) * count] for values in extents]
            columns[name] = Column(column.extensions, Extents(*own))
        return replace(self, urls=list(map(str, self.urls)), columns=columns)

    @cached_property
    def _rows(self) -> list[Row]:
        sources: Sequence[str | None] = self.sources or (None,) * len(self)
        members: dict[str, list[Member | None]] = {}
        for name, (extensions, extents) in self.columns.items():
            pairs = zip(extensions, map(Extent, *extents), strict=True)
            members[name] = [None if found is None else (found, extent) for found, extent in pairs]
        own = [
            {name: members[name][i] for name in (members if source is None else self.names[source])}
            for i, source in enumerate(sources)
        ]
        return list(map(Row, self.keys, self.urls, self.seeds, self.sizes, own, sources))


def _blank(count: int) -> Column:
    zeros = [0] * count
    return Column([None] * count, Extents([Shard("", 0)] * count, zeros, zeros, zeros))


def stored_bytes(rows: Sequence[Row]) -> int:
    if isinstance(rows, Table):
        return sum(sum(column.extents.sizes) for column in rows.columns.values())
    sources = (member[1] for row in rows for member in row.members.values() if member)
    return sum(len(source) if isinstance(source, bytes) else source.size for source in sources)
