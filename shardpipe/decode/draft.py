"""A batch in the making. This is the part of the work that keeps to one thread, in row order."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from shardpipe.decode.collate import collate, collate_columns, own_columns
from shardpipe.decode.columns import Columns
from shardpipe.decode.packed import PackedRows, add_packing_keys, transform_packed
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed
from shardpipe.decode.transforms import borrowed_generators, transform_batch, transform_sample
from shardpipe.errors import ShardpipeError, describe
from shardpipe.job import ColumnRole, Job, Row, Sample
from shardpipe.stopwatch import Stage, timed


class BatchResult(NamedTuple):
    """A finished batch or, if rows have failed, the draft that waits for their spares."""

    batch: Any
    rejected: Sequence[int] = ()  # the valid rows whose flag the transform cleared
    failures: Mapping[int, str] = {}  # by row: a line that names the sample and the cause
    draft: Any = None  # to be given back with the spares
    counts: Mapping[str, int] = {}  # further statistics of the valid rows, by name


class Draft:
    """The good rows of a batch so far.

    `columns` are the fields that were decoded straight into one array, by name.
    """

    def __init__(self, job: Job, recipe: Recipe, columns: Mapping[str, NDArray[Any]]) -> None:
        self._job, self._recipe, self._columns = job, recipe, columns
        self._rows, self._valid = job.rows[: len(job.valid)], list(job.valid)
        self._samples: dict[int, Sample] = {}  # by row
        self._rejected: list[int] = []
        self._packed = job.packing and PackedRows(job.packing)

    def add(self, job: Job, loaded: Sequence[Sample | Failed]) -> BatchResult:
        """Take the samples of the batch's own job, or of a later one with spares."""
        failures = {}
        numbers = job.replaces or range(len(loaded))
        if self._packed and job.packing:
            self._packed.note(numbers, job.packing.lengths)
        with _generators_for(self._recipe):
            for number, row, sample in zip(numbers, job.rows[: len(loaded)], loaded, strict=True):
                if not isinstance(sample, Failed):
                    sample = self._transform(number, row, sample)
                if isinstance(sample, Failed):
                    failures[number] = self._fail(number, row, sample)
                else:
                    self._keep(number, row, sample)
            if failures:
                return BatchResult(None, failures=failures, draft=self)
            batch = transform_batch(
                self._recipe.batch_transform, self._job, self._collated(), self._recipe
            )
        return BatchResult(batch, self._rejected)

    def _transform(self, number: int, row: Row, sample: Sample) -> Sample | Failed:
        if self._packed:
            return transform_packed(self._recipe, row, sample, self._packed.lengths[number])
        return transform_sample(self._recipe, row, sample)

    def _keep(self, number: int, row: Row, sample: Sample) -> None:
        self._rows[number], self._samples[number] = row, sample
        if not sample.pop("valid", True) and self._valid[number]:
            self._valid[number] = False
            self._rejected.append(number)

    def _fail(self, number: int, row: Row, failed: Failed) -> str:
        """A padding row that fails is always replaced. Its sample is reported where it is valid."""
        failure = describe(row.url, row.key, f"{str(failed).rstrip('.')}.")
        if self._valid[number] and not self._recipe.skip:
            way_out = 'Pass on_error="skip" to go on without it.'
            raise ShardpipeError(f"{failure} {way_out}") from failed.__cause__
        self._valid[number] = False
        return failure

    @timed(Stage.COPYING)
    def _collated(self) -> Sample:
        rows, valid, columns = self._rows, self._valid, self._columns
        kept = self._packed.that_fit() if self._packed else range(len(rows))
        if self._recipe.valid_only and any(valid):
            kept = [number for number in kept if valid[number]]
        samples = [self._samples[number] for number in kept]
        if len(kept) < len(rows):
            rows, valid, columns = [rows[n] for n in kept], [valid[n] for n in kept], {}
        in_place = {}
        for name, column in columns.items():
            whole = torch.from_numpy(column)
            if _are_rows_of(whole, [sample.get(name) for sample in samples]):
                in_place[name] = whole
        batch = collate(rows, samples, valid, in_place, self._recipe, self._job.edge)
        return add_packing_keys(batch, self._packed.of_rows(kept)) if self._packed else batch


def batch_of_columns(job: Job, recipe: Recipe, columns: Columns) -> BatchResult:
    """The batch of a job that was loaded by column, and so has no row that failed."""
    with _generators_for(recipe):
        batch = _collate_job(job, recipe, columns)
        return BatchResult(transform_batch(recipe.batch_transform, job, batch, recipe))


@timed(Stage.COPYING)
def _collate_job(job: Job, recipe: Recipe, columns: Columns) -> Sample:
    rows = job.rows
    first = {
        spec.name: members.extensions[0]
        for spec, members in rows.columns.items()
        if spec.role is ColumnRole.VALUE
    }
    batch = own_columns(rows.keys, rows.urls, job.valid)
    batch |= collate_columns(rows, columns.values, columns.stacked, first, recipe, job.edge)
    return add_packing_keys(batch, job.packing) if job.packing else batch


def _generators_for(recipe: Recipe) -> AbstractContextManager[None]:
    return borrowed_generators() if recipe.transform or recipe.batch_transform else nullcontext()


def _are_rows_of(whole: torch.Tensor, values: list[Any]) -> bool:
    """A transform may have replaced a picture, or changed its shape or strides in place."""
    start, step = whole.data_ptr(), whole.stride(0) * whole.element_size()
    layout = whole.dtype, whole.shape[1:], whole.stride()[1:]
    return all(
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and value.data_ptr() == start + number * step
        and (value.dtype, value.shape, value.stride()) == layout
        for number, value in enumerate(values)
    )
