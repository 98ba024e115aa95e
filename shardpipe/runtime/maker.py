"""Makes batches: reading, decoding and fitting on threads, then transforms on the caller's."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.codecs.picture.pixels import Pixels
from shardpipe.decode.collate import collate
from shardpipe.decode.device import on_cpu
from shardpipe.decode.samples import Failed, load_sample
from shardpipe.decode.seeding import borrowed_generators
from shardpipe.decode.transforms import transform_batch, transform_sample
from shardpipe.errors import ShardpipeError, describe
from shardpipe.formats.names import kind_of
from shardpipe.runtime.buffers import Buffers
from shardpipe.schedule.job import BatchResult, Job, Recipe, Row, Sample
from shardpipe.schedule.rows import Table, stored_bytes
from shardpipe.storage.reader import Reader
from shardpipe.waiting import Threads, WaitReason

SMALL_BYTES = 1 << 15  # a sample that is read sooner than two threads can trade the GIL

_READING = WaitReason("a thread that reads or decodes it", "Check the disk that holds the shards.")

Allocate = Callable[[int], NDArray[np.uint8]]
Canvases = dict[str, NDArray[np.uint8]]  # [row, height, width, 3] for each picture of a sample


@dataclass
class _Draft:
    """A batch before it is collated. It waits here while spares for its failures are sent."""

    job: Job
    canvases: Canvases
    rows: list[Row]
    valid: list[bool]
    samples: dict[int, Sample] = field(default_factory=dict)  # the sound ones, by row
    rejected: list[int] = field(default_factory=list)


class BatchMaker:
    """Any number of jobs may be under way. Each is finished by calling what `start` returned."""

    def __init__(self, recipe: Recipe, reader: Reader, threads: int) -> None:
        self.recipe = recipe
        self._reader = reader
        self._threads = threads
        self._buffers = Buffers()
        self._pool = Threads(threads, "shardpipe-decode", _READING)
        self._lone = Threads(1, "shardpipe-read", _READING)
        self._drafts: dict[int, _Draft] = {}  # by job number

    def start(self, job: Job, allocate: Allocate | None = None) -> Callable[[], BatchResult]:
        if job.replaces or not (isinstance(job.rows, Table) and self._is_light(job.rows)):
            return partial(on_cpu, self._start_by_row(job, allocate))
        read = self._lone.submit(self._read_columns, job.rows)
        return partial(on_cpu, lambda: self._finish_columns(job, read.result()))

    def discard(self, job: Job) -> None:
        """Forget a batch for whose failures there are no spares."""
        del self._drafts[job.number]

    def rest(self) -> None:
        """Let go of what only a pass under way needs."""
        self._buffers = Buffers()
        self._reader.close()

    def close(self) -> None:
        self._pool.close()
        self._lone.close()
        self._reader.close()

    def _is_light(self, table: Table) -> bool:
        """Whether there is nothing to do to a sample but read a few bytes."""
        if self.recipe.decode or self.recipe.transform or any(table.sizes):
            return False
        whole = all(None not in column.extensions for column in table.columns.values())
        return whole and stored_bytes(table) < SMALL_BYTES * len(table)

    def _read_columns(self, table: Table) -> Sample:
        read = {name: self._reader.read_all(c.extents) for name, c in table.columns.items()}
        return {"__key__": table.keys, "__url__": table.urls, "valid": True, **read}

    def _finish_columns(self, job: Job, batch: Sample) -> BatchResult:
        if any(column is None for column in batch.values()):  # to name, or replace, the sample
            return self._start_by_row(job, None)()
        batch["valid"] = torch.from_numpy(np.array(job.valid))
        with borrowed_generators() if self.recipe.batch_transform else nullcontext():
            return BatchResult(self._batch_transformed(batch, job))

    def _start_by_row(self, job: Job, allocate: Allocate | None) -> Callable[[], BatchResult]:
        # In its turn, so that a job that only waits in the queue takes no memory.
        canvases = self._pool.submit(self._canvases, job, allocate or self._buffers.allocate)
        count = len(job.rows)
        share = -(-count // self._threads)
        futures = [
            self._pool.submit(self._load_all, job, canvases, range(count)[start : start + share])
            for start in range(0, count, share)
        ]
        loaded = (sample for done in futures for sample in done.result())
        return lambda: self._finish(job, canvases.result(), list(loaded))

    def _canvases(self, job: Job, allocate: Allocate) -> Canvases:
        """Where the size is known, pictures go straight to their place in the batch."""
        rows = job.rows
        sizes = {job.target or row.size for row in rows}
        if job.replaces or not self.recipe.decode or len(sizes) > 1 or not (size := sizes.pop()):
            return {}
        shape = (len(rows), *size, 3)
        names = [name for name in rows[0].members if name not in self.recipe.masks]
        names = [name for name in names if all(_is_picture(row, name) for row in rows)]
        if not job.target and len(names) > 1:  # only the main picture's size is known
            return {}
        return {name: allocate(math.prod(shape)).reshape(shape) for name in names}

    def _load_all(self, job: Job, ready: Future[Canvases], numbers: range) -> list[Sample | Failed]:
        canvases = ready.result()
        places = ({name: canvas[i] for name, canvas in canvases.items()} for i in numbers)
        return list(map(partial(self._load, job), job.rows[numbers.start : numbers.stop], places))

    def _load(self, job: Job, row: Row, places: Mapping[str, Pixels]) -> Sample | Failed:
        return load_sample(row, job.target, places, self.recipe, self._reader)

    def _finish(self, job: Job, canvases: Canvases, loaded: list[Sample | Failed]) -> BatchResult:
        if job.replaces:
            draft = self._drafts.pop(job.number)
        else:
            draft = _Draft(job, canvases, list(job.rows), list(job.valid))
        recipe, failures = self.recipe, {}
        with borrowed_generators() if recipe.transform or recipe.batch_transform else nullcontext():
            numbers = job.replaces or range(len(loaded))
            for number, row, sample in zip(numbers, job.rows, loaded, strict=True):
                if recipe.transform and not isinstance(sample, Failed):
                    sample = transform_sample(recipe.transform, row, sample)
                if isinstance(sample, Failed):
                    failures[number] = self._failure(row, sample, draft.valid[number])
                    draft.valid[number] = False
                    continue
                draft.rows[number], draft.samples[number] = row, sample
                if not sample.pop("valid", True) and draft.valid[number]:
                    draft.valid[number] = False
                    draft.rejected.append(number)
            if failures:
                self._drafts[job.number] = draft
                return BatchResult(None, failures)
            batch = self._batch_transformed(self._collated(draft), draft.job)
            return BatchResult(batch, rejected=draft.rejected)

    def _failure(self, row: Row, failed: Failed, valid: bool) -> str:
        """A filler that fails is always replaced. Its sample is reported where it is valid."""
        failure = describe(row.url, row.key, f"{str(failed).rstrip('.')}.")
        if valid and not self.recipe.skip:
            way_out = 'Pass on_error="skip" to go on without it.'
            raise ShardpipeError(f"{failure} {way_out}") from failed.__cause__
        return failure

    def _collated(self, draft: _Draft) -> Sample:
        samples = [draft.samples[number] for number in range(len(draft.rows))]
        stacked = {}
        for name, canvas in draft.canvases.items():
            whole = torch.from_numpy(canvas.transpose(0, 3, 1, 2))
            if _are_rows_of(whole, [sample.get(name) for sample in samples]):
                stacked[name] = whole
        return collate(draft.rows, samples, draft.valid, stacked)

    def _batch_transformed(self, batch: Sample, job: Job) -> Any:
        transform = self.recipe.batch_transform
        return transform_batch(transform, job, batch) if transform else batch


def _are_rows_of(whole: torch.Tensor, values: list[Any]) -> bool:
    """A transform may have replaced a picture, or changed its shape or strides in place."""
    start, step = whole.data_ptr(), whole.stride(0)
    layout = whole.dtype, whole.shape[1:], whole.stride()[1:]
    return all(
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and value.data_ptr() == start + number * step
        and (value.dtype, value.shape, value.stride()) == layout
        for number, value in enumerate(values)
    )


def _is_picture(row: Row, name: str) -> bool:
    member = row.members.get(name)
    return member is not None and kind_of(member[0]) == "picture"
