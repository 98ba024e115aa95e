"""The second step: once all parts are stored, their samples are cut into the shards.

The shards depend only on the samples' order and sizes, and not on how the parts were cut. Most
often a part is just a shard, and needs only its name. Any other shard is copied together.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardpipe.arrays import Ints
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
        self.numbers, self._sizes, self.part_starts = _load(parts, "number", "size")
        self._offsets = np.concatenate([[0], self._sizes.cumsum()])
        if listed is None:
            self.splits = _split_stored(parts, self.numbers, collection, settings)
        else:  # so the parts follow that order
            held = np.isin(self.numbers, listed.get("val", ()))
            self.splits = {name: np.flatnonzero(held == (name == "val")) for name in listed}
        self.all: list[Shard] = []
        for split, order in self.splits.items():
            for number, rows in enumerate(cut(order, self._sizes, settings.shard_size)):
                name = f"{split}-{number:06}"
                folder = self._part_with_just(rows) or parts[0].with_name(name)
                self.all.append(Shard(split, f"{name}.tar", rows, folder))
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
        sizes = self._sizes[shard.rows]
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


def _load(parts: list[Path], *names: str) -> list[Ints]:
    """Some fields of all parts' rows, and then the row at which each part starts, and the end."""
    each = [[rows[name].copy() for name in names] for rows in map(read_rows, parts)]
    starts = np.cumsum([0, *(len(own[0]) for own in each)])
    return [*map(np.concatenate, zip(*each, strict=True)), starts]


def _split_stored(
    parts: list[Path], numbers: Ints, collection: Collection, settings: PackSettings
) -> Splits:
    """Copies of an image take the lot of the first in the source."""
    by_number = np.argsort(numbers)
    *stored, _ = _load(parts, "shuffle_lot", *(("val_lot", "image") if settings.val else ()))
    lots, *for_val = (values[by_number] for values in stored)
    val_lots = lots[:0]
    if for_val:
        val_lots, images = for_val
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
