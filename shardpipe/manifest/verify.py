"""Reads every member of a manifest as a run would, and lists those that a run would fail on."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.manifest.read import Manifest
from shardpipe.storage.cache import cache_folder
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent
from shardpipe.storage.unpacked import UnpackedShards

STRETCH_BYTES = 16 << 20  # of one task; a dataset of one stretch is read without a new process

Check = Callable[[str, bytes], object]  # (extension, bytes), raising `ValueError` on damage


class Damage(NamedTuple):
    shard: str | None  # None where the manifest itself is at fault
    key: str | None  # None where the whole shard is
    cause: str


class Verified(NamedTuple):
    samples: int
    bytes_read: int
    damage: list[Damage]


def verify(manifest: Manifest, check: Check | None, workers: int) -> Iterator[Verified]:
    """The result of each stretch of samples, in stored order. Workers get `check` by pickle."""
    manifest.check_tables()
    stretches = list(_stretches(manifest))
    workers = min(workers, len(stretches))
    if workers == 1 or sum(shard.size for shard in manifest.shards) <= STRETCH_BYTES:
        yield from (_verify(manifest, check, stretch) for stretch in stretches)
        return
    # Not forked: the clients of some stores hang in a child.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield from pool.map(partial(_verify_in_worker, manifest.path, check), stretches)
    except BrokenProcessPool:
        raise ShardpipeError(
            "A verifying process died, perhaps out of memory. Try fewer with --workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _stretches(manifest: Manifest) -> Iterator[range]:
    start = 0
    for shard, count in zip(manifest.shards, manifest.shard_samples.tolist(), strict=True):
        # A compressed shard is one stretch, so that it is unpacked once.
        pieces = min(count, 1 if shard.digest else shard.size // STRETCH_BYTES + 1)
        for piece in range(pieces):
            yield range(start + count * piece // pieces, start + count * (piece + 1) // pieces)
        start += count


def _verify(manifest: Manifest, check: Check | None, stretch: range) -> Verified:
    members = _members(manifest, stretch)
    damage, bytes_read = [], 0
    lost: set[str] = set()
    with ExitStack() as stack:
        unpacked = None
        if any(extent.shard.digest for extent, _, _ in members):
            # Unpacked afresh: a sound copy in the cache would hide damage to the shard itself.
            scratch = stack.enter_context(TemporaryDirectory(dir=cache_folder("verify")))
            unpacked = UnpackedShards(Path(scratch))
        reader = stack.enter_context(closing(Reader(unpacked)))
        for extent, key, extension in members:
            url = extent.shard.url
            if url in lost:
                continue
            try:
                data = reader.read(extent)
                bytes_read += len(data)
                if check:
                    check(extension, data)
            except ShardpipeError as error:
                lost.add(url)
                damage.append(Damage(url, None, str(error).removeprefix(f"{url}: ")))
            except ValueError as error:
                damage.append(Damage(url, key, f".{extension}: {error}"))
    return Verified(len(stretch), bytes_read, damage)


def _members(manifest: Manifest, stretch: range) -> list[tuple[Extent, str, str]]:
    """(place, key, extension), in the order in which they are stored."""
    samples = np.arange(stretch.start, stretch.stop)
    keys = manifest.keys(samples)
    return sorted(
        (extent, key, extension)
        for extension in manifest.fields
        for key, extent in zip(keys, manifest.extents(extension, samples), strict=True)
        if extent
    )


_open_once = lru_cache(1)(Manifest)


def _verify_in_worker(path: Path, check: Check | None, stretch: range) -> Verified:
    return _verify(_open_once(path), check, stretch)


def _start_worker() -> None:
    """Ctrl-C is for the parent. If the parent is killed, a pool's workers would wait for ever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
