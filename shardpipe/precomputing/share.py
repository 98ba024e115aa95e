"""One rank's share of the samples, and the batches of those that are not stored yet."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from shardpipe.arrays import Ints
from shardpipe.decode.recipe import Skip
from shardpipe.decode.replay import describe_visit
from shardpipe.decode.transforms import borrowed_generators, transform_batch
from shardpipe.fields import main_video
from shardpipe.job import RAW_KEY, ColumnRole, ColumnSpec, Job, Rows, Sample
from shardpipe.plan.position import Position
from shardpipe.plan.segment import PlannedBatch
from shardpipe.precomputing.task import Computation
from shardpipe.precomputing.tracking import RowTracker
from shardpipe.runtime.jobs import Counters
from shardpipe.schedule.schedule import Topology, ValSchedule
from shardpipe.schedule.source import ValSource
from shardpipe.selection.catalog import SIZES, crops_any, is_picture_data
from shardpipe.selection.layout import Columns
from shardpipe.selection.samples import BaseSelection, Selection
from shardpipe.stream.base import cursor_of
from shardpipe.stream.runner import run_pass
from shardpipe.stream.val import ValStream

RUNS_A_RANK, LONGEST_RUN = 64, 1024
MAX_COPIED_BYTES = 1 << 16  # a field's mean; larger members are left in the source's shards


class SourceBatch(NamedTuple):
    """One batch, and what must be known of its rows whatever is done to it."""

    batch: Any  # as a loop over the stream would get it
    numbers: Ints  # of its samples, in the whole stream
    rows: Rows  # as planned; a transform may change their keys in the batch
    collated: Sample  # the batch before any `batch_transform`, as a dict of its own
    copies: list[dict[str, bytes] | None]  # each row's small members in the source, by extension
    visits: list[dict[str, Any] | None]  # how each was cropped, if the stream cropped it
    order: list[int]  # the planned row that each row of `batch` is
    causes: dict[int, str]  # why planned rows are left out


def assign_ranks(numbers: Ints, count: int, world_size: int) -> Ints:
    """The rank that does each of some samples, of `count` in all.

    It does not depend on what is stored, since ranks look at that at different moments. Short runs
    are dealt in turn, so that what is left after a restart, or new at the end, is shared evenly.
    """
    run = min(max(count // (RUNS_A_RANK * world_size), 1), LONGEST_RUN)
    return numbers // run % world_size


def load_batches(
    stream: ValStream, task: Computation, numbers: Ints, done: int = 0
) -> Generator[SourceBatch, None, None]:
    """Some samples of a stream, each with the crop and flip that it has in a whole pass.

    The rank has `done` others, which count toward the share that may be skipped.
    """
    cursor, counters = cursor_of(stream), _Causes(rows=done)
    recipe, source = cursor.recipe, _RankSamples(task.selection, stream, numbers)
    crops = recipe.decode and (stream.fields is None or crops_any(recipe.fields))
    with closing(run_pass(cursor, source, replace(recipe, batch_transform=None), counters)) as made:
        for step, batch in enumerate(made):
            position, schedule = Position(0, Fraction(step)), source.only_schedule
            copies = batch.pop(RAW_KEY, [None] * len(batch["valid"]))
            collated, job = dict(batch), schedule.job(position)
            causes, order = counters.causes(job, batch["valid"]), list(range(len(job.rows)))
            visits: list[dict[str, Any] | None] = [None] * len(order)
            if crops and task.reads_image:
                times = batch.get(f"{main_video(recipe.fields)}_times", visits)
                visits = [describe_visit(job, job.rows[n], recipe, times[n]) for n in order]
            if transform := recipe.batch_transform:
                tracker = RowTracker(batch)
                with borrowed_generators():
                    batch = transform_batch(transform, job, batch, recipe)
                order = tracker.follow(batch, causes)
                causes = tracker.left_out(batch, order) | causes
            samples = schedule.planned(position).samples
            yield SourceBatch(batch, samples, job.rows, collated, copies, visits, order, causes)


class _Causes(Counters):
    """Notes why rows of the latest batch are not valid."""

    def add_rejected(self, job: Job, numbers: Sequence[int]) -> None:
        super().add_rejected(job, numbers)
        self._rejected = numbers

    def add_failures(self, failures: list[str], skip: Skip | None) -> None:
        super().add_failures(failures, skip)
        self._failures = failures

    def causes(self, job: Job, valid: Any) -> dict[int, str]:
        causes = dict.fromkeys(self._rejected, 'the transform set "valid" to False')
        failed = [row for row, flag in enumerate(valid.tolist()) if not flag and row not in causes]
        for row, line in zip(failed, self._failures, strict=True):
            causes[row] = line.rpartition(f'sample "{job.rows.keys[row]}": ')[2].removesuffix(".")
        return causes


class _RankSamples(ValSource):
    """Some samples of a selection, as one rank's whole pass."""

    def __init__(self, selection: BaseSelection, stream: ValStream, numbers: Ints) -> None:
        super().__init__(selection, stream.batch_size)
        self.only_schedule = _ShareSchedule(selection, self.batch_sizes, numbers)

    def schedule(self, topology: Topology) -> ValSchedule:
        return self.only_schedule


class _ShareSchedule(ValSchedule):
    """Its batches have the whole selection's numbers, from which the seeds are drawn."""

    def __init__(
        self, selection: BaseSelection, batch_sizes: tuple[int, ...], numbers: Ints
    ) -> None:
        own = replace(selection.population, shape_of=selection.population.shape_of[numbers])
        super().__init__(selection, Topology(0, 1), batch_sizes, own)
        self._numbers = numbers
        self._copied = {part: _copied_columns(part) for part in selection.parts}

    def rows(self, numbers: Ints, seeds: list[int]) -> Rows:
        return self.selection.rows(numbers, seeds, self._copied)

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        """Values are matched to samples by their rows, so none may go from a pack."""
        job = super().job(position, spares)
        return job._replace(packing=job.packing and job.packing._replace(keeps_rows=True))

    def planned(self, position: Position) -> PlannedBatch:
        planned = super().planned(position)
        return planned._replace(samples=self._numbers[planned.samples])


def _copied_columns(part: Selection) -> Columns:
    """Captions and the like go beside the values, so that training need not open the source."""
    return {
        ColumnSpec(extension, ColumnRole.RAW): (extension,)
        for extension, field in part.manifest.fields.items()
        if not is_picture_data(extension) and (extension != SIZES or part.catalog.values)
        if (extension == SIZES if field.held else field.size.mean() <= MAX_COPIED_BYTES)
    }
