"""Makes batches under `Mosaic`: a thread takes whole groups of partners, and decodes each once."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from itertools import cycle, groupby, islice
from typing import Any

from shardpipe.arguments import replace
from shardpipe.crops.mosaic import TILES
from shardpipe.decode.mosaic import Fills, UnplacedRecipe, join_samples
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed, load_samples
from shardpipe.job import Job, Row
from shardpipe.runtime.maker import BatchMaker, Outs
from shardpipe.stopwatch import Stage, timed
from shardpipe.storage.reader import Reader


class MosaicMaker(BatchMaker):
    """`_load_rows` gives unplaced samples, of which `_join_rows` makes the rows."""

    def __init__(self, recipe: Recipe, reader: Reader, threads: int) -> None:
        super().__init__(recipe, reader, threads)
        self._open = UnplacedRecipe.like(recipe)
        self._closed = UnplacedRecipe.like(recipe, crop=replace(self._open.crop, share=0))

    def _row_shares(self, job: Job) -> list[range]:
        groups = _own_groups(job)
        shares = (groups[share] for share in self._shares(len(groups)))
        return [range(own[0].start, own[-1].stop) for own in shares]

    @timed(Stage.LOADING)
    def _load(self, job: Job, outputs: Future[dict[str, Any]], numbers: range) -> list[Any]:
        """A group at a time, so that few decoded images are in memory at once."""
        columns, rows = outputs.result().items(), []
        for group in _own_groups(job):
            if group.start in numbers:
                outs = {n: {name: out.buffer[n] for name, out in columns} for n in group}
                needed = list(dict.fromkeys([*group, *_partners(job, group.start)]))
                loaded = self._load_rows(job, [(job.rows[n], outs.get(n, {})) for n in needed])
                rows += self._join_rows(job, outs, needed, loaded)
        return rows

    def _load_rows(self, job: Job, rows: Sequence[tuple[Row, Outs]]) -> list[Any]:
        return load_samples(rows, job.target, self._recipe_of(job), self._reader, frames=job.frames)

    def _join_rows(
        self, job: Job, outs: Mapping[int, Outs], numbers: list[int], loaded: list[Any]
    ) -> list[Any]:
        """The rows that `outs` has memory for. `loaded` is what the rows `numbers` gave."""
        recipe, samples, joined = self._recipe_of(job), dict(zip(numbers, loaded, strict=True)), []
        fills: Fills = []
        assert job.target
        for own, memory in outs.items():
            if isinstance(samples[own], Failed):
                joined.append(samples[own])
                continue
            seed, shown = job.rows.seeds[own], [own]
            if recipe.crop.has_partners(seed):
                # A partner's failure is reported by the rank whose row it is.
                others = _partners(job, own)
                shown += [own if isinstance(samples[n], Failed) else n for n in others]
            sizes: list[Any] = [job.rows.sizes[n] for n in shown]
            tiles = recipe.crop.tiles(sizes, job.target, seed, recipe.flips(seed))
            joined.append(join_samples([samples[n] for n in shown], tiles, memory, fills))
        while fills:
            fills.pop(0)()  # what a large tile has allocated must not last as long as the group
        return joined

    def _recipe_of(self, job: Job) -> UnplacedRecipe:
        return self._open if job.groups else self._closed


def _own_groups(job: Job) -> list[range]:
    """The batch's rows, in runs that have the same partners, or none."""
    runs = []
    for _, run in groupby(range(len(job.valid)), lambda n: job.groups and job.groups[n]):
        first, *rest = run
        numbers = range(first, first + len(rest) + 1)
        runs += [numbers[start : start + TILES] for start in range(0, len(numbers), TILES)]
    return runs


def _partners(job: Job, row: int) -> list[int]:
    """The three rows that follow one, around its group."""
    if not (group := job.groups and job.groups[row]):
        return []
    start = group.index(row) + 1
    return list(islice(cycle(group), start, start + TILES - 1))
