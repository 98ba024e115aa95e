"""Makes batches: reading, decoding and fitting on threads, then transforms on the caller's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.decode.buffers import Buffers
from shardpipe.decode.collate import collate
from shardpipe.decode.device import on_cpu
from shardpipe.decode.fields import GEOMETRY_KEYS
from shardpipe.decode.job import Job, Made, Recipe, Row, Sample
from shardpipe.decode.pixels import Pixels
from shardpipe.decode.samples import Failed, load_sample
from shardpipe.decode.seeding import borrowed_generators, seed_generators
from shardpipe.decode.table import Table, stored_bytes
from shardpipe.decode.waiting import Holdup, Threads
from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.names import kind_of
from shardpipe.plan.draws import derive
from shardpipe.storage.reader import Reader

SMALL_BYTES = 1 << 15  # a sample that is read sooner than two threads can trade the GIL

_READING = Holdup("a thread that reads or decodes it", "Check the disk that holds the shards.")

Allocate = Callable[[int], NDArray[np.uint8]]
Canvases = dict[str, NDArray[np.uint8]]  # [row, height, width, 3] for each picture of a sample


class Maker:
    """Any number of jobs may be under way. Each is finished by calling what `start` returned."""

    def __init__(self, recipe: Recipe, reader: Reader, threads: int) -> None:
        self.recipe = recipe
        self._reader = reader
        self._threads = threads
        self._buffers = Buffers()
        self._pool = Threads(threads, "shardpipe-decode", _READING)
        self._lone = Threads(1, "shardpipe-read", _READING)

    def start(self, job: Job, allocate: Allocate | None = None) -> Callable[[], Made]:
        if not (isinstance(job.rows, Table) and self._is_light(job.rows, len(job.valid))):
            return partial(on_cpu, self._start_by_row(job, allocate))
        read = self._lone.submit(self._read_columns, job.rows)
        return partial(on_cpu, lambda: self._finish_columns(job, read.result()))

    def rest(self) -> None:
        """Let go of what only a pass under way needs."""
        self._buffers = Buffers()
        self._reader.close()

    def close(self) -> None:
        self._pool.close()
        self._lone.close()
        self._reader.close()

    def _is_light(self, table: Table, count: int) -> bool:
        """Whether there is nothing to do to a sample but read a few bytes."""
        if self.recipe.decode or self.recipe.transform or any(table.sizes) or len(table) > count:
            return False
        whole = all(None not in column.extensions for column in table.columns.values())
        return whole and stored_bytes(table) < SMALL_BYTES * count

    def _read_columns(self, table: Table) -> Sample:
        read = {name: self._reader.read_all(c.extents) for name, c in table.columns.items()}
        return {"__key__": table.keys, "__url__": table.urls, "valid": True, **read}

    def _finish_columns(self, job: Job, batch: Sample) -> Made:
        if any(column is None for column in batch.values()):  # to name, or replace, the sample
            return self._start_by_row(job, None)()
        batch["valid"] = torch.from_numpy(np.array(job.valid))
        with borrowed_generators() if self.recipe.batch_transform else nullcontext():
            return Made(self._batch_transformed(batch, job), [])

    def _start_by_row(self, job: Job, allocate: Allocate | None) -> Callable[[], Made]:
        # In its turn, so that a job that only waits in the queue takes no memory.
        canvases = self._pool.submit(self._canvases, job, allocate or self._buffers.allocate)
        count = len(job.valid)
        share = -(-count // self._threads)
        futures = [
            self._pool.submit(self._load_all, job, canvases, range(count)[start : start + share])
            for start in range(0, count, share)
        ]
        loaded = (sample for done in futures for sample in done.result())
        return lambda: self._finish(job, canvases.result(), list(loaded))

    def _canvases(self, job: Job, allocate: Allocate) -> Canvases:
        """Where the size is known, pictures go straight to their place in the batch."""
        rows = job.rows[: len(job.valid)]
        sizes = {job.target or row.size for row in rows}
        if not self.recipe.decode or len(sizes) > 1 or not (size := sizes.pop()):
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

    def _finish(self, job: Job, canvases: Canvases, loaded: list[Sample | Failed]) -> Made:
        count, recipe = len(job.valid), self.recipe
        placed = {name: [isinstance(s, dict) and s[name] for s in loaded] for name in canvases}
        spares = (self._lone.submit(self._load, job, row, {}).result() for row in job.rows[count:])
        with borrowed_generators() if recipe.transform or recipe.batch_transform else nullcontext():
            rows: list[Row] = []
            samples: list[Sample] = []
            valid, failures = list(job.valid), []
            for i, (row, outcome) in enumerate(self._transformed(job, chain(loaded, spares))):
                if isinstance(outcome, Failed):
                    failure = describe(row.url, row.key, f"{str(outcome).rstrip('.')}.")
                    if not recipe.skip:
                        way_out = 'Pass on_error="skip" to go on without it.'
                        raise ShardpipeError(f"{failure} {way_out}") from outcome.__cause__
                    if i < count and valid[i]:
                        valid[i] = False
                        failures.append(failure)
                    continue
                # A sound sample takes its own row, and the rows of the failures just before it.
                copies = min(i + 1, count) - len(rows)
                rows += [row] * copies
                samples += [outcome] * copies
                if len(rows) == count:
                    break
            else:
                return Made(None, failures or [failure], complete=False)

            stacked = {
                name: torch.from_numpy(canvas.transpose(0, 3, 1, 2))
                for name, canvas in canvases.items()
                if all(s.get(name) is view for s, view in zip(samples, placed[name], strict=True))
            }
            return Made(
                self._batch_transformed(collate(rows, samples, valid, stacked), job), failures
            )

    def _transformed(
        self, job: Job, loaded: Iterable[Sample | Failed]
    ) -> Iterator[tuple[Row, Sample | Failed]]:
        transform = self.recipe.transform
        for row, sample in zip(job.rows, loaded, strict=True):
            if transform and not isinstance(sample, Failed):
                sample = _apply(transform, row, sample)
            yield row, sample

    def _batch_transformed(self, batch: Sample, job: Job) -> Any:
        if not self.recipe.batch_transform:
            return batch
        first = job.rows[0]
        seed_generators(derive("batch", first.seed))
        try:
            return self.recipe.batch_transform(batch)
        except Exception as error:
            cause = f"batch_transform raised {error!r} on the batch that starts here."
            raise ShardpipeError(describe(first.url, first.key, cause)) from error


def _apply(transform: Callable[[Sample], Sample], row: Row, sample: Sample) -> Sample | Failed:
    sample |= {k: torch.from_numpy(np.array(sample[k])) for k in GEOMETRY_KEYS if k in sample}
    seed_generators(row.seed)
    try:
        result = transform(sample)
    except MemoryError:
        raise
    except Exception as error:
        failed = Failed(f"transform raised {error!r}")
        failed.__cause__ = error
        return failed
    if not isinstance(result, Mapping):
        raise ShardpipeError(f"transform must return the sample's dict, not {type(result)}.")
    return dict(result)


def _is_picture(row: Row, name: str) -> bool:
    member = row.members.get(name)
    return member is not None and kind_of(member[0]) == "picture"
