"""A job's rows, kept as columns. With small samples, an object for each would cost the most."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardpipe.decode.job import Row, Size
from shardpipe.storage.shard import Extent, Extents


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


def stored_bytes(rows: Sequence[Row]) -> int:
    if isinstance(rows, Table):
        return sum(sum(column.extents.sizes) for column in rows.columns.values())
    sources = (member[1] for row in rows for member in row.members.values() if member)
    return sum(len(source) if isinstance(source, bytes) else source.size for source in sources)
