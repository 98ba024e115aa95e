"""Reads every member of a manifest as a run would, and lists those that a run would fail on."""

import multiprocessing
import os
import pickle
import shutil
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache, partial
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.manifest.read import Manifest
from shardpipe.storage.address import is_remote
from shardpipe.storage.cache.folder import cache_folder
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader
from shardpipe.storage.retry import Retrier
from shardpipe.storage.shard import Extent, Shard

STRETCH_BYTES = 16 << 20  # of one task; a dataset of one stretch is read without a new process
MAX_GAP_BYTES = 256 << 10  # between remote members; a request costs more than reading over less

_CHANGED = (
    "its CRC-32 is not the one in the index, so the shard has changed or is damaged "
    "(restore it; run `shardpipe index` again only if the change was meant)"
)

Check = Callable[[str, bytes], object]  # (extension, bytes), raising `ValueError` on damage


class Damage(NamedTuple):
    shard: str | None  # None where the manifest itself is at fault
    key: str | None  # None where the whole shard is
    cause: str


class Verified(NamedTuple):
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
        if workers == 1 or sum(shard.size for shard in manifest.shards) <= STRETCH_BYTES:
            yield from map(partial(_verify, manifest, check, scratch), stretches)
        else:
            pool = stack.enter_context(_pool(workers, scratch))
            task = partial(_in_worker, pickle.dumps(manifest), check, scratch)
            with _deaf_to_ctrl_c():
                futures = [pool.submit(task, stretch) for stretch in stretches]
            yield from (future.result() for future in futures)


@contextmanager
def _pool(workers: int, scratch: str | None) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("spawn")  # the clients of some stores hang after a fork
    lifeline, held = context.Pipe(duplex=False)
    with ProcessPoolExecutor(workers, context, _start_worker, (lifeline, scratch)) as pool:
        try:
            yield pool
            pool.shutdown()
        except BrokenProcessPool:
            raise ShardpipeError(
                "A verifying process died, perhaps out of memory. Try fewer with --workers."
            ) from None
        finally:
            held.close()


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Processes started meanwhile stay so, from their first import on."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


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
        return _CHANGED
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


_open_once = lru_cache(1)(pickle.loads)  # of what our own parent sent


def _in_worker(
    manifest: bytes, check: Check | None, scratch: str | None, stretch: range
) -> Verified:
    return _verify(_open_once(manifest), check, scratch, stretch)


def _start_worker(lifeline: Connection, scratch: str | None) -> None:
    """A worker ends at once, even amid a shard, when its parent is interrupted or killed."""

    def follow_parent() -> None:
        lifeline.poll(None)  # nothing is ever sent: it returns when the parent's end closes
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
