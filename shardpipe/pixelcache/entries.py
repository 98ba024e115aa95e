"""The pixel cache's files: one for each entry, named by a digest of what it is made from.

An entry begins with the CRC-32 of its name and content, and is checked as it is read. So nothing
is locked or flushed for it: what a kill or a full disk leaves is a miss, and is written again.

Any stream may read any entry. One that needs room evicts those of streams that are not running,
and never its own: under a shuffle, each would be gone just before it was wanted again.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from shardpipe.errors import log
from shardpipe.storage.cache.eviction import PIXELS, OwnerList, Pin, entry_path
from shardpipe.storage.cache.folder import NoRoom, Quota
from shardpipe.storage.files import is_ours, make_private
from shardpipe.storage.shard import Data

BLOCK = 4096  # of a disk; a file takes whole ones
PAUSE = 60.0  # seconds, before a cache that was full is tried again
_CRC_BYTES = 4


class Entries:
    """The entries of a cache folder, which any number of threads and processes may share.

    Args:
        owner: 32 hexadecimal digits that stand for the stream.
        reserved: The bytes of the quota that its entries must leave for the stream's other needs.
    """

    def __init__(self, quota: Quota, owner: str, reserved: int = 0) -> None:
        self._quota, self._room = replace(quota, kept=quota.kept | {owner}), quota.limit - reserved
        self._folder = str(quota.root / PIXELS)
        self._list = f"{self._folder}/{owner}.list"
        self._paused_until, self._warned = 0.0, False
        with suppress(OSError), quota.ledger() as ledger:
            make_private(Path(self._folder))
            if 0 < quota.limit < ledger.used:  # an earlier run had a larger cache
                ledger.make_room(0)
        self._pin = Pin(quota.root / PIXELS / owner)

    def has(self, name: bytes) -> bool:
        """Whether an entry is there, and not empty. Only reading it shows whether it is sound."""
        try:
            return os.stat(entry_path(self._folder, name)).st_size > _CRC_BYTES
        except OSError:
            return False

    def get(self, name: bytes) -> memoryview | None:
        try:
            descriptor = os.open(entry_path(self._folder, name), os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
                data = memoryview(os.read(descriptor, status.st_size if is_ours(status) else 0))
            finally:
                os.close(descriptor)
        except OSError:
            return None
        content = data[_CRC_BYTES:]
        return content if data[:_CRC_BYTES] == _checksum(name, [content]) else None

    def admit(self, sizes: Mapping[bytes, int]) -> set[bytes]:
        """Make room for entries with so many bytes each, and return those that may be written.

        They are counted first, so that a kill leaves none that eviction cannot find.
        """
        # One that is there may be damaged or empty, but has been counted.
        admitted = {name for name in sizes if os.path.exists(entry_path(self._folder, name))}
        if len(admitted) == len(sizes) or time.monotonic() < self._paused_until:
            return admitted
        try:
            make_private(Path(self._folder))  # the user may clear the cache at any time
            with self._quota.ledger() as ledger, OwnerList(self._list) as own:
                total = own.total()
                for name in [name for name in sizes if name not in admitted]:
                    size = -(-(_CRC_BYTES + sizes[name]) // BLOCK) * BLOCK
                    if (total := total + size) > self._room:
                        if size > self._room:
                            self._warn(f"its {self._quota.limit:,} bytes leave room for no picture")
                        raise NoRoom
                    ledger.reserve(size)
                    own.append(name, total)
                    admitted.add(name)
        except (NoRoom, OSError) as error:
            self._pause(error)
        return admitted

    def write(self, name: bytes, parts: Sequence[Data]) -> None:
        """An entry that was admitted. Others may write it too: a name has only one content."""
        path = entry_path(self._folder, name)
        try:
            _write(path, [_checksum(name, parts), *parts])
        except OSError as error:
            with suppress(OSError):
                os.unlink(path)
            self._pause(error)

    def put(self, name: bytes, parts: Sequence[Data]) -> None:
        if self.admit({name: sum(map(len, parts))}):
            self.write(name, parts)

    def _pause(self, error: Exception) -> None:
        self._paused_until = time.monotonic() + PAUSE
        if isinstance(error, OSError):
            self._warn(error.strerror)

    def _warn(self, cause: str | None) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                f"shardpipe: cannot write to the cache in {self._quota.root}: {cause}. "
                "Pictures that it cannot keep are decoded each time."
            )


def _checksum(name: bytes, parts: Sequence[Data]) -> bytes:
    crc = crc32(name)
    for part in parts:
        crc = crc32(part, crc)
    return int(crc).to_bytes(_CRC_BYTES, "little")


def _write(path: str, parts: Sequence[Data]) -> None:
    size = sum(map(len, parts))
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except FileNotFoundError:
        make_private(Path(path).parent)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        if not is_ours(os.fstat(descriptor)):
            os.fchmod(descriptor, 0o600)
        written = os.writev(descriptor, parts)
        while written < size:  # the disk has just filled up, and this write says so
            written += os.write(descriptor, b"".join(parts)[written:])
        if os.lseek(descriptor, 0, os.SEEK_END) > size:
            os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
