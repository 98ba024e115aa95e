"""The second step: once all parts are stored, their samples are cut into the shards.

The shards depend only on the samples' order and sizes, and not on how the parts were cut. Most
often a part is just a shard, and needs only its name. Any other shard is copied together.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardpipe.arrays import Ints, join_chunks, narrowest
from shardpipe.errors import ShardpipeError, describe, printable
from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.packing.collection import Collection
from shardpipe.packing.order import PackSettings, Splits, cut, split_by_lots
from shardpipe.packing.parts import SAMPLES, SCAN, read_rows
from shardpipe.storage.tar_writer import finished_size
from shardpipe.writing.shards import BUFFER_BYTES


class Shard(NamedTuple):
    """One of the output."""

    split: str
    name: str
    rows: Ints  # its samples, counted over all parts
    folder: Path  # with its `SAMPLES` and `SCAN`, once it is done


class Shards:
    """Those of some stored parts. `listed` is the order, if it was known before they were read."""

    def __init__(
        self,
        parts: list[Path],
        listed: Splits | None,
        collection: Collection,
        settings: PackSettings,
    ) -> None:
        self._parts, self._options = parts, ScanOptions(video=collection.video)
        self.part_starts = np.cumsum([0, *(len(read_rows(part)) for part in parts)])
        count, narrow = int(self.part_starts[-1]), narrowest(collection.count)
        self.numbers = _load(parts, count, "number", narrow)
        if listed is None:
            self.splits = _split_stored(parts, self.numbers, collection, settings)
        else:  # so the parts follow that order
            held = np.zeros(collection.count, np.bool_)
            held[listed.get("val", [])] = True
            self.splits = {
                name: np.flatnonzero(held[self.numbers] == (name == "val")).astype(narrow)
                for name in listed
            }
        sizes = _load(parts, count, "size", np.int64)
        self.all: list[Shard] = []
        for split, order in self.splits.items():
            for number, rows in enumerate(cut(order, sizes, settings.shard_size)):
                name = f"{split}-{number:06}"
                folder = self._part_with_just(rows) or parts[0].with_name(name)
                self.all.append(Shard(split, f"{name}.tar", rows, folder))
        self._offsets = np.zeros(count + 1, np.int64)
        sizes.cumsum(out=self._offsets[1:])
        # For each part, the first and the last shard that it has a sample for.
        self._users = np.tile([len(self.all), -1], (len(parts), 1))
        for number, shard in enumerate(self.all):
            used = self._part_of(shard.rows)
            self._users[used, 0], self._users[used, 1] = (
                self._users[used, 0].clip(0, number),
                number,
            )

    def copy_together(self, shard: Shard, folder: Path) -> None:
        """Each part is read from front to back, and each piece goes straight to its place."""
        sizes = self._offsets[shard.rows + 1] - self._offsets[shard.rows]
        by_row = np.argsort(shard.rows)
        rows, places = shard.rows[by_row], (sizes.cumsum() - sizes)[by_row]
        parts = self._part_of(rows)
        follows = (np.diff(rows) == 1) & (np.diff(by_row) == 1) & (np.diff(parts) == 0)
        firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
        lengths = np.add.reduceat(sizes[by_row], firsts)
        starts = self._offsets[rows] - self._offsets[self.part_starts[parts]]
        pieces = np.column_stack([starts[firsts], places[firsts], lengths])
        used, bounds = np.unique(parts[firsts], return_index=True)
        with (folder / SAMPLES).open("wb") as tar:
            tar.truncate(finished_size(int(sizes.sum())))  # a tar ends in zeros
            for part, own in zip(used, np.split(pieces, bounds[1:]), strict=True):
                _copy(self._parts[part] / SAMPLES, tar, own.tolist())
            tar.flush()
            os.fsync(tar.fileno())
        index = scan(str(folder / SAMPLES), self._options)  # while the page cache holds it
        if index.faults:
            raise ShardpipeError(describe(shard.name, *index.faults[0]))
        index.save(folder / SCAN)

    def free_parts_of(self, shard: Shard) -> None:
        """Remove the tars of its parts that no shard needs any more, to make room for the next."""
        missing = np.zeros(len(self.all), np.bool_)
        for part in np.unique(self._part_of(shard.rows)):
            first, last = self._users[part]
            if missing[first : last + 1].any():
                continue
            waiting = (n for n in range(last, first - 1, -1) if not self.all[n].folder.exists())
            if (number := next(waiting, None)) is None:
                with suppress(FileNotFoundError):
                    (self._parts[part] / SAMPLES).unlink()
            else:
                missing[number] = True

    def _part_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.part_starts, rows, "right") - 1

    def _part_with_just(self, rows: Ints) -> Path | None:
        part = int(self._part_of(rows[:1])[0])
        start, end = self.part_starts[part : part + 2]
        return self._parts[part] if np.array_equal(rows, np.arange(start, end)) else None


def _load(parts: list[Path], count: int, name: str, dtype: DTypeLike = np.uint64) -> Ints:
    """One field of all parts' rows, of which there are `count`."""
    return join_chunks((read_rows(part)[name] for part in parts), count, dtype)


def _split_stored(
    parts: list[Path], numbers: Ints, collection: Collection, settings: PackSettings
) -> Splits:
    """Copies of an image take the lot of the first in the source."""
    by_number = np.argsort(numbers).astype(numbers.dtype)

    def load(name: str) -> Ints:
        return _load(parts, len(numbers), name)[by_number]

    lots = load("shuffle_lot")
    val_lots = lots[:0]
    if settings.val:
        val_lots, images = load("val_lot"), load("image")
        _, firsts, groups = np.unique(images, return_index=True, return_inverse=True)
        val_lots = np.where(images != 0, val_lots[firsts[groups]], val_lots)
    splits = split_by_lots(lots, val_lots, collection, settings)
    return {name: by_number[order] for name, order in splits.items()}


def _copy(path: Path, target: BinaryIO, pieces: list[list[int]]) -> None:
    """Each piece is where it starts in the source, where it goes, and its length."""
    with path.open("rb", 0) as source:
        for start, place, length in pieces:
            target.seek(place)
            end = start + length
            while start < end:
                if not (data := os.pread(source.fileno(), min(end - start, BUFFER_BYTES), start)):
                    raise ShardpipeError(
                        printable(f"{path} is cut short. Remove {path.parents[1]}, and pack again.")
                    )
                start += target.write(data)
