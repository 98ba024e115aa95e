"""Makes batches: reading, decoding and fitting on threads, then transforms on the caller's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.decode.collate import collate
from shardpipe.decode.fields import FIT_RECORD, GEOMETRY_KEYS
from shardpipe.decode.fit import fit_picture
from shardpipe.decode.geometry import Geometry, from_the_start, geometry_of
from shardpipe.decode.job import Job, Made, Recipe, Row, Sample
from shardpipe.decode.masks import fit_mask
from shardpipe.decode.pixels import Pixels
from shardpipe.decode.seeding import borrowed_generators, seed_generators
from shardpipe.decode.values import as_tensor, decode_value
from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.names import kind_of
from shardpipe.manifest.probe import unzipped
from shardpipe.plan.draws import derive
from shardpipe.storage.reader import Reader

Allocate = Callable[[int], NDArray[np.uint8]]
Canvases = dict[str, NDArray[np.uint8]]  # [row, height, width, 3] for each picture of a sample


class _Failed(Exception):
    """One sample cannot be made. The others may be sound."""


class Maker:
    """Any number of jobs may be under way. Each is finished by calling what `start` returned."""

    def __init__(self, recipe: Recipe, reader: Reader, threads: int) -> None:
        self.recipe = recipe
        self._reader = reader
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "shardpipe-decode")

    def start(self, job: Job, allocate: Allocate | None = None) -> Callable[[], Made]:
        canvases = self._canvases(job, allocate or (lambda size: np.empty(size, np.uint8)))
        count = len(job.valid)
        share = -(-count // self._threads)
        futures = [
            self._pool.submit(self._load_all, job, canvases, range(count)[start : start + share])
            for start in range(0, count, share)
        ]
        return lambda: self._finish(job, canvases, [s for done in futures for s in done.result()])

    def rest(self) -> None:
        """Let go of what only a pass under way needs."""
        self._reader.close()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._reader.close()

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

    def _load_all(self, job: Job, canvases: Canvases, numbers: range) -> list[Sample | _Failed]:
        return [
            self._load(job, job.rows[i], {name: canvas[i] for name, canvas in canvases.items()})
            for i in numbers
        ]

    def _load(self, job: Job, row: Row, places: Mapping[str, Pixels]) -> Sample | _Failed:
        sample: Sample = {"__key__": row.key, "__url__": row.url}
        if row.source is not None:
            sample["source"] = row.source
        recipe, geometry = self.recipe, None
        if row.size:
            target = job.target or row.size
            geometry = geometry_of(row.size, target, recipe.crop, row.seed, recipe.flip)
            sample |= _described(geometry, recipe.flip)
        for name, member in row.members.items():
            hidden = name == FIT_RECORD and recipe.decode and geometry
            if member is None:
                if not hidden:
                    sample[name] = None
                continue
            extension, source = member
            try:
                data = source if isinstance(source, bytes) else self._reader.read(source)
                value = self._decode(name, extension, data, job, geometry, places.get(name))
                if hidden and geometry:
                    sample |= _described(from_the_start(geometry, value), recipe.flip)
                else:
                    sample[name] = value
            except (ShardpipeError, MemoryError):  # not this sample's fault
                raise
            except Exception as error:
                return _Failed(f".{extension}: {str(error) or type(error).__name__}")
        return sample

    def _decode(
        self,
        name: str,
        extension: str,
        data: bytes,
        job: Job,
        geometry: Geometry | None,
        place: Pixels | None,
    ) -> Any:
        if not self.recipe.decode:
            return data
        data, kind = unzipped(extension, data), kind_of(extension)
        fitting = geometry if job.target else None  # with no buckets, each keeps its own size
        mirror = geometry and geometry.flipped and not fitting
        if name in self.recipe.masks:
            values = fit_mask(kind, data, fitting)
            return as_tensor(values[..., ::-1] if mirror else values)
        if kind != "picture":
            return decode_value(kind, data)
        pixels = fit_picture(data, fitting, self.recipe.decode.background)
        if mirror:
            pixels = pixels[:, ::-1]
        if place is None:
            place = np.empty(pixels.shape, np.uint8)
        place[...] = pixels
        return torch.from_numpy(place.transpose(2, 0, 1))

    def _finish(self, job: Job, canvases: Canvases, loaded: list[Sample | _Failed]) -> Made:
        count, recipe = len(job.valid), self.recipe
        placed = {name: [isinstance(s, dict) and s[name] for s in loaded] for name in canvases}
        spares = (self._load(job, row, {}) for row in job.rows[count:])
        with borrowed_generators() if recipe.transform or recipe.batch_transform else nullcontext():
            rows: list[Row] = []
            samples: list[Sample] = []
            valid, failures = list(job.valid), []
            for i, (row, outcome) in enumerate(self._transformed(job, chain(loaded, spares))):
                if isinstance(outcome, _Failed):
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
        self, job: Job, loaded: Iterable[Sample | _Failed]
    ) -> Iterator[tuple[Row, Sample | _Failed]]:
        transform = self.recipe.transform
        for row, sample in zip(job.rows, loaded, strict=True):
            if transform and not isinstance(sample, _Failed):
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


def _described(geometry: Geometry, flip: bool) -> Sample:
    sizes = geometry.original, geometry.target, geometry.top_left
    flipped = {"flipped": geometry.flipped} if flip else {}
    return dict(zip(GEOMETRY_KEYS, sizes, strict=True)) | flipped


def _apply(transform: Callable[[Sample], Sample], row: Row, sample: Sample) -> Sample | _Failed:
    sample |= {k: torch.from_numpy(np.array(sample[k])) for k in GEOMETRY_KEYS if k in sample}
    seed_generators(row.seed)
    try:
        result = transform(sample)
    except MemoryError:
        raise
    except Exception as error:
        failed = _Failed(f"transform raised {error!r}")
        failed.__cause__ = error
        return failed
    if not isinstance(result, Mapping):
        raise ShardpipeError(f"transform must return the sample's dict, not {type(result)}.")
    return dict(result)


def _is_picture(row: Row, name: str) -> bool:
    member = row.members.get(name)
    return member is not None and kind_of(member[0]) == "picture"
