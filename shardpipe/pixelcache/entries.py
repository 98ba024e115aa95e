"""The pixel cache's files: one for each entry, named by a digest of what it is made from.

An entry's head has the running CRC-32 of its content at up to 32 points. So any part of it is
checked with one pass, from the point before it to the point after it. Since all that is read is
checked, nothing is locked or flushed: what a kill or a full disk leaves is a miss, and is written
again.

Any stream may read any entry. One that needs room evicts those of streams that are not running,
and never its own: under a shuffle, each would be gone just before it was wanted again.
"""

import os
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.errors import log
from shardpipe.storage.cache.eviction import PIXELS, OwnerList, Pin, entry_path
from shardpipe.storage.cache.folder import NoRoom, Quota
from shardpipe.storage.files import is_ours, make_private
from shardpipe.storage.shard import Data

BLOCK = 4096  # of a disk; a file takes whole ones
PAUSE = 60.0  # seconds, before a cache that was full is tried again
PIECES = 32  # of an entry's content, each of which can be checked alone
MIN_PIECE = 8192  # bytes

# The content's size, the label, and the CRC-32 of the content before each piece and after the last.
_FACTS = struct.Struct(f"<Q12s{PIECES + 1}I")
_CRC_BYTES = 4  # before the facts: the checksum of those and the entry's name
_HEAD_BYTES = _CRC_BYTES + _FACTS.size


class Entry(NamedTuple):
    """An entry whose head is sound."""

    path: str
    size: int  # of its content
    label: bytes  # the 12 in which its writer described the content
    crcs: Sequence[int]

    def read(self, start: int, stop: int) -> NDArray[np.uint8] | None:
        """An array as long as the content, filled from `start` to `stop`. None if it is damaged."""
        content, piece = np.empty(self.size, np.uint8), _piece_size(self.size)
        first, end = start // piece, -(-stop // piece)
        part = content.data[first * piece : end * piece]
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                count = os.preadv(descriptor, [part], _HEAD_BYTES + first * piece)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        is_sound = count == len(part) and crc32(part, self.crcs[first]) == self.crcs[end]
        return content if is_sound else None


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
            return os.stat(entry_path(self._folder, name)).st_size >= _HEAD_BYTES
        except OSError:
            return False

    def find(self, name: bytes) -> Entry | None:
        try:
            descriptor = os.open(path := entry_path(self._folder, name), os.O_RDONLY)
            try:
                status, head = os.fstat(descriptor), os.read(descriptor, _HEAD_BYTES)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        facts = head[_CRC_BYTES:]
        if len(head) < _HEAD_BYTES or head != _head(name, facts) or not is_ours(status):
            return None
        size, label, *crcs = _FACTS.unpack(facts)
        return Entry(path, size, label, crcs) if status.st_size == _HEAD_BYTES + size else None

    def get(self, name: bytes) -> bytes | None:
        """All of an entry's content."""
        content = entry.read(0, entry.size) if (entry := self.find(name)) else None
        return None if content is None else content.tobytes()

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
                    size = -(-(_HEAD_BYTES + sizes[name]) // BLOCK) * BLOCK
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

    def write(self, name: bytes, content: Data, label: bytes = b"") -> None:
        """An entry that was admitted. Others may write it too: a name has only one content."""
        piece = _piece_size(len(content))
        pieces = (content[number * piece : (number + 1) * piece] for number in range(PIECES))
        crcs = accumulate(pieces, lambda crc, part: crc32(part, crc), initial=0)
        self._store(name, [_head(name, _FACTS.pack(len(content), label, *crcs)), content])

    def leave_empty(self, name: bytes) -> None:
        """One that was admitted and cannot be made. With no file, it would be counted again."""
        self._store(name, [])

    def put(self, name: bytes, content: Data) -> None:
        if self.admit({name: len(content)}):
            self.write(name, content)

    def _store(self, name: bytes, parts: Sequence[Data]) -> None:
        path = entry_path(self._folder, name)
        try:
            _write(path, parts)
        except OSError as error:
            with suppress(OSError):
                os.unlink(path)
            self._pause(error)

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


def _piece_size(size: int) -> int:
    return max(MIN_PIECE, -(-size // PIECES))


def _head(name: bytes, facts: bytes) -> bytes:
    return int(crc32(name + facts)).to_bytes(_CRC_BYTES, "little") + facts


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
        written = os.writev(descriptor, parts) if parts else 0
        while written < size:  # the disk has just filled up, and this write says so
            written += os.write(descriptor, b"".join(parts)[written:])
        if os.lseek(descriptor, 0, os.SEEK_END) > size:
            os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
