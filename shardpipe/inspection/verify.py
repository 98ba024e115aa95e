"""Reads every member of a manifest as a run would, and lists those that a run would fail on."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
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
from shardpipe.storage.tar import TAR_BLOCK
from shardpipe.storage.unpacked import UnpackedShards

STRETCH_BYTES = 16 << 20  # of one task; a dataset of one stretch is read without a new process
THREADS = 4  # of each process, so that some read while others wait for a seek or a response
MAX_GAP_BYTES = 256 << 10  # between remote members; a request costs more than reading over less
MAX_DISK_GAP_BYTES = 4 << 20  # the same for a seek: what a network disk delivers in 20 ms

_checking = threading.Lock()  # so that a process holds only one decoded member at a time
_sorting = threading.Lock()  # so that the threads of a process share one table of a shard

Check = Callable[[str, bytes], object]  # (extension, bytes), raising `ValueError` on damage


class Damage(NamedTuple):
    """A fault that a run would meet."""

    shard: str | None  # None where the manifest itself is at fault
    key: str | None  # None where the whole shard is
    cause: str


class StretchResult(NamedTuple):
    """The result of one task."""

    samples: int
    bytes_read: int
    damage: list[Damage]


class _Stretch(NamedTuple):
    """One task: the members of a shard's samples in stored order, cut into several even runs.

    A run of samples would not do, since the members of a sample may lie anywhere in their tar.
    """

    samples: range
    number: int
    runs: int

    def share_of(self, total: int) -> slice:
        return slice(total * self.number // self.runs, total * (self.number + 1) // self.runs)


def verify(
    manifest: Manifest, check: Check | None, workers: int
) -> Generator[StretchResult, None, None]:
    """The result of each stretch of members, in stored order. Workers get `check` by pickle."""
    manifest.check_tables()
    stretches = list(_stretches(manifest))
    workers = min(workers, len(stretches))
    with ExitStack() as stack:
        scratch = None
        if any(shard.digest for shard in manifest.shards):
            scratch = stack.enter_context(TemporaryDirectory(dir=Cache().folder("verify")))
        function = partial(_verify_stretch, manifest, check, scratch)
        threads = 1 if scratch else THREADS  # each would have a whole shard on the disk
        small = sum(shard.size for shard in manifest.shards) <= STRETCH_BYTES
        if small or workers * threads == 1:
            yield from map(function, stretches)
            return
        pool = stack.enter_context(ProcessPool(function, workers, threads, scratch))
        try:
            for future in list(map(pool.submit, stretches)):
                yield future.result()
        except WorkerDied:
            raise ShardpipeError(
                "A verifying process died, perhaps out of memory. Try fewer with --workers."
            ) from None


def _stretches(manifest: Manifest) -> Iterator[_Stretch]:
    start = 0
    for shard, count in zip(manifest.shards, manifest.shard_samples.tolist(), strict=True):
        # A compressed shard is one stretch, so that it is unpacked once.
        runs = min(count, 1 if shard.digest else shard.size // STRETCH_BYTES + 1)
        yield from (_Stretch(range(start, start + count), number, runs) for number in range(runs))
        start += count


def _verify_stretch(
    manifest: Manifest, check: Check | None, scratch: str | None, stretch: _Stretch
) -> StretchResult:
    members = _members(manifest, stretch)
    damage, bytes_read = [], 0
    for shard, group in groupby(members, lambda extent: extent.shard):
        try:
            for extent, data in _read(shard, list(group), scratch):
                for key, extension in members[extent]:
                    bytes_read += len(data or b"")
                    if cause := _find_error(check, extension, data):
                        damage.append(Damage(shard.url, key, f".{extension}: {cause}"))
        except ShardpipeError as error:  # a fault of the whole shard
            damage.append(Damage(shard.url, None, str(error).removeprefix(f"{shard.url}: ")))
    samples = stretch.samples[stretch.share_of(len(stretch.samples))]
    return StretchResult(len(samples), bytes_read, damage)


def _members(manifest: Manifest, stretch: _Stretch) -> dict[Extent, list[tuple[str, str]]]:
    """The key and extension of each extent, in stored order. Links give an extent several."""
    with _sorting:
        table = _sorted_members(manifest, stretch.samples)
    table = table[:, stretch.share_of(table.shape[1])]
    extensions, keys = list(manifest.fields), manifest.keys(table[4])
    members: dict[Extent, list[tuple[str, str]]] = {}
    for key, (shard, offset, size, crc, _, number) in zip(keys, table.T.tolist(), strict=True):
        extent = Extent(manifest.shards[shard], offset * TAR_BLOCK, size, crc)
        if manifest.extras.windows and (extent in members or not size):
            continue  # a file is checked once, and the member `window` has no bytes of its own
        members.setdefault(extent, []).append((key, extensions[number]))
    return members


@lru_cache(1)
def _sorted_members(manifest: Manifest, of_shard: range) -> NDArray[np.int64]:
    """The members of a shard's samples, by shard and offset: a joined one is in another shard.

    The rows are shard, offset, size, CRC-32, sample, and the number of the field.
    """
    samples = np.arange(of_shard.start, of_shard.stop)
    own_shard = manifest.shard_numbers(samples[:1])

    def table_of(number: int, field: FieldTable) -> NDArray[np.int64]:
        rows = field.rows(samples)
        owners, rows = samples[rows >= 0], rows[rows >= 0]
        shards = own_shard if field.shard is None else field.shard[rows]
        values = shards, field.offset[rows], field.size[rows], field.crc[rows], owners, number
        return np.array(np.broadcast_arrays(*values), np.int64)

    table = np.hstack(list(starmap(table_of, enumerate(manifest.fields.values()))))
    return table.take(np.lexsort((table[1], table[0])), axis=1)


def _find_error(check: Check | None, extension: str, data: Data | None) -> str | None:
    if data is None:
        return BAD_CHECKSUM
    try:
        if check:
            with _checking:
                check(extension, bytes(data))
    except ValueError as error:
        return str(error)
    return None


def _read(
    shard: Shard, extents: list[Extent], scratch: str | None
) -> Iterator[tuple[Extent, Data | None]]:
    """Members of one shard in stored order, with None for a damaged one."""
    if scratch and shard.digest:
        # Unpacked afresh: a sound copy in the cache would hide damage to the shard itself.
        with (
            TemporaryDirectory(dir=scratch) as folder,
            closing(Reader(UnpackedShards(Path(folder)))) as reader,
        ):
            for extent in extents:
                try:
                    yield extent, reader.read(extent)
                except ValueError:
                    yield extent, None
        return
    ranges = RangeReader([shard], open_remote([shard], Cache()))
    members = np.zeros(len(extents), planner.MEMBER)
    members["offset"], members["size"] = [e.offset for e in extents], [e.size for e in extents]
    members["cell"] = np.arange(len(extents))
    max_gap = MAX_DISK_GAP_BYTES if shard.is_on_disk else MAX_GAP_BYTES
    for read in planner.join(members, max_gap, max_read=2 * STRETCH_BYTES).each():
        yield from ranges.members([extents[cell] for cell in read["cell"].tolist()])
