"""Which failures are tried again, how soon, and for how long.

There is one loop, `retry`, with two backoffs. A store is given minutes, and may say how long to
wait. A disk is given a few seconds, and its file is opened again.
"""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from shardpipe.errors import ShardpipeError, describe, log

# Stores
TIMEOUT = 10.0  # seconds of silence, after which a request has stalled
PATIENCE = 120.0  # seconds of failures with no byte gained, after which the store is down
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 8.0
WARN_AFTER = 5.0
MAX_WINDOWS, LONGEST_WINDOW = 5, 600.0  # of a rate limit, that one read waits out beyond patience

# Disks
PAUSES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds before each further try
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)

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


class Backoff(Protocol):
    """The rules, and the count so far, for the tries of one call."""

    def prepare(self) -> None:
        """Runs before each try, and may fail as the try would."""

    def accept(self, error: Exception) -> bool:
        """Whether a failure may pass. If so, its facts are noted for `wait`."""

    def wait(self) -> None:
        """Pause until the next try, or give up with a `ShardpipeError`."""


def retry(attempt: Callable[[], T], backoff: Backoff) -> T:
    """Call `attempt` until it succeeds, fails for good, or `backoff` gives up."""
    while True:
        try:
            backoff.prepare()
            return attempt()
        except Exception as error:
            if not backoff.accept(error):
                raise
        backoff.wait()  # out here, so that its error does not keep one that may quote a signed URL


def retry_disk(
    path: str, attempt: Callable[[], T], reopen: Callable[[], object] | None = None
) -> T:
    """Call `attempt` until the disk answers. A stale handle stays so, hence `reopen` in between.

    A fault that lasts becomes a `ShardpipeError`. Any other `OSError` is the caller's to explain.
    """
    return retry(attempt, _DiskBackoff(path, reopen))


class Retrier:
    """The timeouts, count of retries and stop signal that one consumer's requests share."""

    def __init__(self) -> None:
        self.timeout = _seconds("SHARDPIPE_TIMEOUT", TIMEOUT)
        self.patience = _seconds("SHARDPIPE_PATIENCE", PATIENCE)
        self.stopped = threading.Event()
        self.retries = 0
        self._lock = threading.Lock()
        self._warned = -math.inf

    def retry(self, name: str, attempt: Callable[[], T]) -> T:
        """Call `attempt`, on any thread, until it raises no `TransientError` or patience ends."""
        return retry(attempt, _StoreBackoff(self, name))

    def count(self, name: str, news: str, warn: bool) -> None:
        with self._lock:
            self.retries += 1
            if warn and time.monotonic() - self._warned > 30:
                self._warned = time.monotonic()
                log.warning(f"shardpipe: {describe(name, None, news)}")


class _StoreBackoff:
    """Pauses that double, with jitter. A rate limit's window is waited out, and starts anew."""

    def __init__(self, retrier: Retrier, name: str) -> None:
        self._retrier, self._name = retrier, name
        self._since: float | None = None  # of the first failure
        self._pause, self._windows = FIRST_PAUSE, 0

    def prepare(self) -> None:
        if self._retrier.stopped.is_set():
            raise Abandoned

    def accept(self, error: Exception) -> bool:
        if not isinstance(error, TransientError):
            return False
        self._cause, self._asked = str(error), error.wait
        self._is_rate_limited = isinstance(error, RateLimited)
        return True

    def wait(self) -> None:
        retrier, name, cause, asked = self._retrier, self._name, self._cause, self._asked
        if self._is_rate_limited and 0 < asked <= LONGEST_WINDOW and self._windows < MAX_WINDOWS:
            retrier.count(name, f"{cause}. Waiting {asked:.0f} s, until it allows more.", True)
            retrier.stopped.wait(asked)
            self._since, self._pause, self._windows = None, FIRST_PAUSE, self._windows + 1
            return
        self._since = self._since or time.monotonic()
        spent, patience = time.monotonic() - self._since, retrier.patience
        if spent + asked >= patience:
            advice = f", and it asks for a pause of {asked:.0f} s" if asked else ""
            raise Outage(
                describe(name, None, f"the store has failed for {spent:.0f} s ({cause})")
                + f"{advice}. Run again once it is back: training can resume from its state. "
                f"SHARDPIPE_PATIENCE={patience:g} sets the seconds to keep trying."
            )
        news = f"{cause}. Trying again for up to {patience:g} s."
        retrier.count(name, news, spent + asked >= WARN_AFTER)
        pause = min(_jitter.uniform(self._pause / 2, self._pause), patience - spent)
        retrier.stopped.wait(max(asked, pause))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)


class _DiskBackoff:
    """The fixed `PAUSES`, with a warning at the first."""

    def __init__(self, path: str, reopen: Callable[[], object] | None) -> None:
        self._path, self._reopen, self._failures = path, reopen, 0

    def prepare(self) -> None:
        if self._failures and self._reopen:
            self._reopen()

    def accept(self, error: Exception) -> bool:
        if not isinstance(error, OSError) or error.errno not in _TRANSIENT_ERRNOS:
            return False
        self._cause = error.strerror
        return True

    def wait(self) -> None:
        if self._failures == len(PAUSES):
            cause = (
                f"the disk has failed for {sum(PAUSES):.0f} s ({self._cause}). Run again once it "
                "is back: training can resume from its state."
            )
            raise ShardpipeError(describe(self._path, None, cause))
        if not self._failures:
            news = f"{self._cause}. Trying again."
            log.warning(f"shardpipe: {describe(self._path, None, news)}")
        time.sleep(PAUSES[self._failures])
        self._failures += 1


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        if 0 < (seconds := float(text or default)) < 1e9:
            return seconds
    except ValueError:
        pass
    raise ShardpipeError(f"{variable} must be a number of seconds above 0, not {text!r}.")
