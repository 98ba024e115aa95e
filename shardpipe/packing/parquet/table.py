"""One Parquet file, read a few rows at a time, however large its row groups are."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from shardpipe.manifest.records import check_columns, import_parquet
from shardpipe.storage.seekable import SeekableFile
from shardpipe.waiting import ThreadPool

PART_BYTES = 64 << 20  # of row groups that are read together, unless one alone is larger
READ_BYTES = 4 << 20  # at a time, of each column
BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 128  # a value that is repeated counts once in the sizes that a file states
PEEKED_ROWS = 16
FILES_AT_ONCE = 8

T = TypeVar("T")
U = TypeVar("U")


class Damage(ValueError):
    """A file, or the rest of its rows, cannot be read."""


class Rows(NamedTuple):
    """Some row groups that follow each other."""

    groups: range
    numbers: range  # of the rows, in the file
    size: int  # unpacked

    @property
    def at_once(self) -> int:
        return min(MAX_BATCH_ROWS, 1 + BATCH_BYTES * len(self.numbers) // max(1, self.size))


class Table:
    """Its footer is read again with each part, since those of a large dataset would fill memory."""

    def __init__(self, url: str) -> None:
        self.url, self.file = url, SeekableFile(url)
        with self._open(cause="it is not Parquet, or is cut short") as parquet:
            self.schema = parquet.schema_arrow
            check_columns(url, self.schema.names)
            self.parts = list(_join_groups(parquet.metadata))

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        """What the library `datasets` has recorded of each column."""
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            found = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            return {name: said for name, said in found.items() if isinstance(said, dict)}
        return {}

    def read(self, rows: Rows, columns: Sequence[str]) -> Iterator[Any]:
        """Record batches. Raises `Damage`."""
        with self._open() as parquet:
            footer, leaves = parquet.metadata, _find_leaves(parquet, columns)
        with self._open(footer, _find_stretch(footer, rows.groups, leaves)) as parquet:
            yield from parquet.reader.iter_batches(rows.at_once, rows.groups, leaves, False)

    def peek(self, column: str) -> Iterator[list[Any]]:
        """A column's values from the top, a few at a time. Row groups with none are not read."""
        with self._open() as parquet:
            leaves, count = _find_leaves(parquet, [column]), min(PEEKED_ROWS, self.parts[0].at_once)
            for number in range(parquet.num_row_groups):
                chunks = map(parquet.metadata.row_group(number).column, leaves)
                if not all(
                    c.is_stats_set and c.statistics.null_count == c.num_values for c in chunks
                ):
                    for batch in parquet.reader.iter_batches(count, [number], leaves, False):
                        yield batch.column(0).to_pylist()

    @contextmanager
    def _open(
        self, footer: Any = None, stretch: tuple[int, int] = (0, 0), cause: str = "it is damaged"
    ) -> Iterator[Any]:
        pyarrow = import_parquet()
        with self.file.open(stretch) as file:
            try:
                yield pyarrow.parquet.ParquetFile(
                    file,
                    metadata=footer,
                    buffer_size=READ_BYTES,
                    pre_buffer=False,  # which would hold all of a row group
                    page_checksum_verification=True,
                )
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                if isinstance(error, MemoryError):
                    raise
                raise Damage(f"{cause}: {' '.join(str(error).split()).rstrip('.')}") from None


def numbered_name(url: str) -> str:
    """`train` for train-00000-of-00004.parquet. On the Hub that is its split, whatever the word."""
    match = re.search(r"([^/]+)-\d+-of-\d+(-[0-9a-f]+)?\.\w+$", url)
    return match[1] if match else ""


def _join_groups(footer: Any) -> Iterator[Rows]:
    first = start = stop = size = 0
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if stop > start and size + group.total_byte_size > PART_BYTES:
            yield Rows(range(first, number), range(start, stop), size)
            first, start, size = number, stop, 0
        stop, size = stop + group.num_rows, size + group.total_byte_size
    if stop > start:
        yield Rows(range(first, footer.num_row_groups), range(start, stop), size)


def _find_leaves(parquet: Any, columns: Sequence[str]) -> list[int]:
    """The stored columns behind some names. pyarrow would take a name with a dot for a path."""
    return [n for n, path in enumerate(parquet.reader.column_paths) if path[0] in columns]


def _find_stretch(footer: Any, groups: range, leaves: list[int]) -> tuple[int, int]:
    """The bytes to fetch in one request: all that are needed, if few others lie between them."""
    chunks = [footer.row_group(group).column(leaf) for group in groups for leaf in leaves]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    sizes = [chunk.total_compressed_size for chunk in chunks]
    start, stop = min(starts), max(map(sum, zip(starts, sizes, strict=True)))
    return (start, stop) if stop - start <= 2 * min(sum(sizes), PART_BYTES) else (0, 0)


def map_tables(function: Callable[[T], U], tables: Sequence[T]) -> list[U]:
    """Side by side, since each file in a store takes several round trips."""
    with ThreadPool(FILES_AT_ONCE, "parquet") as threads:
        return list(threads.map(function, tables))
