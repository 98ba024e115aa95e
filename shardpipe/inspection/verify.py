"""Reads every member of a manifest as a run would, and lists those that a run would fail on."""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import lru_cache, partial
from itertools import groupby, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import BAD_CHECKSUM, ShardpipeError
from shardpipe.manifest.pool import ProcessPool, WorkerDied
from shardpipe.manifest.read import FieldTable, Manifest
from shardpipe.readahead import planner
from shardpipe.readahead.ranges import RangeReader
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.reader import Reader, open_remote
from shardpipe.storage.shard import Data, Extent, Shard
from shardpipe.storage.stretches import (
    MIN_RANGED_BYTES,
    Content,
    LargeMember,
    Stretches,
    measure_stretches,
)
from shardpipe.storage.tar import TAR_BLOCK
from shardpipe.storage.unpacked import UnpackedShards

TASK_BYTES = 16 << 20  # a dataset of one task is read without a new process
MAX_HELD_BYTES, CHUNK_BYTES = 128 << 20, 16 << 20  # a larger member is read in such chunks
THREADS = 4  # of each process, so that some read while others wait for a seek or a response
MAX_GAP_BYTES = 256 << 10  # between remote members; a request costs more than reading over less
MAX_DISK_GAP_BYTES = 4 << 20  # the same for a seek: what a network disk delivers in 20 ms

_checking = threading.Lock()  # so that a process holds only one decoded member at a time
_sorting = threading.Lock()  # so that the threads of a process share one table of a shard

Check = Callable[[str, Content], object]  # (extension, member), raising `ValueError` on damage
_Found = Data | LargeMember | None  # None for a member that fails its checksum


class Damage(NamedTuple):
    """A fault that a run would meet."""

    shard: str | None  # None where the manifest itself is at fault
    key: str | None  # None where the whole shard is
    cause: str


class TaskResult(NamedTuple):
    """The result of one task."""

    samples: int
    bytes_read: int
    damage: list[Damage]


