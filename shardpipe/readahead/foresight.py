"""Which parts of its large members a job will read, so that only those are fetched.

Each row is loaded as it will be in earnest, but its codecs `foresee` and do not decode. So no rule
for a row's frames or patch is written twice. A small member that has a say in those, such as the
points that a patch lies around, is read on the spot, which is why this runs on threads.

Nothing depends on the forecast: whoever decodes reads for itself what was not fetched.
"""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from shardpipe.codecs.base import Codec, Context
from shardpipe.decode.ranges import open_large_members
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import load_samples
from shardpipe.job import VISIT_COLUMN, ColumnSpec, Job, Member, Ranges, Row
from shardpipe.readahead.prefetcher import THREADS, Upcoming
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent, Extents, Shard
from shardpipe.storage.stretches import Copy, LargeMember
from shardpipe.waiting import ThreadPool, WaitReason

JOBS_AT_ONCE = 4
MAX_SHARE = 3 / 4  # of a member, that is fetched in parts

_FORESEEING = WaitReason(
    "the members that say which parts to fetch",
    "Check the store or the disk that holds them.",
)

_Foreseen = tuple[list[ColumnSpec], list[Copy]]  # a row's columns that go by range, and its parts


class Foresight:
    """Gives jobs their `ranges`."""

    def __init__(self, recipe: Recipe | None, reader: Reader) -> None:
        self._recipe, self._reader = recipe, reader
        self._threads: ThreadPool | None = None

    def each(self, upcoming: Iterable[Upcoming]) -> Iterator[Upcoming]:
        waiting: deque[tuple[Upcoming, Callable[[], Job]]] = deque()
        for step in upcoming:
            waiting.append((step, self.start(step.job, step.shards)))
            while len(waiting) > JOBS_AT_ONCE * bool(self._threads):
                first, finish = waiting.popleft()
                yield first._replace(job=finish())
        yield from (step._replace(job=finish()) for step, finish in waiting)

    def start(self, job: Job, shards: Container[Shard]) -> Callable[[], Job]:
        """Returns the call that gives the job with its ranges in the `shards` that are slow."""
        if not (job.rows.stretches and shards and self._recipe) or job.groups:  # mosaics take all
            return lambda: job
        self._threads = self._threads or ThreadPool(THREADS, "foresee", _FORESEEING)
        tasks = [self._threads.submit(self._foresee, job, row, shards) for row in job.rows]
        return lambda: _with_ranges(job, [task.result() for task in tasks])

    def close(self) -> None:
        if self._threads:
            self._threads.close()

    def _foresee(self, job: Job, row: Row, shards: Container[Shard]) -> _Foreseen:
        assert self._recipe
        row = open_large_members(row, self._recipe, self._reader)
        large = {
            column: member[1]
            for column, member in row.members.items()
            if member and isinstance(member[1], LargeMember) and member[1].extent.shard in shards
        }
        if not large:
            return [], []
        members = {
            c: m if m and _has_say(self._recipe, c, m) else None for c, m in row.members.items()
        }
        # What a process learns from its first rows must not be learnt from these.
        known: Any = dict.fromkeys(self._recipe.fields)
        recipe = replace(self._recipe, blanks=known, checked=set(members))
        with suppress(Exception):  # it comes again when the row is loaded, and is reported then
            row = row._replace(members=members, large=None)
            load_samples([(row, {})], job.target, recipe, self._reader, _look_ahead, job.frames)
        parts = {member: member.foreseen() for member in large.values()}
        ranged = {member: own for member, own in parts.items() if _saves_enough(member, own)}
        columns = [column for column, member in large.items() if member in ranged]
        return columns, list(chain.from_iterable(ranged.values()))


def _saves_enough(member: LargeMember, parts: list[Copy]) -> bool:
    """If not, it is fetched whole, and so can share a request with its neighbours."""
    size = sum(part.extent.size for part in parts)
    return size <= MAX_SHARE * len(member) or len(member) > MAX_MEMBER_BYTES


def _has_say(recipe: Recipe, column: ColumnSpec, member: Member) -> bool:
    """Whether the ranges may depend on a member."""
    field = recipe.fields.get(column.name)
    places = recipe.main_array, getattr(recipe.crop, "around", None)
    if isinstance(member[1], LargeMember) or column == VISIT_COLUMN or column.name in places:
        return True
    return bool(field and field.has_frames)


def _look_ahead(codec: Codec, data: Any, context: Context) -> Any:
    return codec.foresee(data, context) if codec.reads_ranges else codec.decode(data, context)


def _with_ranges(job: Job, foreseen: list[_Foreseen]) -> Job:
    rows = job.rows
    firsts = {column: number * len(rows) for number, column in enumerate(rows.columns)}
    cells = [firsts[column] + row for row, (own, _) in enumerate(foreseen) for column in own]
    parts = [(row, *part) for row, (_, own) in enumerate(foreseen) for part in own]
    places = Extents._make([part[2][i] for part in parts] for i in range(len(Extent._fields)))
    ranges = Ranges(cells, [part[0] for part in parts], [part[1] for part in parts], places)
    return job._replace(rows=replace(rows, ranges=ranges))
