"""The first step: a part of the source is read, checked and resized, and stored as one tar.

A stored part is a folder with three files:

    samples   the tar
    scan      its index
    record    an array of `ROW`, one for each sample of the tar, and then `Findings` as JSON
"""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Context
from shardpipe.codecs.table import BYTES, codec_for, listed_codec
from shardpipe.errors import ShardpipeError, describe
from shardpipe.machine import default_threads
from shardpipe.manifest.columns import to_python
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.packing.collection import Collection, LooseSample, Members, Notice, NoticeCounter
from shardpipe.packing.members import MemberStats
from shardpipe.packing.metadata import LABEL
from shardpipe.packing.order import PackSettings
from shardpipe.packing.rasters import is_meant_as_raster
from shardpipe.packing.resize import Resizer
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.files import atomic_write
from shardpipe.storage.shard import checksums
from shardpipe.storage.tar_writer import Permissions
from shardpipe.waiting import Task, ThreadPool
from shardpipe.writing.shards import BUFFER_BYTES, ShardWriter

SAMPLES, SCAN, RECORD = "samples", "scan", "record"

ROW = np.dtype(
    [
        ("number", "<i8"),  # in the source
        ("size", "<i8"),  # in the tar
        # The rest is only for a source whose order is not known until all is read.
        ("shuffle_lot", "<u8"),
        ("val_lot", "<u8"),
        ("image", "<u8"),  # its digest in the source, or 0
    ]
)

_PERMISSIONS = Permissions(0o444, "bigdata")  # as webdataset's own writer sets them
_AHEAD = 2  # groups of samples under way for each thread
_GROUP_BYTES, _GROUP_SAMPLES = 1 << 20, 256  # to hand a thread one small sample would not pay
_SORTED_BYTES = 32 << 20


class Hopeless(ShardpipeError):
    """The source or the flags must change, so nothing that is done is worth keeping."""


class Findings(NamedTuple):
    """What was learnt of a part's samples, in a form that JSON holds."""

    faults: list[str]  # a line for each sample that is left out
    members: Any  # the state of a `MemberStats`
    notices: Any  # and of a `NoticeCounter`
    columns: dict[str, list[Any]]  # for each sample of the tar
    labels: list[int | None]


class _Prepared(NamedTuple):
    number: int
    key: str
    origin: str
    members: Members
    notices: list[Notice]
    columns: dict[str, Any]
    lots: tuple[int, int, int]  # the last three of `ROW`
    fault: str | None = None