class _Task(NamedTuple):
    """The members of a shard's samples in stored order, cut into several even runs.

    A run of samples would not do, since the members of a sample may lie anywhere in their tar.
    """

    samples: range
    number: int
    runs: int

    def share_of(self, total: int) -> slice:
        return slice(total * self.number // self.runs, total * (self.number + 1) // self.runs)


def verify(
    manifest: Manifest, check: Check | None, workers: int
) -> Generator[TaskResult, None, None]:
    """The result of each task, in stored order. Workers get `check` by pickle."""
    manifest.check_tables()
    tasks = list(_tasks(manifest))
    workers = min(workers, len(tasks))
    with ExitStack() as stack:
        scratch = None
        if any(shard.digest for shard in manifest.shards):
            scratch = stack.enter_context(TemporaryDirectory(dir=Cache().folder("verify")))
        function = partial(_verify_task, manifest, check, scratch)
        threads = 1 if scratch else THREADS  # each would have a whole shard on the disk
        small = sum(shard.size for shard in manifest.shards) <= TASK_BYTES
        if small or workers * threads == 1:
            yield from map(function, tasks)
            return
        pool = stack.enter_context(ProcessPool(function, workers, threads, scratch))
        try:
            for future in list(map(pool.submit, tasks)):
                yield future.result()
        except WorkerDied:
            raise ShardpipeError(
                "A verifying process died, perhaps out of memory. Try fewer with --workers."
            ) from None


def _tasks(manifest: Manifest) -> Iterator[_Task]:
    start = 0
    for shard, count in zip(manifest.shards, manifest.shard_samples.tolist(), strict=True):
        # A compressed shard is one task, so that it is unpacked once.
        runs = min(count, 1 if shard.digest else shard.size // TASK_BYTES + 1)
        yield from (_Task(range(start, start + count), number, runs) for number in range(runs))
        start += count


def _verify_task(
    manifest: Manifest, check: Check | None, scratch: str | None, task: _Task
) -> TaskResult:
    members = _members(manifest, task)
    stored = dict(
        manifest.stretches.entries([e.digest for e in members if e.size > MIN_RANGED_BYTES])
    )
    stretches = {e: Stretches.parse(stored[e.digest]) for e in members if e.digest in stored}
    damage, bytes_read = [], 0
    for shard, group in groupby(members, lambda extent: extent.shard):
        try:
            for extent, data in _read(shard, list(group), stretches, scratch):
                content, fault = _check_stretches(extent, data, stretches.get(extent))
                for key, extension in members[extent]:
                    bytes_read += 0 if fault else extent.size
                    if cause := fault or _find_error(check, extension, content):
                        damage.append(Damage(shard.url, key, f".{extension}: {cause}"))
        except ShardpipeError as error:  # a fault of the whole shard
            damage.append(Damage(shard.url, None, str(error).removeprefix(f"{shard.url}: ")))
    samples = task.samples[task.share_of(len(task.samples))]
    return TaskResult(len(samples), bytes_read, damage)


def _members(manifest: Manifest, task: _Task) -> dict[Extent, list[tuple[str, str]]]:
    """The key and extension of each extent, in stored order. Links give an extent several."""
    with _sorting:
        table = _sorted_members(manifest, task.samples)
    table = table[:, task.share_of(table.shape[1])]
    extensions, keys = list(manifest.fields), manifest.keys(table[4])
    members: dict[Extent, list[tuple[str, str]]] = {}
    for key, row in zip(keys, table.T.tolist(), strict=True):
        shard, offset, size, crc, _, number, digest = row
        extent = Extent(manifest.shards[shard], offset * TAR_BLOCK, size, crc, digest)
        if manifest.extras.windows and (extent in members or not size):
            continue  # a file is checked once, and the member `window` has no bytes of its own
        members.setdefault(extent, []).append((key, extensions[number]))
    return members


@lru_cache(1)
def _sorted_members(manifest: Manifest, of_shard: range) -> NDArray[np.int64]:
    """The members of a shard's samples, by shard and offset: a joined one is in another shard.

    The rows are shard, offset, size, CRC-32, sample, the number of the field, and digest.
    """
    samples = np.arange(of_shard.start, of_shard.stop)
    own_shard = manifest.shard_numbers(samples[:1])

    def table_of(number: int, field: FieldTable) -> NDArray[np.int64]:
        rows = field.rows(samples)
        in_tars = (rows >= 0) & ~field.are_held(rows)  # the others are checked with the tables
        owners, rows = samples[in_tars], rows[in_tars]
        shards = own_shard if field.shard is None else field.shard[rows]
        values = shards, field.offset[rows], field.size[rows], field.crc[rows], owners, number
        digests = 0 if field.digest is None else field.digest[rows].astype(np.int64)
        return np.array(np.broadcast_arrays(*values, digests), np.int64)

    table = np.hstack(list(starmap(table_of, enumerate(manifest.fields.values()))))
    return table.take(np.lexsort((table[1], table[0])), axis=1)


def _check_stretches(
    extent: Extent, data: _Found, stretches: Stretches | None
) -> tuple[Data | LargeMember, str | None]:
    """A member as a run may read it, and its fault if it has one."""
    if data is None:
        return b"", BAD_CHECKSUM
    if stretches is None:
        return data, None
    chunks = (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
    try:
        found, _ = measure_stretches(chunks, len(data), stretches.size)
    except ValueError as error:
        return data, str(error)
    if found.crcs[-1] != extent.crc or not np.array_equal(found.crcs, stretches.crcs):
        return data, "the manifest has wrong checksums for its parts (run `shardpipe index` again)"
    if isinstance(data, LargeMember):
        return data, None
    view, whole = memoryview(data), extent._replace(offset=0)
    return LargeMember(whole, stretches, lambda part: bytes(view[part.offset : part.end])), None


def _find_error(check: Check | None, extension: str, data: Data | LargeMember) -> str | None:
    try:
        if check:
            with _checking:
                check(extension, data if isinstance(data, LargeMember) else bytes(data))
    except ValueError as error:
        return str(error)
    return None


def _read(
    shard: Shard, extents: list[Extent], stretches: Mapping[Extent, Stretches], scratch: str | None
) -> Iterator[tuple[Extent, _Found]]:
    """Members of one shard in stored order. A huge one is yet to be read, in parts."""

    def is_huge(extent: Extent) -> bool:
        return extent.size > MAX_HELD_BYTES and extent in stretches

    def read_one(extent: Extent, reader: Reader) -> _Found:
        if is_huge(extent):
            return LargeMember(extent, stretches[extent], reader.read)
        with suppress(ValueError):
            return reader.read(extent)
        return None

    if scratch and shard.digest:
        # Unpacked afresh: a sound copy in the cache would hide damage to the shard itself.
        with (
            TemporaryDirectory(dir=scratch) as folder,
            closing(Reader(UnpackedShards(Path(folder)))) as reader,
        ):
            yield from ((extent, read_one(extent, reader)) for extent in extents)
        return
    for in_parts, run in groupby(extents, is_huge):
        if in_parts:
            with closing(Reader(None)) as reader:
                yield from ((extent, read_one(extent, reader)) for extent in run)
        else:
            yield from _read_together(shard, list(run))


def _read_together(shard: Shard, extents: list[Extent]) -> Iterator[tuple[Extent, Data | None]]:
    ranges = RangeReader([shard], open_remote([shard], Cache()))
    members = np.zeros(len(extents), planner.MEMBER)
    members["offset"], members["size"] = [e.offset for e in extents], [e.size for e in extents]
    members["cell"] = np.arange(len(extents))
    max_gap = MAX_DISK_GAP_BYTES if shard.is_on_disk else MAX_GAP_BYTES
    for read in planner.join(members, max_gap, max_read=2 * TASK_BYTES).each():
        yield from ranges.members([extents[cell] for cell in read["cell"].tolist()])
