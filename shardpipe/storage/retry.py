"""Which failures are tried again, how soon, and for how long."""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Callable
from io import RawIOBase
from typing import Any, TypeVar

from shardpipe.errors import ShardpipeError, describe, log

TIMEOUT = 10.0  # seconds of silence, after which a request has stalled
PATIENCE = 120.0  # seconds of failures with no byte gained, after which the store is down
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 8.0
WARN_AFTER = 5.0
MAX_WINDOWS, LONGEST_WINDOW = 5, 600.0  # of a rate limit, that one read waits out beyond patience

T = TypeVar("T")
_jitter = random.SystemRandom()  # the global generator is the trainer's


class TransientError(Exception):
    """A failure that may be gone at the next try. `wait` is what the server asked for."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class RateLimited(TransientError):
    """A store that works, and has said when its rate limit's window ends."""


class Outage(ShardpipeError):
    """The error for a store whose failures have outlasted the patience."""


class Abandoned(Exception):
    """The end of a read that nobody waits for any more."""


class Retrier:
    """The timeouts, retries and stop signal that one consumer's reads share, on any thread."""

    def __init__(self) -> None:
        self.timeout = _seconds("SHARDPIPE_TIMEOUT", TIMEOUT)
        self.patience = _seconds("SHARDPIPE_PATIENCE", PATIENCE)
        self.stopped = threading.Event()
        self.retries = 0
        self._lock = threading.Lock()
        self._warned = -math.inf

    def persist(self, name: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it raises no `TransientError`, or until patience runs out."""
        since, pause, windows = None, FIRST_PAUSE, 0
        while not self.stopped.is_set():
            try:
                return attempt()
            except TransientError as failure:
                cause, asked = str(failure), failure.wait
                limited = isinstance(failure, RateLimited)
            if limited and 0 < asked <= LONGEST_WINDOW and windows < MAX_WINDOWS:
                self._count(name, f"{cause}. Waiting {asked:.0f} s, until it allows more.", True)
                self.stopped.wait(asked)
                since, pause, windows = None, FIRST_PAUSE, windows + 1
                continue
            since = since or time.monotonic()
            spent = time.monotonic() - since
            if spent + asked >= self.patience:
                advice = f", and it asks for a pause of {asked:.0f} s" if asked else ""
                raise Outage(
                    describe(name, None, f"the store has failed for {spent:.0f} s ({cause})")
                    + f"{advice}. Once it is back, the run can resume from its state. "
                    f"SHARDPIPE_PATIENCE={self.patience:g} sets the seconds to keep trying."
                )
            news = f"{cause}. Trying again for up to {self.patience:g} s."
            self._count(name, news, spent + asked >= WARN_AFTER)
            backoff = min(_jitter.uniform(pause / 2, pause), self.patience - spent)
            self.stopped.wait(max(asked, backoff))
            pause = min(2 * pause, LONGEST_PAUSE)
        raise Abandoned

    def _count(self, name: str, news: str, warn: bool) -> None:
        with self._lock:
            self.retries += 1
            if warn and time.monotonic() - self._warned > 30:
                self._warned = time.monotonic()
                log.warning(f"shardpipe: {describe(name, None, news)}")


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        if 0 < (seconds := float(text or default)) < 1e9:
            return seconds
    except ValueError:
        pass
    raise ShardpipeError(f"{variable} must be a number of seconds above 0, not {text!r}.")


READ_BYTES = 1 << 20  # at a time, where a file is read from front to back
PAUSES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds before each further try
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)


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
