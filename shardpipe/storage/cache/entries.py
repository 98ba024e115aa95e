"""The pixel cache's files: one for each entry, named by a digest of what it is made from.

An entry begins with the CRC-32 of its name and content, and is checked as it is read. So nothing
is locked or flushed for it: what a kill or a full disk leaves is a miss, and is written again.

Any stream may read any entry. One that needs room evicts those of streams that are not running,
and never its own: under a shuffle, each would be gone just before it was wanted again.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from zlib_ng.zlib_ng import crc32

from shardpipe.errors import log
from shardpipe.storage.cache.owners import KIND, OwnerList, entry_path
from shardpipe.storage.cache.pins import Pin
from shardpipe.storage.cache.quota import NoRoom, Quota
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
        self._folder = str(quota.root / KIND)
        self._list = f"{self._folder}/{owner}.list"
        self._paused_until, self._warned = 0.0, False
        with suppress(OSError), quota.ledger() as ledger:
            os.makedirs(self._folder, exist_ok=True)
            if 0 < quota.limit < ledger.used:  # an earlier run had a larger cache
                ledger.make_room(0)
        self._pin = Pin(quota.root / KIND / owner)

    def has(self, name: bytes) -> bool:
        """Whether an entry is there. Only reading it shows whether it is sound."""
        return os.path.exists(entry_path(self._folder, name))

    def get(self, name: bytes) -> memoryview | None:
        try:
            descriptor = os.open(entry_path(self._folder, name), os.O_RDONLY)
            try:
                data = memoryview(os.read(descriptor, os.fstat(descriptor).st_size))
            finally:
                os.close(descriptor)
        except OSError:
            return None
        content = data[_CRC_BYTES:]
        return content if data[:_CRC_BYTES] == _checksum(name, [content]) else None

    def put(self, name: bytes, parts: Sequence[Data]) -> None:
        """Keep the parts as one entry, if there is room. A name always has the same content."""
        path, size = entry_path(self._folder, name), _CRC_BYTES + sum(map(len, parts))
        is_new = not os.path.exists(path)  # or else it is damaged, and has been counted
        if is_new and time.monotonic() < self._paused_until:
            return
        try:
            if is_new:
                self._count(name, -(-size // BLOCK) * BLOCK)
            _write(path, [_checksum(name, parts), *parts], size)
        except (NoRoom, OSError) as error:
            self._paused_until = time.monotonic() + PAUSE
            with suppress(OSError):
                os.unlink(path)
            self._complain(error)

    def _count(self, name: bytes, size: int) -> None:
        """Before the entry is written, so that a kill leaves none that eviction cannot find."""
        if not os.path.isdir(self._folder):  # the user may clear the cache at any time
            os.makedirs(self._folder, exist_ok=True)
        with self._quota.ledger() as ledger, OwnerList(self._list) as own:
            if (total := own.total() + size) > self._room:
                raise NoRoom
            ledger.reserve(size)
            own.append(name, total)

    def _complain(self, error: Exception) -> None:
        if isinstance(error, OSError) and not self._warned:
            self._warned = True
            log.warning(
                f"shardpipe: cannot write to the cache in {self._quota.root}: {error.strerror}. "
                "Pictures that it cannot keep are decoded each time."
            )


def _checksum(name: bytes, parts: Sequence[Data]) -> bytes:
    crc = crc32(name)
    for part in parts:
        crc = crc32(part, crc)
    return int(crc).to_bytes(_CRC_BYTES, "little")


def _write(path: str, parts: Sequence[Data], size: int) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        written = os.writev(descriptor, parts)
        while written < size:  # the disk has just filled up, and this write says so
            written += os.write(descriptor, b"".join(parts)[written:])
        if os.fstat(descriptor).st_size > size:
            os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
