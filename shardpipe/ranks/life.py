"""Signs of life. A rank that is slow is waited for, and one that is silent is not.

Signs are only compared with earlier ones, so the machines' clocks need not agree.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from shardpipe.errors import ShardpipeError
from shardpipe.waiting import start_thread

Sign = TypeVar("Sign")

_BEATS = 4  # within the time after which a rank is given up


@contextmanager
def pulsing(beat: Callable[[], object], limit: float) -> Iterator[None]:
    """Call `beat` from a thread, often enough for those who wait `limit` seconds for a sign."""
    stopped = threading.Event()

    def keep_beating() -> None:
        while not stopped.wait(max(limit / _BEATS, 0.01)):
            with suppress(ShardpipeError, OSError):  # such faults are the main thread's to report
                beat()

    thread = start_thread("pulse", keep_beating)
    try:
        yield
    finally:
        stopped.set()
        thread.join(limit)  # so that no beat comes after what the caller writes next


def poll(look: Callable[[], Sign], world_size: int) -> Iterator[tuple[float, Sign]]:
    """When each look began, and what it saw. The more ranks look, the longer are the pauses."""
    longest_pause, pause = 1 + world_size / 50, 0.02
    while True:
        began, sign = time.monotonic(), look()
        took = time.monotonic() - began
        yield began, sign
        time.sleep(took + (pause := min(1.5 * pause, longest_pause)))


class Silence:
    """Tells when a sign has stayed the same for over `limit` seconds."""

    def __init__(self, limit: float) -> None:
        self._limit, self._since = limit, time.monotonic()
        self._sign: object = None

    def is_too_long(self, sign: object, seen_at: float) -> bool:
        if sign != self._sign:
            self._sign, self._since = sign, time.monotonic()
        return seen_at - self._since > self._limit


def watch(look: Callable[[], Sign], world_size: int, limit: float) -> Iterator[Sign]:
    """What `look` sees, again and again, until that has not changed for `limit` seconds."""
    silence = Silence(limit)
    for began, sign in poll(look, world_size):
        is_over = silence.is_too_long(sign, began)
        yield sign
        if is_over:
            return
