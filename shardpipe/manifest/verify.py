"""Reads every member of a manifest as a run would, and lists those that a run would fail on."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from shardpipe.errors import BAD_CHECKSUM, ShardpipeError
from shardpipe.manifest.pool import ProcessPool, WorkerDied
from shardpipe.manifest.read import Manifest
from shardpipe.storage.address import is_remote
from shardpipe.storage.cache.folder import cache_folder
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader
from shardpipe.storage.retry import Retrier
from shardpipe.storage.shard import Extent, Shard

STRETCH_BYTES = 16 << 20  # of one task; a dataset of one stretch is read without a new process
MAX_GAP_BYTES = 256 << 10  # between remote members; a request costs more than reading over less

Check = Callable[[str, bytes], object]  # (extension, bytes), raising `ValueError` on damage


class Damage(NamedTuple):
    """A fault that a run would meet."""

    shard: str | None  # None where the manifest itself is at fault
    key: str | None  # None where the whole shard is
    cause: str


class Verified(NamedTuple):
    """The result of one task."""

    samples: int
    bytes_read: int
    damage: list[Damage]


def verify(
    manifest: Manifest, check: Check | None, workers: int
) -> Generator[Verified, None, None]:
    """The result of each stretch of samples, in stored order. Workers get `check` by pickle."""
    manifest.check_tables()
    stretches = list(_stretches(manifest))
    workers = min(workers, len(stretches))
    with ExitStack() as stack:
        scratch = None
        if any(shard.digest for shard in manifest.shards):
            scratch = stack.enter_context(TemporaryDirectory(dir=cache_folder("verify")))
        function = partial(_verify, manifest, check, scratch)
        if workers == 1 or sum(shard.size for shard in manifest.shards) <= STRETCH_BYTES:
            yield from map(function, stretches)
            return
        pool = stack.enter_context(ProcessPool(function, workers, scratch=scratch))
        try:
            for future in list(map(pool.submit, stretches)):
                yield future.result()
        except WorkerDied:
            raise ShardpipeError(
                "A verifying process died, perhaps out of memory. Try fewer with --workers."
            ) from None


def _stretches(manifest: Manifest) -> Iterator[range]:
    start = 0
    for shard, count in zip(manifest.shards, manifest.shard_samples.tolist(), strict=True):
        # A compressed shard is one stretch, so that it is unpacked once.
        pieces = min(count, 1 if shard.digest else shard.size // STRETCH_BYTES + 1)
        for piece in range(pieces):
            yield range(start + count * piece // pieces, start + count * (piece + 1) // pieces)
        start += count


def _verify(
    manifest: Manifest, check: Check | None, scratch: str | None, stretch: range
) -> Verified:
    members = _members(manifest, stretch)
    damage, bytes_read = [], 0
    with ExitStack() as stack:
        unpacked = None
        if scratch:
            # Unpacked afresh: a sound copy in the cache would hide damage to the shard itself.
            unpacked = UnpackedShards(Path(stack.enter_context(TemporaryDirectory(dir=scratch))))
        reader = stack.enter_context(closing(Reader(unpacked)))
        for shard, group in groupby(sorted(members), lambda extent: extent.shard):
            extents = list(group)
            ranged = is_remote(shard.url) and not shard.digest
            found = _read_ranges(shard, extents) if ranged else _read_each(reader, extents)
            try:
                for extent, data in found:
                    for key, extension in members[extent]:
                        bytes_read += len(data or b"")
                        if cause := _fault(check, extension, data):
                            damage.append(Damage(shard.url, key, f".{extension}: {cause}"))
            except ShardpipeError as error:
                damage.append(Damage(shard.url, None, str(error).removeprefix(f"{shard.url}: ")))
    return Verified(len(stretch), bytes_read, damage)


def _members(manifest: Manifest, stretch: range) -> dict[Extent, list[tuple[str, str]]]:
    """The key and extension at each place. Links give a place several."""
    samples = np.arange(stretch.start, stretch.stop)
    keys = manifest.keys(samples)
    members: dict[Extent, list[tuple[str, str]]] = {}
    for extension in manifest.fields:
        for key, extent in zip(keys, manifest.extents(extension, samples), strict=True):
            if extent:
                members.setdefault(extent, []).append((key, extension))
    return members


def _fault(check: Check | None, extension: str, data: bytes | None) -> str | None:
    if data is None:
        return BAD_CHECKSUM
    try:
        if check:
            check(extension, data)
    except ValueError as error:
        return str(error)
    return None


def _read_each(reader: Reader, extents: list[Extent]) -> Iterator[tuple[Extent, bytes | None]]:
    """Members of one shard, with None for a damaged one. A fault of the whole shard is raised."""
    for extent in extents:
        try:
            yield extent, reader.read(extent)
        except ValueError:
            yield extent, None


def _read_ranges(shard: Shard, extents: list[Extent]) -> Iterator[tuple[Extent, bytes | None]]:
    """The same from a store, many members to a request."""
    from shardpipe.storage.remote.shards import (
        RemoteShards,  # here, because it loads an HTTP client
    )

    remote, retrier = RemoteShards([shard], None, None), Retrier()
    for neighbours in _ranges(extents):
        sound = dict(remote.read(neighbours, set(neighbours), retrier))
        for extent in neighbours:
            yield extent, bytes(sound[extent]) if extent in sound else None


def _ranges(extents: list[Extent]) -> Iterator[list[Extent]]:
    """Members that are read by one request, and so are in memory together."""
    neighbours = extents[:1]
    for extent in extents[1:]:
        gap, length = extent.offset - neighbours[-1].end, extent.end - neighbours[0].offset
        if gap > MAX_GAP_BYTES or length > 2 * STRETCH_BYTES:
            yield neighbours
            neighbours = []
        neighbours.append(extent)
    yield neighbours
