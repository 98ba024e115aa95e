"""Fetches the members of coming jobs, and points each job to where they then are."""

import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardpipe.job import Job
from shardpipe.plan.position import Position
from shardpipe.readahead import planner
from shardpipe.readahead.planner import MEMBER, Members
from shardpipe.readahead.queue import ReadQueue, Step
from shardpipe.readahead.ranges import RangeReader, ShardNumbers
from shardpipe.readahead.spool import SPOOLED, Buffer, Spool, keys_of
from shardpipe.stopwatch import Stage, timed
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.retry import Abandoned, Outage
from shardpipe.waiting import ThreadPool, WaitReason, wait_for

THREADS = 32  # requests in flight for one rank
SPARE_STEP = -1  # of a job with spares, which no plan foresees

_FETCHING = WaitReason(
    "its samples to be fetched", "Check the store or the disk that holds the data."
)

Range = TypeVar("Range")


class Upcoming(NamedTuple):
    """A job, and what its schedule says of it."""

    position: Position
    job: Job
    shards: ShardNumbers
    span: int  # the steps over which the neighbours of its samples are spread
    epoch_length: int  # in steps


class Limits(NamedTuple):
    """The room that one process has to read ahead."""

    memory: int  # bytes that may wait in this process
    disk: int | None = None  # bytes that may wait in a disk cache, if there is one
    stride: int = 1  # we make one in so many steps; DataLoader workers that share the disk the rest


class _Range(NamedTuple):
    """Neighbours that are read together."""

    members: Members
    wanted: NDArray[np.bool_]  # False for a member that only goes to the disk cache


class Prefetcher:
    """The read-ahead of one process. It fetches members into the spool before their job is due.

    Each job says which shards to fetch from. Members of other shards stay where they are.
    """

    def __init__(
        self,
        reader: RangeReader,
        spool: Spool,
        limits: Limits,
        on_short: Callable[[int], None],
    ) -> None:
        self.limits = limits
        room = max(limits.memory * limits.stride, limits.disk or 0)
        self._queue = ReadQueue(room, on_short)
        self._buffer = Buffer(spool, limits.memory)
        self._fetchers = Fetchers(partial(_fetch, reader, self._buffer))
        self._requests: dict[int, list[_StartedRead[_Range]]] = defaultdict(list)  # by first step
        # Pickled: as objects, hundreds of jobs would set off full collections in the trainer.
        self._waiting: deque[bytes] = deque()
        self._epoch: int | None = None  # the trainer's

    def jobs(self, upcoming: Iterable[Upcoming]) -> Iterator[tuple[Position, Job]]:
        """Each job that is ours, once its members are in the spool."""
        self._queue.follow(map(self._admit, upcoming))
        while queued := self._queue.peek():
            if self._epoch is None:
                self._epoch = queued.step.epoch
            position, job = pickle.loads(self._waiting.popleft())
            self._start(self._queue.take_due())
            if ours := queued.number % self.limits.stride == 0:
                self._fetchers.wait(self._requests.pop(queued.number, ()), job.rows.keys)
                job = self._place(job, queued.step.members, spares=False)
            self._queue.pop()
            # Only now, so that a run's first batch does not share the link with later ones.
            self._start(self._queue.take_early(self._epoch))
            if ours:
                yield position, job

    def ready(self, epoch: int) -> bool:
        """Whether to ask for the next job before finishing a batch of `epoch` that is under way."""
        if self._epoch is None or epoch > self._epoch:
            self._epoch = epoch
            self._start(self._queue.take_early(epoch))
        following = self._queue.peek()
        queued = following and self._queue.peek(-following.number % self.limits.stride)
        if not queued:
            return False
        if self._queue.lacks(queued.number):
            # Either it is of an epoch that may never begin, or only asking for it makes room.
            return queued.step.epoch <= epoch
        return all(r.done and not r.error for r in self._requests.get(queued.number, ()))

    def with_spares(self, job: Job, shards: ShardNumbers) -> Job:
        """Fetch at once the spares of the oldest job under way."""
        job, members = _divert(job, shards)
        members["step"] = SPARE_STEP
        return self._place(job, members, spares=True)

    def release_oldest(self) -> None:
        self._buffer.release_oldest()

    def close(self) -> None:
        self._queue.follow(iter(()))  # the steps refer to us, which would leave us to the collector
        self._fetchers.close()
        self._buffer.close()

    def _admit(self, upcoming: Upcoming) -> Step:
        position, job, shards, span, epoch_length = upcoming
        job, members = _divert(job, shards)
        self._waiting.append(pickle.dumps((position, job)))
        return Step(members, len(job.rows), position.epoch, span, epoch_length)

    def _start(self, reads: list[Members]) -> None:
        for members in reads:
            wanted = ours = members["step"] % self.limits.stride == 0
            if self.limits.disk is not None:  # what finds no memory waits on the disk
                wanted = ours & (np.cumsum(members["size"] * ours) <= self._buffer.free)
            self._buffer.reserve(members[wanted])
            request = self._fetchers.start(_Range(members, wanted))
            if ours.any():
                self._requests[int(members["step"][ours].min())].append(request)

    def _place(self, job: Job, members: Members, *, spares: bool) -> Job:
        """A diverted job with the offsets that its members have in the spool."""
        if len(absent := members[~self._buffer.is_reserved(members)]):  # on the disk, or spares
            self._buffer.reserve(absent)
            reads = planner.join(absent).each()
            ranges = (_Range(read, np.ones(len(read), np.bool_)) for read in reads)
            requests = [self._fetchers.start(range, urgent=True) for range in ranges]
            self._fetchers.wait(requests, job.rows.keys)

        extents = job.rows.extents()
        offsets = np.array(extents.offsets, np.int64)
        offsets[members["cell"]] = self._buffer.hand_over(members, spares=spares)
        return job._replace(rows=job.rows.moved(extents._replace(offsets=offsets.tolist())))


