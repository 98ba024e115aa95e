"""Which of a row's members are read by range, and how each is then opened."""

from collections.abc import Iterator
from functools import partial

from shardpipe.decode.recipe import Recipe
from shardpipe.job import ColumnRole, ColumnSpec, Row
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent
from shardpipe.storage.stretches import IN_STORE, ON_DISK, LargeMember, Stretches

_DECODED = ColumnRole.VALUE, ColumnRole.MATCH


def open_large_members(row: Row, recipe: Recipe, reader: Reader) -> Row:
    """The row with a `LargeMember` in place of each extent that need not be read whole."""
    if not (large := row.large):
        return row

    def read(whole: Extent, part: Extent) -> bytes:
        large.unread.append(-part.size)
        try:
            return reader.read(part)
        except ValueError:
            if part.shard is whole.shard:  # the shard of a copy was checked as it was fetched
                reader.check_shard(whole)
            raise

    members, opened = dict(row.members), {}  # the fields of one member share it
    for column, extension, extent, stretches in _find_ranged(row, recipe):
        if extent.digest not in opened:
            pace = IN_STORE if reader.is_in_store(extent.shard) else ON_DISK
            how = partial(read, extent), large.copies.get(extent.digest, ()), pace
            opened[extent.digest] = LargeMember(extent, stretches, *how)
        members[column] = extension, opened[extent.digest]
        large.unread.append(extent.size)
    return row._replace(members=members)


def _find_ranged(row: Row, recipe: Recipe) -> Iterator[tuple[ColumnSpec, str, Extent, Stretches]]:
    assert row.large
    for column, member in row.members.items():
        if not (recipe.decode and member and column.role in _DECODED):
            continue
        extension, extent = member
        if isinstance(extent, Extent) and (stored := row.large.stretches.get(extent.digest)):
            stretches = Stretches.parse(stored)
            if stretches.outline and recipe.codec(column.name, extension).reads_ranges:
                yield column, extension, extent, stretches
