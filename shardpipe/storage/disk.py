"""Reads from a disk that may be a network's, where a fault can pass."""

import errno
import os
import time
from collections.abc import Callable
from io import RawIOBase
from typing import Any, TypeVar

from shardpipe.errors import ShardpipeError, describe, log

READ_BYTES = 1 << 20  # at a time, where a file is read from front to back
PAUSES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds before each further try
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)

T = TypeVar("T")


def with_retries(path: str, attempt: Callable[[], T], reopen: Callable[[], object] = int) -> T:
    """Call `attempt` until the disk answers. A stale handle stays so, hence `reopen` in between.

    A fault that lasts becomes a `ShardpipeError`. Any other `OSError` is the caller's to explain.
    """
    pauses, failed = iter(PAUSES), False
    while True:
        try:
            if failed:
                reopen()
            return attempt()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
            if (pause := next(pauses, None)) is None:
                cause = (
                    f"the disk has failed for {sum(PAUSES):.0f} s ({error.strerror}). Once it is "
                    "back, the run can resume from its state."
                )
                raise ShardpipeError(describe(path, None, cause)) from None
            if not failed:
                log.warning(
                    f"shardpipe: {describe(path, None, f'{error.strerror}. Trying again.')}"
                )
        failed = True
        time.sleep(pause)


class RetryingFile(RawIOBase):
    """A regular file for reading, which goes on from the same byte after a passing fault."""

    def __init__(self, path: str) -> None:
        self._path, self._position, self._descriptor = path, 0, -1
        with_retries(path, self._open)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = with_retries(
            self._path, lambda: os.preadv(self._descriptor, [buffer], self._position), self._open
        )
        self._position += count
        return count

    def close(self) -> None:
        self._release()
        super().close()

    def _open(self) -> None:
        self._release()
        self._descriptor = os.open(self._path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
