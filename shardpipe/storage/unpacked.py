"""Shards that cannot be read by offset, each copied once into a folder that a machine shares.

These are compressed shards, the output of commands, and the shards of a server that ignores Range.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.storage.cache.folder import Cache, Quota
from shardpipe.storage.compression import STREAM_ERRORS, decompress_shard
from shardpipe.storage.files import lock_file, make_private
from shardpipe.storage.retry import Retrier
from shardpipe.storage.sequential import open_sequential
from shardpipe.storage.shard import REINDEX, Shard

if TYPE_CHECKING:
    from shardpipe.storage.remote.objects import RemoteObject


@dataclass(frozen=True)
class UnpackedShards:
    """A folder of plain copies of shards, each made when it is first opened."""

    folder: Path
    quota: Quota | None = None  # None for a scratch folder, which is no part of the cache

    @classmethod
    def reserve(cls, shards: Iterable[Shard], cache: Cache) -> "UnpackedShards | None":
        """Make room for all that have a digest: a shuffle reads from many shards at once."""
        copied = {shard.digest: shard for shard in shards if shard.digest}
        if not copied:
            return None
        folder = cache.folder("unpacked")
        total = sum(shard.unpacked_size for shard in copied.values())
        quota = replace(quota_for(total, cache), kept=frozenset(copied))
        missing = [shard for shard in copied.values() if not _is_whole(shard, folder)]
        with suppress(OSError), quota.ledger() as ledger:
            ledger.make_room(sum(shard.unpacked_size for shard in missing))
        if missing:
            plain = any(shard.size in (0, shard.unpacked_size) for shard in copied.values())
            news = "compressed shard(s) will be unpacked"
            log.warning(
                f"shardpipe: {len(copied):,} "
                f"{'shard(s) that cannot seek will be copied' if plain else news} once into "
                f"{folder} ({total / 1e6:,.1f} MB)."
            )
        return cls(folder, quota)

    def open(
        self, shard: Shard, retrier: Retrier | None = None, known: "RemoteObject | None" = None
    ) -> int:
        """A file descriptor of the shard's copy. `open_sequential` has the other arguments."""
        path = self._path(shard)
        make_private(self.folder)  # a cleaner of /tmp may have removed it
        with lock_file(path.with_suffix(".lock")):
            if not _is_whole(shard, path.parent):
                self._unpack(shard, retrier, known)
            os.utime(path)
            return os.open(path, os.O_RDONLY)

    def discard(self, shard: Shard) -> None:
        """Forget a copy that gave wrong bytes, so that restoring the shard is enough to mend it."""
        self._path(shard).unlink(missing_ok=True)

    def _path(self, shard: Shard) -> Path:
        return self.folder / f"{shard.digest}.tar"

    def _unpack(self, shard: Shard, retrier: Retrier | None, known: "RemoteObject | None") -> None:
        path = self._path(shard)
        partial = path.with_suffix(".part")  # a fixed name: the next try overwrites a killed one
        try:
            with (
                _open_checked(shard, retrier, known) as packed,
                self._create(partial, shard) as file,
            ):
                tar, _ = decompress_shard(packed)
                while file.tell() <= shard.unpacked_size and (chunk := tar.read(1 << 20)):
                    file.write(chunk)
                if file.tell() != shard.unpacked_size:
                    cause = f"unpacks to another size than when it was indexed. {REINDEX}"
                    raise ShardpipeError(describe(shard.url, None, cause))
                file.flush()
                os.fsync(file.fileno())
            with self.quota.ledger() if self.quota else nullcontext():  # or a count could miss it
                partial.replace(path)
        except STREAM_ERRORS as error:
            cause = f"cannot be unpacked into {path.parent}: {error}."
            raise ShardpipeError(describe(shard.url, None, cause)) from None
        finally:
            partial.unlink(missing_ok=True)

    def _create(self, partial: Path, shard: Shard) -> BinaryIO:
        if not self.quota:
            return partial.open("wb")
        with self.quota.ledger() as ledger:
            return open(ledger.create(partial, shard.unpacked_size), "wb")


def quota_for(needed: int, cache: Cache) -> Quota:
    """The cache, if copies of so many bytes fit in it."""
    quota = cache.quota()
    if needed > quota.limit:
        raise ShardpipeError(
            f"Shards that are compressed, or come from a command or a server that ignores Range, "
            f"are copied to disk. These need {needed:,} bytes, and the cache in {quota.root} has "
            f"room for {quota.limit:,}. Give it more (cache_dir=, cache_size=), repack them as "
            "plain tars in a place that can seek, or stream them whole with ShardList."
        )
    return quota


def _is_whole(shard: Shard, folder: Path) -> bool:
    try:
        return (folder / f"{shard.digest}.tar").stat().st_size == shard.unpacked_size
    except FileNotFoundError:
        return False


@contextmanager
def _open_checked(
    shard: Shard, retrier: Retrier | None, known: "RemoteObject | None"
) -> Iterator[BufferedReader]:
    shard.check()
    with open_sequential(shard.url, retrier, known) as whole:
        yield whole.file