class PartWriter:
    """Stores parts of one collection. `tick` is called once for each sample."""

    def __init__(
        self, collection: Collection, settings: PackSettings, tick: Callable[[], object]
    ) -> None:
        self._collection, self._settings, self._tick = collection, settings, tick
        self._resize = settings.buckets and Resizer(
            collection, settings.buckets, settings.quality, frozenset(settings.copied)
        )
        self._threads = default_threads(1)

    def write(self, samples: Iterable[tuple[int, LooseSample]], folder: Path) -> None:
        """`samples` come with their numbers in the source."""
        collection = self._collection
        stats, notices = MemberStats(collection), NoticeCounter(collection.count)
        found, rows = Findings([], None, None, {}, []), list[tuple[int, ...]]()
        with (
            ThreadPool(self._threads, "pack") as pool,
            (folder / SAMPLES).open("wb", BUFFER_BYTES) as file,
        ):
            shard = ShardWriter(file, ScanOptions(video=collection.video), _PERMISSIONS)
            prepared = self._prepare_all(samples, pool)
            for sample in _sort_nearby(prepared) if collection.parts else prepared:
                self._tick()
                start = shard.size
                if fault := sample.fault or _add(shard, sample):
                    found.faults.append(describe(sample.origin, None, f"{fault}."))
                    check_faults(found.faults, self._settings)
                    continue
                stats.add(sample.members)
                if sample.notices:
                    with hopeless():
                        notices.add(sample.origin, sample.notices)
                _note_values(sample, found)
                rows.append((sample.number, shard.size - start, *sample.lots))
            shard.finish().save(folder / SCAN)
            file.flush()
            os.fsync(file.fileno())
        with atomic_write(folder / RECORD) as record:
            np.save(record, np.array(rows, ROW))
            found = found._replace(members=stats.state(), notices=notices.state())
            record.write(json.dumps(found, default=to_python).encode())

    def _prepare_all(
        self, samples: Iterable[tuple[int, LooseSample]], pool: ThreadPool
    ) -> Iterator[_Prepared]:
        """In order. The groups that the threads get grow for as long as the samples are small."""
        under_way: deque[Task[list[_Prepared]]] = deque()
        group, length = [], 1
        for pair in samples:
            group.append(pair)
            if len(group) < length:
                continue
            under_way.append(pool.submit(self._prepare_group, group))
            group = []
            if len(under_way) > _AHEAD * self._threads:
                yield from (done := under_way.popleft().result())
                fitting = _GROUP_BYTES * len(done) // (1 + sum(map(_size, done)))
                length = max(1, min(fitting, 2 * len(done), _GROUP_SAMPLES))
        under_way.append(pool.submit(self._prepare_group, group))
        while under_way:
            yield from under_way.popleft().result()

    def _prepare_group(self, group: list[tuple[int, LooseSample]]) -> list[_Prepared]:
        return [self._prepare(*pair) for pair in group]

    def _prepare(self, number: int, sample: LooseSample) -> _Prepared:
        notices: list[Notice] = []
        try:
            members = sample.read()
            self._check(members)
            lots = self._draw_lots(sample, members) if self._collection.parts else (0, 0, 0)
            members = self._resize(members, notices) if self._resize else members
        except ValueError as error:
            return _Prepared(number, sample.key, sample.origin, {}, [], {}, (0, 0, 0), str(error))
        columns = dict(sample.columns)
        return _Prepared(number, sample.key, sample.origin, members, notices, columns, lots)

    def _check(self, members: Members) -> None:
        """A caption that would stop a run hours from now stops the packing instead."""
        codec_of = listed_codec if self._collection.video else codec_for
        for extension, data in members.items():
            try:
                if (codec := codec_of(extension)) is not BYTES:
                    codec.check_quickly(unzip_member(extension, data))
            except ValueError as error:
                if not is_meant_as_raster(extension, data, self._collection.presence):
                    raise ValueError(f"its .{extension}: {error}") from None

    def _draw_lots(self, sample: LooseSample, members: Members) -> tuple[int, int, int]:
        settings = self._settings
        image = members.get(sample.image) if settings.val else None
        digest = checksums([image])[1] if image else 0
        return settings.shuffle_lot(sample.key), settings.val_lot(sample.key), digest


def read_rows(part: Path) -> NDArray[np.void]:
    rows: NDArray[np.void] = np.load(part / RECORD)
    return rows


def read_findings(part: Path) -> Findings:
    with (part / RECORD).open("rb") as record:
        np.load(record)
        return Findings(*json.load(record))


def check_faults(faults: list[str], settings: PackSettings) -> None:
    if faults and not settings.skip_bad:
        others = f" {len(faults) - 1:,} more like it." if len(faults) > 1 else ""
        raise Hopeless(
            f"{faults[0]}{others} Nothing was written. Pass --skip-bad to pack what is sound."
        )


@contextmanager
def hopeless() -> Iterator[None]:
    """For a block whose errors no later run with these files and flags could get past."""
    try:
        yield
    except ShardpipeError as error:
        raise Hopeless(*error.args) from None


def _add(shard: ShardWriter, sample: _Prepared) -> str | None:
    """Returns the fault, if the shard does not take it."""
    try:
        shard.add(sample.key, dict(sorted(sample.members.items())))
    except ValueError as error:
        return str(error)
    return None


def _note_values(sample: _Prepared, found: Findings) -> None:
    for name in sample.columns:
        if name not in found.columns:
            found.columns[name] = [None] * len(found.labels)
    for name, values in found.columns.items():
        values.append(sample.columns.get(name))
    label = sample.members.get(LABEL)
    found.labels.append(None if label is None else codec_for(LABEL).decode(label, Context()))


def _sort_nearby(samples: Iterable[_Prepared]) -> Iterator[_Prepared]:
    """A stretch at a time, so that the samples of one shard lie together and are read in a row."""
    held, size = [], 0
    for sample in samples:
        held.append(sample)
        if (size := size + _size(sample)) > _SORTED_BYTES or sample.fault:
            yield from sorted(held, key=lambda own: own.lots[0])
            held, size = [], 0
    yield from sorted(held, key=lambda own: own.lots[0])


def _size(sample: _Prepared) -> int:
    """About what it takes in memory."""
    return 1024 + sum(map(len, sample.members.values()))
