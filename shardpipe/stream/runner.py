"""Keeps a pipeline running at a stream's position."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError
from shardpipe.plan.position import Position
from shardpipe.runtime.executors import RunSettings
from shardpipe.runtime.jobs import Counters
from shardpipe.runtime.pipeline import Batches, Pipeline
from shardpipe.schedule.schedule import Schedule
from shardpipe.schedule.source import ValSource
from shardpipe.stream.cursor import Cursor, Loop, ValCursor
from shardpipe.stream.defaults import RunPolicy
from shardpipe.stream.topology import TopologyFinder

# Changes how a loop's batches are made, for a trainer. Those that are equal share a pipeline.
Adapt = Callable[[Recipe], Recipe]


class Runner:
    """Makes the batches that loops ask for, and those after them ahead of time.

    It starts a new pipeline when the one it has is on the wrong track: after a loaded state, a new
    transform, a new topology or a fork. With a `stride`, it makes one in so many of the batches.
    """

    def __init__(
        self, counters: Counters, stride: int = 1, policy: RunPolicy | None = None
    ) -> None:
        self._counters, self._stride = counters, stride
        self.policy = policy or RunPolicy(RunSettings())
        self.settings = self.policy.asked  # of the latest pipeline
        self.pipeline: Pipeline | None = None
        self.position: Position | None = None  # of the pipeline's next batch; None at rest
        self._schedule: Schedule | None = None
        self._recipe: Recipe | None = None  # the pipeline's, before it was adapted
        self._adapt: Adapt | None = None

    def __getstate__(self) -> dict[str, Any]:
        at_rest = dict.fromkeys(["pipeline", "position", "_schedule"])
        return {**vars(self), **at_rest, "settings": self.policy.asked}

    def next_batch(
        self,
        cursor: Cursor,
        loop: Loop,
        adapt: Adapt | None = None,
    ) -> Any:
        """After an error nothing runs, and the cursor is where it was."""
        if adapt != self._adapt:
            self.close()
            self._adapt = adapt
        try:
            cursor.count_batch()
            batch = loop.next_batch(partial(self._take, cursor))
        except BaseException:
            self.close()
            raise
        if loop.ended and not cursor.endless and self.pipeline:
            self.position = None
            self.pipeline.rest()
            if self.settings.snapshot:  # the next pass needs new copies of the script's objects
                self.close()
        return batch

    def close(self) -> None:
        pipeline, self.pipeline, self.position = self.pipeline, None, None
        self.settings = replace(self.settings, snapshot=None)  # it holds the script's objects
        if pipeline:
            pipeline.close()

    def _take(self, cursor: Cursor, position: Position, most: int | None) -> tuple[Any, Position]:
        """What fails in workers with a `snapshot` is made on threads, as is all that follows."""
        if not self._is_on_track(cursor, cursor.schedule(), position):
            self.close()
        if self.position is None:
            self._choose(self.policy.settings(cursor, position, most, self._counters))
        try:
            return self._make(cursor, position, most)
        except (ShardpipeError, OSError) as error:
            if not self.settings.snapshot:
                raise
            failure = str(error)
        self._choose(self.policy.asked)
        made = self._make(cursor, position, most)
        self.policy.give_up_workers(failure)
        return made

    def _choose(self, settings: RunSettings) -> None:
        if settings != self.settings:
            self.close()
        self.settings = settings

    def _make(self, cursor: Cursor, position: Position, most: int | None) -> tuple[Any, Position]:
        schedule = cursor.schedule()
        if self.pipeline is None:
            self._recipe = cursor.recipe
            recipe = self._adapt(cursor.recipe) if self._adapt else cursor.recipe
            self.pipeline = cursor.pipelines.open(recipe, self.settings, cursor.source)
        if self.position is None:
            positions = islice(schedule.positions(position, self._stride), most)
            reader = self.pipeline.reader
            parts = reader, self._counters, self._stride, cursor.recipe
            jobs = cursor.shards.jobs(schedule, positions, *parts)
            self.pipeline.start(jobs)
        try:
            batch = next(self.pipeline)
        except StopIteration:
            raise ShardpipeError(
                "A shorter loop over this validation loader was begun inside this one, and left "
                "unfinished. Give a nested loop a Loader of its own."
            ) from None
        self._schedule, self.position = schedule, schedule.after(position, self._stride)
        return batch, self.position

    def _is_on_track(self, cursor: Cursor, schedule: Schedule, position: Position) -> bool:
        pipeline = self.pipeline
        if not pipeline or pipeline.is_inherited or self._recipe is not cursor.recipe:
            return False
        return self.position is None or (self._schedule, self.position) == (schedule, position)


def run_pass(cursor: Cursor, source: ValSource, recipe: Recipe, counters: Counters) -> Batches:
    """One pass over another source in a stream's shards, made on threads, as rank 0 of 1."""
    own = ValCursor(source, cursor.shards, recipe, TopologyFinder(0, 1), resume=False)
    own.pipelines = cursor.pipelines
    loop = own.loop(None)
    with closing(Runner(counters)) as runner:
        while not loop.ended:
            yield runner.next_batch(own, loop)
