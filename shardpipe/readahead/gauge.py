"""Whether local shards are slow to reach, which a path does not tell, and which can change.

Now and then a thread reads one byte of some members that are about to be used, and times that. The
answer only picks the way to the bytes: no batch depends on it.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field

from shardpipe.job import Rows
from shardpipe.storage.memory import is_in_page_cache
from shardpipe.storage.shard import Extent
from shardpipe.waiting import Task, ThreadPool, WaitReason, wait_for

PROBES = 32  # in a round, at most
SLOW_PROBES = 3  # that make a round slow; so a slow source shows even as a small part of a Mix
PAUSE = 1.0  # seconds between rounds

# A seek is slow if a long read would bring the whole member in that time.
BYTES_A_SECOND = 500e6
MIN_SEEK, MAX_SEEK = 50e-6, 5e-3  # seconds

_PROBING = WaitReason("its samples to be read", "Check the disk that holds the shards.")


class DiskGauge:
    """A running measure of the disks under one run's jobs.

    The first round is waited for, so that no batch crawls. Later ones run beside the trainer, and
    it takes two in a row to change the answer.
    """

    def __init__(self) -> None:
        self._slow: bool | None = None
        self._doubted = False
        self._round, self._next_round = _Round(), 0.0
        self._task: Task[None] | None = None
        self._thread = ThreadPool(1, "gauge", _PROBING)

    def is_slow(self, rows: Rows) -> bool:
        """To be called with each job, before any of it is read."""
        if self._task and self._task.done():
            self._conclude()
        if not self._task and time.monotonic() >= self._next_round:
            self._task = self._thread.submit(self._round.probe, _largest_members(rows))
            if self._slow is None:
                wait_for(self._task.done_within, _PROBING, rows.keys)
                self._conclude()
        return bool(self._slow)

    def close(self) -> None:
        self._thread.close()

    def _conclude(self) -> None:
        self._task, done = None, self._round
        if not done.is_over:
            return
        differs = len(done.late) == 0 if self._slow else done.is_slow
        if self._slow is None:
            self._slow, self._doubted = done.is_slow, False
        elif differs and self._doubted:
            self._slow, self._doubted = not self._slow, False
        else:
            self._doubted = differs
        self._round = _Round()
        self._next_round = time.monotonic() + (0 if self._doubted else PAUSE)


@dataclass
class _Round:
    """The probes that lead to one finding. With small batches they come from several."""

    probes: int = 0
    late: list[float] = field(default_factory=list)  # seconds, by which probes passed their limit
    noise: float = 0.0  # the longest that a call took with no disk, for the GIL or a core

    @property
    def is_slow(self) -> bool:
        return sum(seconds > 2 * self.noise for seconds in self.late) >= SLOW_PROBES

    @property
    def is_over(self) -> bool:
        return self.is_slow or self.probes >= PROBES

    def probe(self, extents: list[Extent]) -> None:
        for extent in extents:
            if self.is_over:
                return
            self.probes += 1
            with suppress(OSError):  # whoever reads the member reports it
                self._time(extent)

    def _time(self, extent: Extent) -> None:
        descriptor = os.open(extent.shard.url, os.O_RDONLY)
        try:
            start = time.perf_counter()
            if is_in_page_cache(descriptor, extent.offset):
                return
            os.pread(descriptor, 1, extent.offset)
            limit = min(max(extent.size / BYTES_A_SECOND, MIN_SEEK), MAX_SEEK)
            if (seconds := time.perf_counter() - start) > limit:
                self.late.append(seconds - limit)
            for _ in range(2):
                start = time.perf_counter()
                os.pread(descriptor, 0, 0)
                self.noise = max(self.noise, time.perf_counter() - start)
        finally:
            os.close(descriptor)


def _largest_members(rows: Rows) -> list[Extent]:
    """That of each of some rows spread over the batch, if it is on a disk."""
    extents, count = rows.extents(), len(rows)
    found = []
    for row in range(0, count, -(-count // PROBES)):
        cell = max(range(row, len(extents.sizes), count), key=extents.sizes.__getitem__, default=-1)
        if cell >= 0 and extents.sizes[cell] and extents.shards[cell].is_on_disk:
            extent = Extent._make(column[cell] for column in extents)
            if extent.digest in rows.stretches:  # all rows read its header, which is soon cached
                extent = extent._replace(offset=extent.offset + rows.seeds[row] % extent.size)
            found.append(extent)
    return found
