"""Jobs whose remote members have been fetched, in long ranges and well before they are due.

    handed over | . . . . . . lead . . . . . . | . . . . . . reach . . . . . . | not yet planned
                  being fetched, or in memory    planned only

As a job moves from the reach into the lead, each member that it still lacks is fetched together
with its neighbours from later jobs. The reach is one window of the plan, within which the blocks
of a shard are used up; the lead is as long, so that a window arrives while the last is trained on.
Nothing beyond the reach is fetched, so the two together bound the memory.

The first jobs of a window touch all of its blocks. So as not to fetch them in one burst, fetching
keeps pace with the consumer: a little more than a window is in memory at any time.

A run may stop at an epoch's end, so only a part of the next window is fetched before it. That would
not fill the epoch's opening jobs, so what they still lack is fetched alone, in short requests.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from shardpipe.decode.job import Job
from shardpipe.decode.table import extents_by_row, moved
from shardpipe.decode.tally import Tally
from shardpipe.manifest.write import BLOCK_BYTES, MAX_BLOCK
from shardpipe.plan.leg import LAYERS, MIN_WINDOW_PIECES
from shardpipe.plan.state import Position
from shardpipe.storage.spool import SPOOLED, Spool
from shardpipe.stream.feed import Jobs
from shardpipe.stream.fetchers import Fetchers
from shardpipe.stream.holding import Holding
from shardpipe.stream.schedule import Schedule
from shardpipe.stream.spans import HEADERS, Need, Unfetched, joined

if TYPE_CHECKING:
    from shardpipe.storage.remote import RemoteShards

OVERHEAD = 600  # bytes of Python objects for each member and each row that is planned
RAMP = 8  # jobs that join the lead for each one handed over, until it is full
BURST = 48 << 20  # bytes asked for at one go; receiving more would keep the consumer waiting
SHORT_LEAD = 16  # jobs; as the lead grows past this there is less hurry, and bursts shrink
SURPLUS = 1.15  # times the reach: the bytes that are fetched ahead
MIN_JOBS = 8  # in the reach, however short the epoch
VENTURE, MIN_VENTURE = 0.18, 16 << 20  # fetched past an epoch's end: a share of the run, or bytes
OPENING = 5  # steps of the next epoch that are fetched all the same, without their neighbours
CACHE_SHARE = 16  # spilling takes this fraction of the disk cache at most: 8 ranks, half each


class _Planned(NamedTuple):
    position: Position
    job: Job | None  # None if another DataLoader worker makes it
    needs: list[Need]
    weight: int  # in bytes


class ReadAhead(Jobs):
    """With a `stride`, we make one in so many of the rank's jobs, and share through the cache.

    `on_short` is told how many bytes long reads would need, when there is far less room than that.
    """

    def __init__(
        self,
        schedule: Schedule,
        shards: "RemoteShards",
        spool: Spool,
        memory: int,
        tally: Tally,
        stride: int,
        on_short: Callable[[int], None],
    ) -> None:
        super().__init__(schedule)
        self._shards, self._tally, self._stride = shards, tally, stride
        self._on_short = on_short
        self._holding = Holding(spool, memory)
        spill = shards.cache.room.limit // CACHE_SHARE if shards.cache else 0
        self._horizon = max(memory * stride, spill)
        self._fetchers = Fetchers(shards, self._holding.keep)
        self._unfetched = Unfetched()
        self._lead: deque[_Planned] = deque()
        self._reach: deque[_Planned] = deque()
        self._ahead = 0  # bytes asked for, and not yet handed over
        self._lead_bytes = self._reach_bytes = self._longest_reach = self._retries = 0
        self._rows = 1  # of the latest job
        self._coming: Iterator[_Planned] = iter(())
        self._epoch = 0  # the consumer's
        self._fetched: Counter[int] = Counter()  # bytes, by epoch

    def at(self, positions: Iterable[Position]) -> Iterator[tuple[Position, Job]]:
        self._coming = self._plans(iter(positions))
        while True:
            self._top_up()
            if not self._lead:
                return
            position, job, needs, weight = self._lead.popleft()
            self._lead_bytes -= weight
            self._ahead -= sum(need.size for need in needs)
            if job:
                yield position, self._filled(job, needs)

    def ready(self, due: Position) -> bool:
        if due.epoch > self._epoch:
            self._epoch = due.epoch
            if not self._lead:
                self._top_up()
        planned = next((planned for planned in self._lead if planned.job), None)
        if planned is None:
            return bool(self._reach) and not self._is_venture()
        spans = (need.span for need in planned.needs)
        return all(span and span.done.is_set() and not span.error for span in spans)

    def with_spares(self, position: Position, spares: Mapping[int, int]) -> Job:
        job = super().with_spares(position, spares)
        return self._filled(job, self._needs(job, position.epoch, ours=True), spares=True)

    def release_oldest(self) -> None:
        self._holding.release_oldest()

    def close(self) -> None:
        self._coming = iter(())  # it refers to us, and would leave all we hold to the collector
        self._fetchers.close()
        self._holding.close()

    def _plans(self, positions: Iterator[Position]) -> Iterator[_Planned]:
        if self._stride > 1 and (first := next(positions, None)):
            positions = self.schedule.positions(first)
        for number, position in enumerate(positions):
            job, ours = self.schedule.job(position), number % self._stride == 0
            needs = self._needs(job, position.epoch, ours)
            for need in needs:
                self._unfetched.add(need)
            weight = OVERHEAD * (len(job.rows) + len(needs)) + sum(need.size for need in needs)
            self._rows = len(job.valid)
            self._epoch = self._epoch if number else position.epoch
            yield _Planned(position, job if ours else None, needs, weight)

    def _needs(self, job: Job, epoch: int, ours: bool) -> list[Need]:
        needs = []
        for extents in extents_by_row(job.rows):
            far = [extent for extent in extents if extent.size and extent.shard in self._shards]
            slack = HEADERS + sum([extent.size for extent in far]) // 8
            needs += [Need(*extent, slack, epoch, ours) for extent in far]
        return needs

    def _top_up(self) -> None:
        burst = self._ahead + self._burst()
        for _ in range(RAMP):
            while not self._is_full(self._reach, self._reach_bytes):
                if not (planned := next(self._coming, None)):
                    break
                self._reach.append(planned)
                self._reach_bytes += planned.weight
            self._longest_reach = max(self._longest_reach, self._reach_bytes)
            if not self._reach or self._is_full(self._lead, self._lead_bytes):
                return
            if not self._advance(min(burst, SURPLUS * self._longest_reach)):
                return

    def _burst(self) -> float:
        """The bytes to ask for now: two jobs' worth at least, so that the lead can always grow."""
        least = 2 * self._reach[0].weight if self._reach else 0
        return max(least, BURST * SHORT_LEAD / max(SHORT_LEAD, len(self._lead)))

    def _is_venture(self) -> bool:
        """Whether the reach starts too far into an epoch that the run may never begin."""
        position = self._reach[0].position
        if position.epoch <= self._epoch:
            return False
        early = sum(size for epoch, size in self._fetched.items() if epoch > self._epoch)
        epoch = self._reach_bytes / len(self._reach) * self.schedule.length(position)
        return early > max(VENTURE * max(self._fetched.total() - early, epoch), MIN_VENTURE)

    def _is_full(self, jobs: deque[_Planned], weight: int) -> bool:
        """Whether the lead or the reach holds a window, or its half of the horizon."""
        if not jobs:
            return False
        rows = self._rows * getattr(self.schedule, "batches_per_step", 1)
        blocks = max(MIN_WINDOW_PIECES, LAYERS * rows)  # that this rank reads in a window
        epoch = max(MIN_JOBS, self.schedule.length(jobs[0].position))
        if weight >= 1.1 * blocks * BLOCK_BYTES or len(jobs) >= min(
            epoch, blocks * MAX_BLOCK // self._rows
        ):
            return True
        if weight + jobs[-1].weight <= self._horizon // 2:
            return False
        window = min(blocks * BLOCK_BYTES, epoch * weight // len(jobs))
        if 2 * weight < window:
            self._on_short(2 * window)
        return True

    def _advance(self, most: float) -> bool:
        """Fetch what the next job of the reach lacks, until `most` is ahead. Then it leads."""
        planned = self._reach[0]
        for need in planned.needs:
            if need.span:
                continue
            if self._lead and self._ahead > most:
                return False
            if not (self._lead and self._is_venture()):
                self._fetch(self._unfetched.take_around(need))
            elif (planned.position.epoch, planned.position.steps) < (self._epoch + 1, OPENING):
                self._fetch_alone([need for need in planned.needs if not need.span])
            else:
                return False
        self._lead.append(self._reach.popleft())
        self._reach_bytes -= planned.weight
        self._lead_bytes += planned.weight
        return True

    def _fetch_alone(self, needs: list[Need]) -> None:
        for need in needs:
            self._unfetched.remove(need)
        for neighbours in joined(needs):
            self._fetch(neighbours)

    def _fetch(self, neighbours: list[Need]) -> None:
        for neighbour in neighbours:  # what finds no memory waits in the disk cache
            self._ahead += neighbour.size
            if neighbour.ours and (neighbour.size <= self._holding.free or not self._shards.cache):
                self._holding.hold(neighbour)
        first, last = neighbours[0], neighbours[-1]
        self._fetched[first.epoch] += last.offset + last.size - first.offset
        self._fetchers.start(neighbours, urgent=False)

    def _filled(self, job: Job, needs: list[Need], spares: bool = False) -> Job:
        """Wait for a job's members, and point its rows to their places in the spool."""
        self._await(needs)
        if late := [need for need in needs if not need.held]:  # spilled, or spares
            for need in late:
                self._holding.hold(need)
            for neighbours in joined(late):
                self._fetchers.start(neighbours, urgent=True)
            self._await(late)
        self._holding.hand_over(needs, spares=spares)
        places = (need.place or 0 for need in needs)
        extents = [
            (SPOOLED, size and next(places), size, crc)
            if shard in self._shards
            else (shard, offset, size, crc)
            for shard, offset, size, crc in chain.from_iterable(extents_by_row(job.rows))
        ]
        return job._replace(rows=moved(job.rows, extents))

    def _await(self, needs: list[Need]) -> None:
        try:
            for span in filter(None, dict.fromkeys(need.span for need in needs)):
                self._fetchers.wait(span)
        finally:
            retries = self._fetchers.effort.retries
            self._tally.retries += retries - self._retries
            self._retries = retries
