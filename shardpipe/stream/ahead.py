"""Jobs whose remote members have been fetched, in long ranges and well before they are due.

    handed over | . . . . . . lead . . . . . . | . . . . . . reach . . . . . . | not yet planned
                  being fetched, or in memory    planned only

As a job moves from the reach into the lead, each member that it still lacks is fetched together
with its neighbours from later jobs. The reach is one window of the plan, within which the blocks
of a shard are used up; the lead is as long, so that a window arrives while the last is trained on.
Nothing beyond the reach is fetched, so the two together bound the memory.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from shardpipe.decode.job import Job, Member
from shardpipe.decode.tally import Tally
from shardpipe.errors import log
from shardpipe.manifest.write import BLOCK_BYTES, MAX_BLOCK
from shardpipe.plan.leg import LAYERS, MIN_WINDOW_PIECES
from shardpipe.plan.state import Position
from shardpipe.storage.shard import Damaged, Extent
from shardpipe.stream.feed import Jobs
from shardpipe.stream.fetchers import Fetchers
from shardpipe.stream.schedule import Schedule
from shardpipe.stream.spans import HEADERS, Need, Unfetched

if TYPE_CHECKING:
    from shardpipe.storage.remote import RemoteShards

OVERHEAD = 600  # bytes of Python objects for each member and each row that is planned
RAMP = 8  # jobs that join the lead for each one handed over, until it is full
MIN_JOBS = 8  # in the reach, however short the epoch
VENTURE, MIN_VENTURE = 0.1, 16 << 20  # fetched past an epoch's end: a share of the run, or bytes
CACHE_SHARE = 16  # spilling takes this fraction of the disk cache at most: 8 ranks, half each


class _Planned(NamedTuple):
    position: Position
    job: Job | None  # None if another DataLoader worker makes it
    needs: list[Need]
    weight: int  # in bytes


class ReadAhead(Jobs):
    """With a `stride`, we make one in so many of the rank's jobs, and share through the cache."""

    def __init__(
        self, schedule: Schedule, shards: "RemoteShards", memory: int, tally: Tally, stride: int = 1
    ) -> None:
        super().__init__(schedule)
        self._shards, self._tally, self._stride = shards, tally, stride
        self._memory = self._free = memory
        spill = shards.cache.room.limit // CACHE_SHARE if shards.cache else 0
        self._horizon = max(memory * stride, spill)
        self._fetchers = Fetchers(shards)
        self._unfetched = Unfetched()
        self._lead: deque[_Planned] = deque()
        self._reach: deque[_Planned] = deque()
        self._lead_bytes = self._reach_bytes = self._retries = 0
        self._rows = 1  # of the latest job
        self._coming: Iterator[_Planned] = iter(())
        self._epoch = 0  # the consumer's
        self._fetched: Counter[int] = Counter()  # bytes, by epoch
        self._told = False

    def at(self, positions: Iterable[Position]) -> Iterator[tuple[Position, Job]]:
        self._coming = self._plans(iter(positions))
        while True:
            self._top_up()
            if not self._lead:
                return
            position, job, needs, weight = self._lead.popleft()
            self._lead_bytes -= weight
            if job:
                yield position, self._filled(job, needs)

    def ready(self, due: Position) -> bool:
        if due.epoch > self._epoch:
            self._epoch = due.epoch
            self._top_up()
        planned = next((planned for planned in self._lead if planned.job), None)
        if planned is None:
            return bool(self._reach) and not self._is_venture(self._reach[0])
        spans = (need.span for need in planned.needs)
        return all(span and span.done.is_set() and not span.error for span in spans)

    def with_spares(self, position: Position, spares: int) -> Job:
        job = super().with_spares(position, spares)
        return self._filled(job, self._needs(job, position.epoch, ours=True))

    def close(self) -> None:
        self._fetchers.close()

    def _plans(self, positions: Iterator[Position]) -> Iterator[_Planned]:
        if self._stride > 1 and (first := next(positions, None)):
            positions = self.schedule.positions(first)
        for number, position in enumerate(positions):
            job, ours = self.schedule.job(position), number % self._stride == 0
            needs = self._needs(job, position.epoch, ours)
            for need in needs:
                self._unfetched.add(need)
            weight = OVERHEAD * len(job.rows) + sum(OVERHEAD + need.extent.size for need in needs)
            self._rows = len(job.valid)
            self._epoch = self._epoch if number else position.epoch
            yield _Planned(position, job if ours else None, needs, weight)

    def _needs(self, job: Job, epoch: int, ours: bool) -> list[Need]:
        needs: list[Need] = []
        for row in job.rows:
            extents = [extent for member in row.members.values() if (extent := self._far(member))]
            slack = HEADERS + sum(extent.size for extent in extents) // 8
            needs += [Need(extent, slack, epoch, ours) for extent in extents]
        return needs

    def _far(self, member: Member | None) -> Extent | None:
        if member and isinstance(extent := member[1], Extent) and extent.shard in self._shards:
            return extent
        return None

    def _top_up(self) -> None:
        for _ in range(RAMP):
            while not self._is_full(self._reach, self._reach_bytes):
                if not (planned := next(self._coming, None)):
                    break
                self._reach.append(planned)
                self._reach_bytes += planned.weight
            if not self._reach or self._is_full(self._lead, self._lead_bytes):
                return
            if self._lead and self._is_venture(self._reach[0]):
                return
            self._advance()

    def _is_venture(self, planned: _Planned) -> bool:
        """Whether a job lies too far into an epoch that the run may never begin."""
        if planned.position.epoch <= self._epoch:
            return False
        early = sum(size for epoch, size in self._fetched.items() if epoch > self._epoch)
        run = max(self._fetched.total(), planned.weight * self.schedule.length(planned.position))
        return early > max(VENTURE * run, MIN_VENTURE)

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
        if not self._told and 2 * weight < min(blocks * BLOCK_BYTES, epoch * weight / len(jobs)):
            self._told = True
            log.warning(
                "shardpipe: remote reads are short, because the read-ahead has room for only "
                f"{len(jobs):,} batches. A cache_dir to spill to, or remote=Remote(read_ahead="
                f"{2 * blocks * BLOCK_BYTES:_}), would take far fewer requests."
            )
        return True

    def _advance(self) -> None:
        """Move a job into the lead."""
        planned = self._reach.popleft()
        self._lead.append(planned)
        self._reach_bytes -= planned.weight
        self._lead_bytes += planned.weight
        for need in planned.needs:
            if need.span is None:
                neighbours = self._unfetched.take_around(need)
                for neighbour in neighbours:  # what finds no memory waits in the disk cache
                    if neighbour.ours and (
                        neighbour.extent.size <= self._free or not self._shards.cache
                    ):
                        neighbour.held = True
                        self._free -= neighbour.extent.size
                self._fetched[need.epoch] += neighbours[-1].extent.end - neighbours[0].extent.offset
                self._fetchers.start(neighbours, urgent=False)

    def _filled(self, job: Job, needs: list[Need]) -> Job:
        """Wait for a job's members, and put their bytes in place of their extents."""
        self._await(needs)
        self._free += sum(need.extent.size for need in needs if need.held)
        if late := [need for need in needs if not need.held]:  # spilled, or spares
            unfetched = Unfetched()
            for need in late:
                need.held, need.span = True, None
                unfetched.add(need)
            for need in late:
                if need.span is None:
                    self._fetchers.start(unfetched.take_around(need), urgent=True)
            self._await(late)

        fetched = iter(needs)

        def fill(member: Member | None) -> Member | None:
            if not (member and self._far(member)):
                return member
            need = next(fetched)
            data, need.data = need.data, None
            return member[0], Damaged.at(need.extent) if data is None else data

        rows = [
            row._replace(url=str(row.url), members={k: fill(m) for k, m in row.members.items()})
            for row in job.rows
        ]
        return job._replace(rows=rows)

    def _await(self, needs: list[Need]) -> None:
        try:
            for span in filter(None, dict.fromkeys(need.span for need in needs)):
                span.done.wait()
                if span.error:
                    raise span.error
        finally:
            retries = self._fetchers.effort.retries
            self._tally.retries += retries - self._retries
            self._retries = retries
