"""Opens the pixel cache for a stream, under a name that all its ranks and runs agree on."""

from collections import deque
from collections.abc import Callable, Container

from shardpipe.codecs.picture.multi_crop import scale_rule
from shardpipe.decode.recipe import Recipe
from shardpipe.fields import Picture
from shardpipe.job import Job
from shardpipe.pixelcache.entries import Entries
from shardpipe.pixelcache.keys import Keys, digest, shaping
from shardpipe.pixelcache.rows import IN_CACHE, PixelCache
from shardpipe.plan.position import Position
from shardpipe.storage.cache.quota import Quota
from shardpipe.storage.shard import Shard


def in_default_cache(owner: str) -> Entries:
    return Entries(Quota.measure(None, None), owner)


def pixel_cache(
    recipe: Recipe,
    data: Callable[[], object] = tuple,
    entries: Callable[[str], Entries] = in_default_cache,
) -> PixelCache | None:
    """None unless the recipe asks for one. `data` names the samples and their buckets."""
    if not (recipe.decode and recipe.decode.cache):
        return None
    fields = [
        (field.choices, isinstance(field, Picture) and (field.size, repr(field.crop)))
        for field in recipe.fields.values()
    ]
    origin = digest(data())
    owner = digest(origin, shaping(recipe), scale_rule(recipe.crop), fields)
    return PixelCache(entries(owner.hex()), Keys(recipe, origin))


class Unfetched:
    """Points the members of coming jobs to the cache, where that has them or soon will.

    Reads for an epoch begin before the one before it has been decoded. So with `expects`, an entry
    counts as there if a job of an earlier epoch is still to make it. Whoever then finds an entry
    missing says so, and the job is made again.
    """

    def __init__(self, cache: PixelCache, expects: bool) -> None:
        self._cache, self._expects = cache, expects
        self._expected: dict[bytes, int] = {}  # the epoch that makes each entry
        self._makers: deque[tuple[Position, list[bytes]]] = deque()

    def coming(self, position: Position, job: Job, shards: Container[Shard]) -> Job:
        """A job that has just come into view, whose members in `shards` are slow to reach."""
        epoch, made = position.epoch, []

        def counts(name: bytes) -> bool:
            if self._expected.get(name, epoch) < epoch or self._cache.entries.has(name):
                return True
            if self._expects and name not in self._expected:
                self._expected[name] = epoch
                made.append(name)
            return False

        job = self._pointed(job, shards, counts)
        if made:
            self._makers.append((position, made))
        return job

    def again(self, job: Job, shards: Container[Shard]) -> Job:
        """A job that is made again, now that all before it are finished."""
        return self._pointed(job, shards, self._cache.entries.has)

    def finished(self, position: Position) -> None:
        if self._makers and self._makers[0][0] == position:
            made = self._makers.popleft()[1]
            for name in made:
                self._expected.pop(name, None)
            if self._expects and not any(map(self._cache.entries.has, made)):  # the cache is full
                self._expects = False
                self._expected.clear()

    def _pointed(self, job: Job, shards: Container[Shard], counts: Callable[[bytes], bool]) -> Job:
        rows, extents = job.rows, job.rows.extents()
        starts = {column: number * len(rows) for number, column in enumerate(rows.columns)}
        for number, row in enumerate(rows):
            for name, columns in self._cache.keys.names(row, job.target).items():
                cells = [starts[column] + number for column in columns]
                if all(extents.shards[cell] in shards for cell in cells) and counts(name):
                    for cell in cells:
                        extents.shards[cell] = IN_CACHE
        return job._replace(rows=rows.moved(extents))
