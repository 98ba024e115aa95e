"""The pixel cache around an executor: what it has is not fetched, and what it loses is remade."""

from collections import deque
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from shardpipe.crops.mosaic import Mosaic
from shardpipe.decode.draft import BatchResult
from shardpipe.decode.recipe import Recipe
from shardpipe.geometry import Size
from shardpipe.job import ColumnSpec, Job, Row
from shardpipe.pixelcache.entries import Entries
from shardpipe.pixelcache.keys import Keys, small_members
from shardpipe.pixelcache.maker import IN_CACHE, CachingMaker, EntryLost
from shardpipe.pixelcache.mosaic import CachingMosaicMaker
from shardpipe.pixelcache.visits import entry_name
from shardpipe.plan.position import Position
from shardpipe.readahead.jobs import PrefetchedJobs
from shardpipe.runtime.executors import RunSettings
from shardpipe.runtime.jobs import Jobs
from shardpipe.runtime.maker import Executor, Finish
from shardpipe.runtime.pipeline import Pipeline
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Shard


class CachedPipeline(Pipeline):
    """A pipeline whose makers use the pixel cache."""

    def __init__(
        self, recipe: Recipe, settings: RunSettings, reader: Reader, entries: Entries, keys: Keys
    ) -> None:
        maker = CachingMosaicMaker if isinstance(recipe.crop, Mosaic) else CachingMaker
        super().__init__(recipe, settings, reader, partial(maker, entries, keys))
        self._entries, self._keys = entries, keys

    def _executor_for(self, jobs: Jobs) -> Executor:
        if not isinstance(jobs, PrefetchedJobs):  # they come with their members' bytes
            return self._executor
        # With a stride, other processes finish some of the jobs that come into view here.
        bypass = _FetchBypass(self._entries, self._keys, expects=jobs.stride == 1)
        jobs.before_fetch = bypass.point_ahead
        return _Refetching(self._executor, jobs, bypass)


class _Refetching:
    """An executor that has another make a job again, if an entry that it counted on is lost."""

    def __init__(self, executor: Executor, jobs: PrefetchedJobs, bypass: "_FetchBypass") -> None:
        self._executor, self._jobs, self._bypass = executor, jobs, bypass

    def start(self, job: Job, draft: Any = None) -> Finish:
        finish = self._executor.start(job, draft)
        return finish if draft else partial(self._finish, finish)  # spares are always fetched

    def rest(self) -> None:
        self._executor.rest()

    def close(self) -> None:
        self._executor.close()

    def _finish(self, finish: Finish) -> BatchResult:
        jobs, result = self._jobs, finish()
        if isinstance(result, EntryLost):  # earlier jobs are finished, so fetch what is missing now
            result = self._remake(self._bypass.point_now(jobs.planned_job(), jobs.in_stores))
        if isinstance(result, EntryLost):  # an entry is there but damaged, so fetch everything
            result = self._remake(jobs.planned_job())
        self._bypass.mark_finished(jobs.position)
        return result

    def _remake(self, job: Job) -> BatchResult:
        finish = self._executor.start(self._jobs.fetch_now(job))
        return finish()


class _FetchBypass:
    """Points the members of jobs to the cache, where that has them or soon will.

    Reads for an epoch begin before the one before it has been decoded. So with `expects`, an entry
    counts as there if a job of an earlier epoch is still to make it.
    """

    def __init__(self, entries: Entries, keys: Keys, expects: bool) -> None:
        self._entries, self._keys, self._expects = entries, keys, expects
        self._expected: dict[bytes, int] = {}  # the epoch that makes each entry
        self._makers: deque[tuple[Position, list[bytes]]] = deque()

    def point_ahead(self, position: Position, job: Job, shards: Container[Shard]) -> Job:
        """A job that has just come into view, whose members in `shards` are slow to reach."""
        epoch, made = position.epoch, []

        def counts(name: bytes) -> bool:
            if self._expected.get(name, epoch) < epoch or self._entries.has(name):
                return True
            if self._expects and name not in self._expected:
                self._expected[name] = epoch
                made.append(name)
            return False

        job = self._point(job, shards, counts)
        if made:
            self._makers.append((position, made))
        return job

    def point_now(self, job: Job, shards: Container[Shard]) -> Job:
        """A job that is due, for which only the entries that are there count."""
        return self._point(job, shards, self._entries.has)

    def mark_finished(self, position: Position) -> None:
        if self._makers and self._makers[0][0] == position:
            made = self._makers.popleft()[1]
            for name in made:
                self._expected.pop(name, None)
            if self._expects and not any(map(self._entries.has, made)):  # the cache is full
                self._expects = False
                self._expected.clear()

    def _point(self, job: Job, shards: Container[Shard], counts: Callable[[bytes], bool]) -> Job:
        rows, extents = job.rows, job.rows.extents()
        starts = {column: number * len(rows) for number, column in enumerate(rows.columns)}
        for number, row in enumerate(rows):
            for name, columns in self._names(row, job.target).items():
                cells = [starts[column] + number for column in columns]
                if all(extents.shards[cell] in shards for cell in cells) and counts(name):
                    for cell in cells:
                        extents.shards[cell] = IN_CACHE
        return job._replace(rows=rows.moved(extents))

    def _names(self, row: Row, target: Size | None) -> dict[bytes, list[ColumnSpec]]:
        """The entries that would serve a row, each with the columns that it stands for."""
        names: dict[bytes, list[ColumnSpec]] = {}
        pictures = self._keys.pictures(row, target)
        for column, picture in pictures.items():
            names.setdefault(entry_name(self._entries, picture, row.size), []).append(column)
        if small := small_members(row, pictures):
            names[self._keys.name_of_small(row, small)] = list(small)
        return names
