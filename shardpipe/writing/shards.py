"""Writes a tar and makes its index from the bytes in hand, so that no shard is read back."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import BinaryIO

from shardpipe.codecs.table import indexed_as
from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.indexing.members import Measured, ShardIndexer
from shardpipe.manifest.indexing.shard_scan import ScanOptions, ShardScan
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.tar import MAX_NAME_BYTES, why_ignored
from shardpipe.storage.tar_writer import Permissions, TarWriter, finished_size, replace_dots

BUFFER_BYTES = 1 << 20  # each write to the disk lets go of the GIL, and must win it back


class ShardWriter:
    """One shard. `finish` gives what a scan of it with the same `options` would.

    A scan lets a clip, a recording or tensors that it cannot read pass. `is_strict` refuses them.
    """

    def __init__(
        self,
        file: BinaryIO,
        options: ScanOptions = ScanOptions(),  # noqa: B008
        permissions: Permissions = Permissions(),  # noqa: B008
        *,
        is_strict: bool = False,
    ) -> None:
        self._tar, self._indexer = TarWriter(file, permissions), ShardIndexer(options)
        self._is_strict = is_strict
        self._keys: set[str] = set()

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def size(self) -> int:
        """So far, without the end mark."""
        return self._tar.size

    def add(self, key: str, members: Mapping[str, bytes], limit: float = math.inf) -> bool:
        """Store `members`, which are by extension, in the order given.

        Nothing is stored if it returns False, since the shard has samples and this one would take
        it past `limit` bytes, or if it raises `ValueError`, since a reader would not get it back.
        """
        check_names(key, members)
        if (identity := key.removeprefix("./")) in self._keys:
            raise ValueError("this shard has that key already, and readers would merge the two")
        entries = self._tar.lay_out(key, members)
        if finished_size(entries.end) > limit and self._keys:
            return False
        measured: dict[str, Measured] = {}
        for offset, (extension, data) in zip(entries.offsets, members.items(), strict=True):
            if (extension := extension.lower()) in measured:
                raise ValueError(f"it has .{extension} twice, since readers ignore case")
            measured[extension] = member = self._indexer.measure(offset, extension, data)
            fault = member.fault
            if self._is_strict and not (fault or member.shape):
                fault = _explain_no_shape(extension, data)
            if fault:
                raise ValueError(f".{extension}: {fault}")
        self._tar.write(entries)
        self._indexer.add(key, measured)
        self._keys.add(identity)
        return True

    def finish(self) -> ShardScan:
        """End the tar, and leave its file open."""
        scan = self._indexer.finish()
        scan.size = scan.unpacked_size = self._tar.finish()
        return scan


def write_shards(
    samples: Iterable[tuple[str, Mapping[str, bytes]]],
    paths: Iterator[str],
    limit: int,
    permissions: Permissions,
    options: ScanOptions,
) -> Iterator[tuple[str, ShardScan]]:
    """Fill one path after another, and yield each with its index once its tar is on the disk.

    Only a sample of over `limit` bytes makes a tar larger than that.
    """

    def add(key: str, members: Mapping[str, bytes]) -> bool:
        try:
            return shard.add(key, members, limit)
        except ValueError as error:
            raise ShardpipeError(describe(path, key, f"{error}.")) from None

    samples = iter(samples)
    sample = next(samples, None)
    while sample:
        with open(path := next(paths), "wb", BUFFER_BYTES) as file:
            shard = ShardWriter(file, options, permissions)
            while sample and add(*sample):
                sample = next(samples, None)
            scan = shard.finish()
            file.flush()
            os.fsync(file.fileno())
        yield path, scan


def check_names(key: str, extensions: Iterable[str]) -> None:
    """Raise `ValueError` unless readers would split each member's name where it was joined."""
    name = key[key.rfind("/") + 1 :]
    if not name or "\0" in key or len(key) > MAX_NAME_BYTES // 8:
        raise ValueError(
            f"a key is a file's name or path, of up to {MAX_NAME_BYTES // 8:,} characters"
        )
    if "." in name:
        raise ValueError(
            f'readers end a key at the first dot of its name. Use "{replace_dots(key):.100}"'
        )
    for extension in extensions:
        if not _is_extension(extension):
            raise ValueError(f'"{extension:.100}" is no extension, such as "jpg" or "tokens.npy"')
        if why := why_ignored(f"{key}.{extension}"):
            raise ValueError(f'readers pass over "{key}.{extension}", as they do all {why}')


def _explain_no_shape(extension: str, data: bytes) -> str | None:
    if not (codec := indexed_as(extension)).is_probed:
        return None
    try:
        content = unzip_member(extension, data)
        if codec.has_frames:
            with suppress(ValueError):
                indexed_as("m4a").probe(content)
                return None  # it is sound alone, as an MP4 or a WebM may be
        codec.probe(content) if codec.needs_field else codec.check(content)
    except ValueError as error:
        return str(error)
    return None


@lru_cache(1024)
def _is_extension(text: str) -> bool:
    is_whole = all(text.split(".")) and "/" not in text and "\0" not in text
    return is_whole and len(text) <= MAX_NAME_BYTES // 16
