"""One batch to be made. A job is self-contained, so whoever makes it needs no manifest or plan.

The rows of a batch, before they are read. They are kept as columns: with small samples, an
object for each would be the largest cost.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain
from operator import iadd
from typing import Any, NamedTuple, cast

from shardpipe.geometry import Size
from shardpipe.storage.shard import Extent, Extents, Shard

Sample = dict[str, Any]
Member = tuple[str, Extent | bytes]  # its extension, and its bytes or where they are


class Row(NamedTuple):
    """One visit to a sample, as `Rows` gives it to whoever decodes."""

    key: str
    url: str
    seed: int  # 64 bits, for this visit
    size: Size | None  # of the main picture, upright
    members: dict[str, Member | None]  # by batch key
    source: str | None = None  # its name in a Mix


class FieldMembers(NamedTuple):
    """One field of every row."""

    extensions: list[str | None]  # None where a sample lacks the member
    contents: Extents | list[bytes]  # where the members are or, with no index, their bytes


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """The rows of one job."""

    keys: list[str]
    urls: list[str]
    seeds: list[int]
    sizes: list[Size | None]
    columns: dict[str, FieldMembers]  # by batch key
    sources: list[str] | None = None  # in a Mix, the name of each row's source
    names: list[list[str]] | None = None  # the columns that each row has, if not all have all

    @classmethod
    def in_memory(cls, rows: Sequence[Row]) -> "Rows":
        """From rows that hold their members' bytes."""
        keys, urls, seeds, sizes, members, _ = map(list, zip(*rows, strict=True))
        columns = {}
        for name in dict.fromkeys(chain.from_iterable(members)):
            found = [own.get(name) or (None, b"") for own in members]
            columns[name] = FieldMembers(*map(list, zip(*found, strict=True)))
        return cls(keys, urls, seeds, sizes, columns, names=list(map(list, members)))

    @classmethod
    def mixed(cls, parts: Mapping[str, "Rows"], sources: list[str]) -> "Rows":
        """One row for each of `sources`: the next of that source's rows."""

        def merged(lists: Iterable[list[Any]]) -> list[Any]:
            rest = dict(zip(parts, map(iter, lists), strict=True))
            return list(map(next, map(rest.__getitem__, sources)))

        every, columns = parts.values(), {}
        for name in dict.fromkeys(name for part in every for name in part.columns):
            own = [part.columns.get(name) or _blank(len(part)) for part in every]
            extents = map(merged, zip(*(column.contents for column in own), strict=True))
            columns[name] = FieldMembers(
                merged(column.extensions for column in own), Extents(*extents)
            )
        return cls(
            merged(part.keys for part in every),
            merged(part.urls for part in every),
            merged(part.seeds for part in every),
            merged(part.sizes for part in every),
            columns,
            sources,
            merged([list(part.columns)] * len(part) for part in every),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        return self._each[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._each)

    def stored_bytes(self) -> int:
        contents = (column.contents for column in self.columns.values())
        return sum(sum(c.sizes if isinstance(c, Extents) else map(len, c)) for c in contents)

    def extents(self) -> Extents:
        """Where all members are, column after column. One that a sample lacks has size 0."""
        parts: list[Any] = [column.contents for column in self.columns.values()]
        fields = range(len(Extents._fields))
        return Extents(*(reduce(iadd, (part[i] for part in parts), []) for i in fields))

    def moved(self, extents: Extents) -> "Rows":
        """The same rows with their members at `extents` instead, and no secret in their URLs."""
        columns, count = {}, len(self)
        for i, (name, column) in enumerate(self.columns.items()):
            own: list[Any] = [values[i * count : (i + 1) * count] for values in extents]
            columns[name] = FieldMembers(column.extensions, Extents(*own))
        return replace(self, urls=list(map(str, self.urls)), columns=columns)

    @cached_property
    def _each(self) -> list[Row]:
        members: dict[str, list[Member | None]] = {}
        for name, (extensions, contents) in self.columns.items():
            each = map(Extent, *contents) if isinstance(contents, Extents) else contents
            pairs = zip(extensions, each, strict=True)
            members[name] = [None if pair[0] is None else cast(Member, pair) for pair in pairs]
        names = self.names or [list(members)] * len(self)
        own = [{name: members[name][i] for name in row} for i, row in enumerate(names)]
        sources: Sequence[str | None] = self.sources or [None] * len(self)
        return list(map(Row, self.keys, self.urls, self.seeds, self.sizes, own, sources))


def _blank(count: int) -> FieldMembers:
    zeros = [[0] * count] * (len(Extents._fields) - 1)
    return FieldMembers([None] * count, Extents([Shard("", 0)] * count, *zeros))


class Job(NamedTuple):
    """The rows of one batch or, with `replaces`, spares for those of its rows that failed."""

    rows: Rows
    valid: list[bool]
    target: Size | None  # None leaves pictures at their own size
    seed: int  # for `batch_transform`
    replaces: Sequence[int] = ()  # the row of the batch that each spare is for
    frames: int | None = None  # of each clip; None gives all that it can fill
    edge: float | None = None  # of a bucket by length
