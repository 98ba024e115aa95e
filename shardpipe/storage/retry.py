"""Which failures are tried again, how soon, and for how long."""

import math
import os
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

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
