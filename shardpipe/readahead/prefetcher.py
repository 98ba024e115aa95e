"""Fetches the members of coming jobs, and points each job to where they then are.

The memory in which fetched members wait for their step.

A large member goes to the spool as it arrives. Small ones stay as bytes until their step is due,
and then go in one write, since each write gives up the GIL.
"""

import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
from queue import PriorityQueue
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.job import Job
from shardpipe.plan.position import Position
from shardpipe.readahead import planner
from shardpipe.readahead.planner import Members
from shardpipe.readahead.queue import MEMBER, ReadQueue, Step
from shardpipe.readahead.spool import SPOOLED, Spool
from shardpipe.storage.retry import Abandoned, Outage
from shardpipe.storage.shard import Data, Shard
from shardpipe.waiting import WaitReason, join, wait_for

MIN_LARGE_BYTES = 1 << 15


def keys_of(members: Members) -> list[int]:
    """A number for each. The garbage collector does not visit numbers, as it would objects."""
    keys: list[int] = (members["step"] << 32 | members["cell"]).tolist()
    return keys


class Buffer:
    """Fetched members by key. `free` is what is left of `memory`; jobs under way come on top."""

    def __init__(self, spool: Spool, memory: int) -> None:
        self.free = memory
        self._spool = spool
        self._large: dict[int, int] = {}  # offsets in the spool
        self._small: dict[int, bytes] = {}  # empty until they arrive
        self._under_way: deque[list[tuple[int, int]]] = deque()  # each job's offsets and sizes

    def reserve(self, members: Members) -> None:
        large = members["size"] >= MIN_LARGE_BYTES
        offsets = map(self._spool.reserve, members["size"][large].tolist())
        self._large.update(zip(keys_of(members[large]), offsets, strict=True))
        self._small.update(dict.fromkeys(keys_of(members[~large]), b""))
        self.free -= int(members["size"].sum())

    def is_reserved(self, members: Members) -> NDArray[np.bool_]:
        keys, large = keys_of(members), members["size"] >= MIN_LARGE_BYTES
        found = [list(map(kind.__contains__, keys)) for kind in (self._large, self._small)]
        return np.where(large, *found).astype(np.bool_)

    def put(self, key: int, start: int, data: Data) -> None:
        """A piece of a member that is reserved. Any thread may call this."""
        if (offset := self._large.get(key)) is not None:
            self._spool.write(offset + start, data)
        else:
            self._small[key] = bytes(data)

    def hand_over(self, members: Members, *, spares: bool) -> Ints:
        """The offsets of a job's members in the spool. `spares` belong to the oldest job under way.

        A damaged member fails its check where it is read.
        """
        sizes, offsets = members["size"], np.zeros(len(members), np.int64)
        large = sizes >= MIN_LARGE_BYTES
        offsets[large] = list(map(self._large.pop, keys_of(members[large])))
        spans = list(zip(offsets[large].tolist(), sizes[large].tolist(), strict=True))
        if len(small := sizes[~large]):
            found = map(self._small.pop, keys_of(members[~large]))
            data = b"".join(map(bytes.ljust, found, small.tolist()))
            start = self._spool.reserve(len(data))
            self._spool.write(start, data)
            offsets[~large] = start + np.cumsum(small) - small
            spans.append((start, len(data)))
        self.free += int(sizes.sum())
        if spares:
            self._under_way[0] += spans
        else:
            self._under_way.append(spans)
        return offsets

    def release_oldest(self) -> None:
        for offset, size in self._under_way.popleft():
            self._spool.release(offset, size)

    def close(self) -> None:
        self._small.clear()
        self._spool.clear()


THREADS = 32  # requests in flight for one rank

_FETCHING = WaitReason(
    "its samples to be fetched", "Check the store or the disk that holds the data."
)

Range = TypeVar("Range")


@dataclass(slots=True, eq=False)
class Fetch(Generic[Range]):
    """A read that has been started, and how it ended."""

    range: Range
    done: bool = False
    error: Exception | None = None


