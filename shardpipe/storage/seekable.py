"""A file that is read at any offset, on a disk or in a store, as a library such as pyarrow asks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import is_remote, parse_address
from shardpipe.storage.retry import Retrier
from shardpipe.storage.sequential import open_sequential
from shardpipe.storage.shard import Data

if TYPE_CHECKING:
    from shardpipe.storage.remote.objects import RemoteObject


class SeekableFile:
    """Any number of readers may open it. It must stay the version that the first one saw."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.version: tuple[object, ...] = ()  # known once it has been opened
        self._remote: RemoteObject | None = None

    @contextmanager
    def open(self, stretch: tuple[int, int] = (0, 0)) -> Iterator[Any]:
        """In a store, `stretch` is fetched in one request, and any other read is one of its own.

        What goes wrong with the storage is a `ShardpipeError`, so that it cannot pass for damage.
        """
        if is_remote(self.url):
            yield _RangeReader(self._probe(), *stretch)
            return
        if not (os.path.isfile(self.url) and os.access(self.url, os.R_OK)):
            raise self._error("is not there, or cannot be read.")
        with open_sequential(self.url) as whole:
            found = os.fstat(whole.file.fileno())
            version = found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if self.version and version[:2] != self.version[:2]:
                raise self._error("was changed while it was in use.")
            self.version = version
            yield whole.file.raw

    def _probe(self) -> "RemoteObject":
        from shardpipe.storage.remote.objects import RemoteObject

        self._remote = remote = self._remote or RemoteObject(parse_address(self.url))
        try:
            remote.probe(Retrier())
        except FileNotFoundError:
            raise self._error("is not there.") from None
        if not remote.seekable or remote.size is None:
            raise self._error("its server does not answer requests for a range. Download it first.")
        self.version = remote.size, remote.version
        return remote

    def _error(self, cause: str) -> ShardpipeError:
        return ShardpipeError(describe(self.url, None, cause))


class _RangeReader:
    """As much of a binary file as pyarrow uses."""

    closed = False

    def __init__(self, remote: "RemoteObject", start: int, stop: int) -> None:
        self._remote, self._retrier, self._size = remote, Retrier(), remote.size or 0
        self._position, self._start = 0, start
        self._held = memoryview(self._fetch(start, stop))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> Data:
        start, stop = self._position, min(self._position + count, self._size)
        self._position = max(start, stop)
        if self._start <= start and stop <= self._start + len(self._held):
            return self._held[start - self._start : stop - self._start]
        return self._fetch(start, stop)

    def _fetch(self, start: int, stop: int) -> bytes:
        if stop <= start:
            return b""
        try:
            with self._remote.open(self._retrier, start, stop) as download:
                return download.read(stop - start)
        except FileNotFoundError:
            raise ShardpipeError(describe(self._remote.address, None, "is gone.")) from None
