"""One batch to be made, and its rows before they are read.

A job is self-contained, so whoever makes the batch needs no manifest or plan. Its rows are kept as
columns: with small samples, an object for each row would be the largest cost.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, reduce
from itertools import chain
from operator import iadd
from typing import Any, NamedTuple, cast

from shardpipe.codecs.window import Window
from shardpipe.geometry import Size
from shardpipe.storage.shard import Extent, Extents, Shard
from shardpipe.storage.stretches import Content, Copy

Sample = dict[str, Any]
Member = tuple[str, Extent | Content]  # its extension, and its bytes or where they are

UNREAD_BYTES = "unread_bytes"  # among a batch's counts: of members that were read by range
RAW_KEY = "__raw__"  # in a sample: the bytes of its `RAW` columns, by extension


class ColumnRole(str, Enum):  # a `str`, whose hash costs less than an `Enum`'s
    """What becomes of a member once it is read."""

    VALUE = "value"  # it is decoded, and is the value of a batch key
    MATCH = "match"  # it is decoded, and appended to the list of a field with a star
    FIT = "fit"  # it says how `pack` scaled and cut the image, which the size keys then allow for
    SIZES = "sizes"  # it has the size keys of an image that is not read
    VISIT = "visit"  # it has those, and the crop, flip and frames that the row must get again
    RAW = "raw"  # it goes along as bytes under `RAW_KEY`, and no transform sees it


class ColumnSpec(NamedTuple):
    """Names one column of a job's rows, and says what it is for.

    A field with a star has several: a `VALUE` column with no member, which begins its list, and
    then a `MATCH` column for each `extension` that matches. The extensions that other columns are
    read from are no part of this, since they differ between the sources of one batch.
    """

    name: str  # a batch key or, for a role that has none, what the member is called
    role: ColumnRole = ColumnRole.VALUE
    extension: str = ""


SIZES_COLUMN = ColumnSpec("sizes", ColumnRole.SIZES)
VISIT_COLUMN = ColumnSpec("visit", ColumnRole.VISIT)


class Large(NamedTuple):
    """What a row needs to read its large members by range. Those are known by their digests."""

    stretches: Mapping[int, bytes]
    copies: Mapping[int, Sequence[Copy]]  # what has been fetched ahead
    unread: list[int]  # the job's tally, which adds up to the bytes that were spared

    @classmethod
    def of(cls, stretches: Mapping[int, bytes]) -> "Large | None":
        return cls(stretches, {}, []) if stretches else None


class Ranges(NamedTuple):
    """The parts of large members that a job is foreseen to read."""

    instead_of: list[int]  # those members, by their place among the job's extents
    rows: list[int]  # [part]
    starts: list[int]  # [part]: in its member
    extents: Extents  # [part]: each has its member's digest


class Row(NamedTuple):
    """One visit to a sample, as `Rows` gives it to whoever decodes."""

    key: str
    url: str
    seed: int  # 64 bits, for this visit
    size: Size | None  # of the main image, upright
    members: dict[ColumnSpec, Member | None]
    source: str | None = None  # its name in a Mix
    window: Window | None = None  # the part of its members that it is
    large: Large | None = None

    def member(self, name: str) -> Member | None:
        """The one that is the value of a batch key, if the sample has it."""
        return self.members.get(ColumnSpec(name))

    @property
    def has_recorded_crop(self) -> bool:
        """Whether its crop, flip and frames come from a member, and not from its seed."""
        return VISIT_COLUMN in self.members


class FieldMembers(NamedTuple):
    """One column: a member of every row."""

    extensions: list[str | None]  # None where a sample lacks the member
    contents: Extents | list[bytes]  # where the members are or, with no index, their bytes

    @property
    def sizes(self) -> Sequence[int]:
        """As stored, and 0 where a sample lacks the member."""
        contents = self.contents
        return contents.sizes if isinstance(contents, Extents) else list(map(len, contents))


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """The rows of one job."""

    keys: list[str]
    urls: list[str]
    seeds: list[int]
    sizes: list[Size | None]
    columns: dict[ColumnSpec, FieldMembers]
    sources: list[str] | None = None  # in a Mix, the name of each row's source
    own_columns: list[list[ColumnSpec]] | None = None  # of each row, if not all have all
    windows: list[Window | None] | None = None  # of each row, if any has one
    stretches: Mapping[int, bytes] = field(default_factory=dict)  # of large members, by digest
    ranges: Ranges | None = None

    @classmethod
    def in_memory(cls, rows: Sequence[Row]) -> "Rows":
        """From rows that hold their members' bytes."""
        keys, urls, seeds, sizes, members, *_ = map(list, zip(*rows, strict=True))
        columns = {}
        for spec in dict.fromkeys(chain.from_iterable(members)):
            found = [own.get(spec) or (None, b"") for own in members]
            columns[spec] = FieldMembers(*map(list, zip(*found, strict=True)))
        return cls(keys, urls, seeds, sizes, columns, own_columns=list(map(list, members)))

    @classmethod
    def mixed(cls, parts: Mapping[str, "Rows"], sources: list[str]) -> "Rows":
        """One row for each of `sources`: the next of that source's rows."""

        def merged(lists: Iterable[list[Any]]) -> list[Any]:
            rest = dict(zip(parts, map(iter, lists), strict=True))
            return list(map(next, map(rest.__getitem__, sources)))

        every, columns = parts.values(), {}
        for spec in dict.fromkeys(spec for part in every for spec in part.columns):
            own = [part.columns.get(spec) or _blank(len(part)) for part in every]
            extents = map(merged, zip(*(column.contents for column in own), strict=True))
            columns[spec] = FieldMembers(
                merged(column.extensions for column in own), Extents(*extents)
            )
        windows: list[Any] = [part.windows or [None] * len(part) for part in every]
        return cls(
            merged(part.keys for part in every),
            merged(part.urls for part in every),
            merged(part.seeds for part in every),
            merged(part.sizes for part in every),
            columns,
            sources,
            merged([list(part.columns)] * len(part) for part in every),
            merged(windows) if any(part.windows for part in every) else None,
            {digest: own for part in every for digest, own in part.stretches.items()},
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        return self._each[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._each)

    def stored_bytes(self) -> int:
        return sum(sum(column.sizes) for column in self.columns.values())

    def extents(self) -> Extents:
        """Where all members are, column after column. One that a sample lacks has size 0.

        Any `ranges` follow them.
        """
        parts: list[Any] = [column.contents for column in self.columns.values()]
        parts += [self.ranges.extents] if self.ranges else []
        fields = range(len(Extents._fields))
        return Extents(*(reduce(iadd, (part[i] for part in parts), []) for i in fields))

    def moved(self, extents: Extents) -> "Rows":
        """The same rows with their members at `extents` instead, and no secret in their URLs."""
        columns, count = {}, len(self)
        for i, (spec, column) in enumerate(self.columns.items()):
            own: list[Any] = [values[i * count : (i + 1) * count] for values in extents]
            columns[spec] = FieldMembers(column.extensions, Extents(*own))
        rest: list[Any] = [values[len(columns) * count :] for values in extents]
        ranges = self.ranges and self.ranges._replace(extents=Extents(*rest))
        return replace(self, urls=list(map(str, self.urls)), columns=columns, ranges=ranges)

    @cached_property
    def unread(self) -> list[int]:
        """See `Large`."""
        return []

    @cached_property
    def _each(self) -> list[Row]:
        members: dict[ColumnSpec, list[Member | None]] = {}
        for spec, (extensions, contents) in self.columns.items():
            each = map(Extent, *contents) if isinstance(contents, Extents) else contents
            pairs = zip(extensions, each, strict=True)
            members[spec] = [None if pair[0] is None else cast(Member, pair) for pair in pairs]
        specs = self.own_columns or [list(members)] * len(self)
        own = [{spec: members[spec][i] for spec in row} for i, row in enumerate(specs)]
        sources: Sequence[str | None] = self.sources or [None] * len(self)
        windows = self.windows or [None] * len(self)
        facts = self.keys, self.urls, self.seeds, self.sizes, own, sources, windows
        return list(map(Row, *facts, self._large()) if self.stretches else map(Row, *facts))

    def _large(self) -> list[Large]:
        copies: list[dict[int, list[Copy]]] = [{} for _ in self.keys]
        if ranges := self.ranges:
            parts = zip(ranges.rows, ranges.starts, map(Extent, *ranges.extents), strict=True)
            for row, start, extent in parts:
                copies[row].setdefault(extent.digest, []).append(Copy(start, extent))
        return [Large(self.stretches, own, self.unread) for own in copies]


class Packing(NamedTuple):
    """Under `Packs`, what the plan says of each row of a job."""

    packs: list[int]  # its pack in this batch, ascending from 0; empty in a job of spares
    lengths: list[int]  # by the index, with the tokens of its images
    keeps_rows: bool = False  # even one whose spare is too long, for a caller that counts on each


class Job(NamedTuple):
    """The rows of one batch or, with `replaces`, spares for those of its rows that failed."""

    rows: Rows
    valid: list[bool]
    target: Size | None  # None leaves images at their own size
    seed: int  # for `batch_transform`
    replaces: Sequence[int] = ()  # the row of the batch that each spare is for
    frames: int | None = None  # of each clip; None gives all that it can fill
    edge: float | None = None  # of a bucket by length
    # Under `Mosaic`, for each row: the numbers of itself and its partners, or none. Partners that
    # are not rows of this batch come last in `rows`, and have no entry here or in `valid`.
    groups: Sequence[tuple[int, ...]] = ()
    packing: Packing | None = None


def _blank(count: int) -> FieldMembers:
    zeros = [[0] * count] * (len(Extents._fields) - 1)
    return FieldMembers([None] * count, Extents([Shard("", 0)] * count, *zeros))