class Fetchers(Generic[Range]):
    """A pool of threads that call `read` for each range, urgent ones first and else in turn.

    They are daemons, since an executor's would finish their queue before Python could exit.
    """

    def __init__(self, read: Callable[[Range], None]) -> None:
        self._read = read
        self._queue: PriorityQueue[tuple[bool, int, Fetch[Range] | None]] = PriorityQueue()
        self._order = count()
        self._finished = threading.Condition()  # one for all: an Event each is many objects
        self._pool: list[threading.Thread] = []
        self._second_tries: list[threading.Thread] = []

    def start(self, range: Range, *, urgent: bool = False) -> Fetch[Range]:
        request = Fetch(range)
        self._queue.put((not urgent, next(self._order), request))
        if len(self._pool) < THREADS:
            self._pool.append(_started(self._serve))
        return request

    def wait(self, requests: Iterable[Fetch[Range]], keys: Sequence[str] = ()) -> None:
        """Wait for all, and raise the first one's error. `keys` name the batch if it takes long.

        A request that gave up before it was waited for is made again: the store may be back by now.
        """
        for request in requests:
            if request.done and isinstance(request.error, Outage):
                self._try_again(request)
            wait_for(partial(self._done_within, request), _FETCHING, keys)
            if request.error:
                raise request.error

    def close(self) -> None:
        for _ in self._pool:
            self._queue.put((False, -next(self._order), None))
        join(self._pool + self._second_tries)

    def _done_within(self, request: Fetch[Range], seconds: float) -> bool:
        with self._finished:
            return self._finished.wait_for(lambda: request.done, seconds)

    def _try_again(self, request: Fetch[Range]) -> None:
        """On a thread of its own, since the whole pool may be waiting out the outage."""
        request.done, request.error = False, None
        self._second_tries = [thread for thread in self._second_tries if thread.is_alive()]
        self._second_tries.append(_started(lambda: self._fetch(request)))

    def _serve(self) -> None:
        while request := self._queue.get()[2]:
            self._fetch(request)

    def _fetch(self, request: Fetch[Range]) -> None:
        try:
            self._read(request.range)
        except Abandoned:
            request.error = Abandoned()  # with no traceback, which would tie this frame in a cycle
        except Exception as error:
            request.error = error
        with self._finished:
            request.done = True
            self._finished.notify_all()


def _started(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="shardpipe-fetch", daemon=True)
    thread.start()
    return thread


SPARE_STEP = -1  # of a job with spares, which no plan foresees

# Reads neighbours as one range, and yields pieces of those that are wanted: each with its member's
# index, and how far into that member it begins.
ReadRange = Callable[[Members, NDArray[np.bool_]], Iterable[tuple[int, int, Data]]]
# The shards whose members are to be fetched, with the number by which `ReadRange` knows each.
Numbers = Mapping[Shard, int]


class Upcoming(NamedTuple):
    """A job, and what its schedule says of it."""

    position: Position
    job: Job
    shards: Numbers
    window: int  # the steps over which the neighbours of its samples are spread
    epoch_length: int  # in steps


class Limits(NamedTuple):
    """The room that one process has to read ahead."""

    memory: int  # bytes that may wait in this process
    disk: int | None = None  # bytes that may wait in a disk cache behind `ReadRange`, if it has one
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
        read: ReadRange,
        spool: Spool,
        limits: Limits,
        on_short: Callable[[int], None],
    ) -> None:
        self.limits = limits
        room = max(limits.memory * limits.stride, limits.disk or 0)
        self._queue = ReadQueue(room, on_short)
        self._buffer = Buffer(spool, limits.memory)
        self._fetchers = Fetchers(partial(_fetch, read, self._buffer))
        self._requests: dict[int, list[Fetch[_Range]]] = defaultdict(list)  # by first step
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
                job = self._placed(job, queued.step.members, spares=False)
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

    def with_spares(self, job: Job, shards: Numbers) -> Job:
        """Fetch at once the spares of the oldest job under way."""
        job, members = _diverted(job, shards)
        members["step"] = SPARE_STEP
        return self._placed(job, members, spares=True)

    def release_oldest(self) -> None:
        self._buffer.release_oldest()

    def close(self) -> None:
        self._queue.follow(iter(()))  # the steps refer to us, which would leave us to the collector
        self._fetchers.close()
        self._buffer.close()

    def _admit(self, upcoming: Upcoming) -> Step:
        position, job, shards, window, epoch_length = upcoming
        job, members = _diverted(job, shards)
        self._waiting.append(pickle.dumps((position, job)))
        return Step(members, len(job.rows), position.epoch, window, epoch_length)

    def _start(self, reads: list[Members]) -> None:
        for members in reads:
            wanted = ours = members["step"] % self.limits.stride == 0
            if self.limits.disk is not None:  # what finds no memory waits on the disk
                wanted = ours & (np.cumsum(members["size"] * ours) <= self._buffer.free)
            self._buffer.reserve(members[wanted])
            request = self._fetchers.start(_Range(members, wanted))
            if ours.any():
                self._requests[int(members["step"][ours].min())].append(request)

    def _placed(self, job: Job, members: Members, *, spares: bool) -> Job:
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


def _diverted(job: Job, numbers: Numbers) -> tuple[Job, Members]:
    """The job with the spool in place of some shards, and the members that this leaves to us."""
    extents = job.rows.extents()
    found = list(map(numbers.get, extents.shards, repeat(-1)))
    members = np.zeros(len(found), MEMBER)
    members["shard"], members["cell"] = found, np.arange(len(members))
    members["offset"], members["size"], members["crc"] = extents[1:4]
    shards = [own if n < 0 else SPOOLED for own, n in zip(extents.shards, found, strict=True)]
    job = job._replace(rows=job.rows.moved(extents._replace(shards=shards)))
    return job, members[(members["shard"] >= 0) & (members["size"] > 0)]


def _fetch(read: ReadRange, buffer: Buffer, range: _Range) -> None:
    keys = keys_of(range.members)
    for index, start, data in read(*range):
        buffer.put(keys[index], start, data)
