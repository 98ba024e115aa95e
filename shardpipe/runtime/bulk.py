"""Batches that are mostly large members left as bytes, such as videos.

There is nothing for a worker to do to those, and each trip between processes is one more copy.
"""

from collections.abc import Callable
from typing import Any

from shardpipe.codecs.table import BYTES
from shardpipe.decode.draft import BatchResult, Draft
from shardpipe.decode.recipe import Recipe
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.workers.pool import Workers
from shardpipe.schedule.job import Job
from shardpipe.storage.shard import Extents

MIN_ROW_BYTES = 4 << 20  # on average; copying these takes as long as decoding a picture
MIN_SHARE = 0.9  # of a job's bytes


def is_bulk(job: Job, recipe: Recipe) -> bool:
    """Whether nearly all of a job is large members that reach the trainer as they are stored."""
    rows = job.rows
    if recipe.transform or recipe.batch_transform:
        return False
    if (total := rows.stored_bytes()) < MIN_ROW_BYTES * len(rows):
        return False
    bare = sum(
        size
        for name, (extensions, contents) in rows.columns.items()
        if isinstance(contents, Extents)
        for extension, size in zip(extensions, contents.sizes, strict=True)
        if extension and (not recipe.decode or recipe.codec(name, extension) is BYTES)
    )
    return bare >= MIN_SHARE * total


class WorkersOrThreads:
    """An executor that gives jobs to `workers`, but bulk ones to threads of this process."""

    def __init__(
        self, workers: Workers, threads: BatchMaker, recipe: Recipe, arrive: Callable[[Any], Any]
    ) -> None:
        self.workers, self._threads, self._recipe, self._arrive = workers, threads, recipe, arrive

    def start(self, job: Job, draft: Any = None) -> Finish:
        """Spares go to whoever holds their draft."""
        if not (isinstance(draft, Draft) if draft else is_bulk(job, self._recipe)):
            return self.workers.start(job, draft)
        finish = self._threads.start(job, draft)

        def arrived() -> BatchResult:
            result = finish()
            return result._replace(batch=self._arrive(result.batch))

        return arrived

    def rest(self) -> None:
        self.workers.rest()
        self._threads.rest()

    def close(self) -> None:
        self.workers.close()
        self._threads.close()
