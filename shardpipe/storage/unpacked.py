"""Compressed shards, each unpacked once into a folder that all processes of a machine share."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.storage.cache import cache_folder
from shardpipe.storage.compression import STREAM_ERRORS, unpacking
from shardpipe.storage.shard import REINDEX, Shard
from shardpipe.storage.urls import Location

FREE_SHARE = 0.9  # of the disk's free space, where no cache_size is given


@dataclass(frozen=True)
class UnpackedShards:
    folder: Path

    @classmethod
    def reserve(
        cls, shards: Iterable[Shard], cache_dir: Location | None, cache_size: int | None
    ) -> "UnpackedShards | None":
        """Make room for all the compressed ones: a shuffle reads from many shards at once."""
        sizes = {f"{shard.digest}.tar": shard.unpacked_size for shard in shards if shard.digest}
        if not sizes:
            return None
        folder = cache_folder("unpacked", cache_dir)
        with FileLock(folder / "evict.lock"):
            held = {path: path.stat() for path in folder.glob("*.tar")}
            used = sum(stat.st_size for stat in held.values())
            room = int(FREE_SHARE * (shutil.disk_usage(folder).free + used))
            room = room if cache_size is None else min(room, cache_size)
            if (needed := sum(sizes.values())) > room:
                raise ShardpipeError(
                    f"The compressed shards unpack to {needed:,} bytes, and the cache in {folder} "
                    f"has room for {room:,}. Give it more (cache_dir=, cache_size=), repack them "
                    "as plain tars, or stream them whole with ShardList."
                )
            others = [path for path in held if path.name not in sizes]
            for path in sorted(others, key=lambda path: held[path].st_mtime, reverse=True):
                needed += held[path].st_size
                if needed > room:
                    path.unlink()
        if not sizes.keys() <= {path.name for path in held}:
            log.warning(
                f"shardpipe: {len(sizes):,} compressed shard(s) will be unpacked once into "
                f"{folder} ({sum(sizes.values()) / 1e6:,.1f} MB)."
            )
        return cls(folder)

    def open(self, shard: Shard) -> int:
        """A file descriptor of the shard's unpacked copy."""
        path = self._path(shard)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != shard.unpacked_size:
                _unpack(shard, path)
            os.utime(path)
            return os.open(path, os.O_RDONLY)

    def discard(self, shard: Shard) -> None:
        """Forget a copy that gave wrong bytes, so that restoring the shard is enough to mend it."""
        with suppress(FileNotFoundError):
            self._path(shard).unlink()

    def _path(self, shard: Shard) -> Path:
        return self.folder / f"{shard.digest}.tar"


def _unpack(shard: Shard, path: Path) -> None:
    draft = path.with_suffix(".part")  # a fixed name: the next try overwrites a killed one
    try:
        with open(shard.open(), "rb") as packed, draft.open("wb") as file:
            tar, _ = unpacking(packed)
            while file.tell() <= shard.unpacked_size and (chunk := tar.read(1 << 20)):
                file.write(chunk)
            if file.tell() != shard.unpacked_size:
                cause = f"unpacks to another size than when it was indexed. {REINDEX}"
                raise ShardpipeError(describe(shard.url, None, cause))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except STREAM_ERRORS as error:
        cause = f"cannot be unpacked into {path.parent}: {error}."
        raise ShardpipeError(describe(shard.url, None, cause)) from None
    finally:
        draft.unlink(missing_ok=True)