@dataclass(slots=True, eq=False)
class _StartedRead(Generic[Range]):
    """A read that has been started, and how it ended."""

    range: Range
    done: bool = False
    error: Exception | None = None


class Fetchers(Generic[Range]):
    """Calls `read` for each range on a pool of threads: urgent ones first, and else in turn."""

    def __init__(self, read: Callable[[Range], None]) -> None:
        self._read = read
        self._finished = threading.Condition()  # one for all: a future each is many objects
        # A second try has a thread of its own, since the whole pool may be waiting out the outage.
        self._pool, self._second_tries = ThreadPool(THREADS, "fetch"), ThreadPool(1, "fetch")
        # At exit, the pipeline closes them, once it has told their reads to stop.
        self._pool.close.atexit = self._second_tries.close.atexit = False

    def start(self, range: Range, *, urgent: bool = False) -> _StartedRead[Range]:
        request = _StartedRead(range)
        self._pool.post(partial(self._run, request), urgent=urgent)
        return request

    @timed(Stage.FETCHING)
    def wait(self, requests: Iterable[_StartedRead[Range]], keys: Sequence[str] = ()) -> None:
        """Wait for all, and raise the first one's error. `keys` name the batch if it takes long.

        A request that gave up before it was waited for is made again: the store may be back by now.
        """
        for request in requests:
            if request.done and isinstance(request.error, Outage):
                request.done, request.error = False, None
                self._second_tries.post(partial(self._run, request))
            wait_for(partial(self._done_within, request), _FETCHING, keys)
            if request.error:
                raise request.error

    def close(self) -> None:
        self._pool.close()
        self._second_tries.close()

    def _done_within(self, request: _StartedRead[Range], seconds: float) -> bool:
        with self._finished:
            return self._finished.wait_for(lambda: request.done, seconds)

    def _run(self, request: _StartedRead[Range]) -> None:
        try:
            self._read(request.range)
        except Abandoned:
            request.error = Abandoned()  # with no traceback, which would tie this frame in a cycle
        except Exception as error:
            request.error = error
        with self._finished:
            request.done = True
            self._finished.notify_all()


def _divert(job: Job, numbers: ShardNumbers) -> tuple[Job, Members]:
    """The job with the spool in place of some shards, and the members that this leaves to us."""
    extents = job.rows.extents()
    found = list(map(numbers.get, extents.shards, repeat(-1)))
    members = np.zeros(len(found), MEMBER)
    members["shard"], members["cell"] = found, np.arange(len(members))
    members["offset"], members["size"], members["crc"] = extents[1:4]
    shards = [own if n < 0 else SPOOLED for own, n in zip(extents.shards, found, strict=True)]
    # One that is too large to be read whole stays too, and its reader then says so.
    staying = np.flatnonzero(members["size"] > MAX_MEMBER_BYTES).tolist()
    if ranges := job.rows.ranges:
        members["part"][len(members) - len(ranges.rows) :] = np.add(ranges.rows, 1)
        staying += ranges.instead_of
    for cell in staying:  # with no secret, which its reader has
        own = extents.shards[cell]
        members["shard"][cell], shards[cell] = -1, own._replace(url=str(own.url))
    job = job._replace(rows=job.rows.moved(extents._replace(shards=shards)))
    return job, members[(members["shard"] >= 0) & (members["size"] > 0)]


def _fetch(reader: RangeReader, buffer: Buffer, range: _Range) -> None:
    keys = keys_of(range.members)
    for index, start, data in reader.pieces(*range):
        buffer.put(keys[index], start, data)
