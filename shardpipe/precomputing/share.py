"""One rank's share of the samples, and the batches of those that are not stored yet."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from shardpipe.decode.seeding import borrowed_generators
from shardpipe.decode.transforms import transform_batch
from shardpipe.fields import Choices, Field
from shardpipe.manifest.precomputed import ENTRY, SIZES
from shardpipe.plan.draws import Ints
from shardpipe.plan.position import Position
from shardpipe.plan.segment import PlannedBatch
from shardpipe.plan.val import ValPlan
from shardpipe.precomputing.task import Task
from shardpipe.runtime.counters import Counters
from shardpipe.runtime.pipeline import Settings
from shardpipe.schedule.mix import Mix, MixedSelection
from shardpipe.schedule.precomputed import is_picture_data
from shardpipe.schedule.rows import Rows, Sample
from shardpipe.schedule.schedule import Topology, ValSchedule
from shardpipe.schedule.selection import Selection
from shardpipe.schedule.source import ValSource
from shardpipe.stream.base import cursor_of
from shardpipe.stream.cursor import ValCursor
from shardpipe.stream.runner import Runner
from shardpipe.stream.topology import TopologyFinder
from shardpipe.stream.val import ValStream

RUNS_A_RANK, LONGEST_RUN = 64, 1024
MAX_COPIED_BYTES = 1 << 16  # a field's mean; larger members are left in the source's shards
COPY = "\1copy "  # before an extension, it names a column that is read only to be stored


class Work(NamedTuple):
    """One batch, and what must be known of its rows whatever is done to it."""

    batch: Any  # as a loop over the stream would get it
    numbers: Ints  # of its samples, in the whole stream
    rows: Rows  # as planned; a transform may change their keys in the batch
    collated: Sample  # the batch before any `batch_transform`, as a dict of its own
    copies: dict[str, list[bytes | None]]  # the source's small members, by extension


def owners(numbers: Ints, count: int, world_size: int) -> Ints:
    """The rank that does each of some samples, of `count` in all.

    It does not depend on what is stored, since ranks look at that at different moments. Short runs
    are dealt in turn, so that what is left after a restart, or new at the end, is shared evenly.
    """
    run = min(max(count // (RUNS_A_RANK * world_size), 1), LONGEST_RUN)
    return numbers // run % world_size


def batches(stream: ValStream, task: Task, numbers: Ints) -> Generator[Work, None, None]:
    """Some samples of a stream, each with the crop and flip that it has in a whole pass."""
    whole = cursor_of(stream)
    parts = {name: part.also_reading(_copied(part)) for name, part in task.sources.items()}
    selection: Selection | MixedSelection
    if isinstance(stream.source, Mix):
        selection = MixedSelection(stream.source, parts, task.selection.population)
    else:
        selection = parts[""]
    copied = {name for part in parts.values() for name in part.members if name.startswith(COPY)}
    fields = {name: Field(name.removeprefix(COPY), decode=False, optional=True) for name in copied}
    recipe = replace(
        whole.recipe,
        fields={**whole.recipe.fields, **fields},
        batch_transform=None,
    )
    source = _Share(selection, stream, numbers)
    cursor = ValCursor(source, whole.shards, recipe, TopologyFinder(0, 1), resume=False)
    schedule, loop = cursor.schedule(), cursor.loop(None)
    with closing(Runner(Counters())) as runner:
        for step in range(cursor.epoch_length()):
            position, batch = Position(0, Fraction(step)), runner.next_batch(cursor, loop, Settings)
            copies = {name.removeprefix(COPY): batch.pop(name) for name in copied & batch.keys()}
            collated = {**batch, "valid": batch["valid"].clone()}
            job = schedule.job(position)
            if transform := whole.recipe.batch_transform:
                with borrowed_generators():
                    batch = transform_batch(transform, job, batch, whole.recipe)
            yield Work(batch, schedule.planned(position).samples, job.rows, collated, copies)


class _Share(ValSource):
    """Some samples of a selection, as one rank's whole pass."""

    def __init__(
        self, selection: Selection | MixedSelection, stream: ValStream, numbers: Ints
    ) -> None:
        super().__init__(selection, stream.batch_size)
        self._numbers = numbers

    def schedule(self, topology: Topology) -> ValSchedule:
        return _ShareSchedule(self.selection, self.batch_sizes, self._numbers)


class _ShareSchedule(ValSchedule):
    """Its batches have the whole selection's numbers, from which the seeds are drawn."""

    def __init__(
        self, selection: Selection | MixedSelection, batch_sizes: tuple[int, ...], numbers: Ints
    ) -> None:
        super(ValSchedule, self).__init__(selection, Topology(0, 1))
        own = replace(selection.population, shape_of=selection.population.shape_of[numbers])
        batch_sizes = tuple(min(size, len(numbers) + 1) for size in batch_sizes)
        self.plan = ValPlan(own, batch_sizes=batch_sizes, rank=0, world_size=1)
        self._numbers = numbers

    def planned(self, position: Position) -> PlannedBatch:
        planned = super().planned(position)
        return planned._replace(samples=self._numbers[planned.samples])


def _copied(part: Selection) -> dict[str, Choices]:
    """Captions and the like go beside the values, so that training need not open the source."""
    return {
        COPY + extension: (extension,)
        for extension, field in part.manifest.fields.items()
        if not is_picture_data(extension) and (extension != SIZES or ENTRY in part.manifest.head)
        if field.size.mean() <= MAX_COPIED_BYTES
    }
