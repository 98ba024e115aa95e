"""Makes batches: reading, decoding and fitting on threads, then transforms on the caller's."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import compress
from typing import NamedTuple

from shardpipe.codecs.base import Codec
from shardpipe.codecs.table import is_clip, is_spatial
from shardpipe.decode.draft import BatchResult, Draft, undecoded_batch
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed, load_sample
from shardpipe.job import Job, Row, Rows, Sample
from shardpipe.pixelcache.rows import Gone, Loaded, Outs, PixelCache
from shardpipe.runtime.buffers import BufferPool, Bytes
from shardpipe.runtime.transfer import on_cpu
from shardpipe.selection.layout import MATCH
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extents
from shardpipe.waiting import Threads, WaitReason

SMALL_BYTES = 1 << 15  # a sample that is read sooner than two threads can trade the GIL

_READING = WaitReason("a thread that reads or decodes it", "Check the disk that holds the shards.")

Finish = Callable[[], BatchResult]


class _Output(NamedTuple):
    """The memory of a column that is decoded in place."""

    codec: Codec
    buffer: Bytes  # [row, ...]


class BatchMaker:
    """The threads of one process that make batches.

    Any number of jobs may be under way. Each is finished by calling what `start` returned.
    """

    def __init__(
        self, recipe: Recipe, reader: Reader, threads: int, pixels: PixelCache | None = None
    ) -> None:
        self._recipe, self._reader, self._threads = recipe, reader, threads
        self._pixels, self._buffers = pixels, BufferPool.private()
        self._decoders = Threads(threads, "shardpipe-decode", _READING)
        self._bulk_reader = Threads(1, "shardpipe-read", _READING)

    def start(
        self, job: Job, draft: Draft | None = None, buffers: BufferPool | None = None
    ) -> Finish:
        """With a `draft`, the job has spares for it."""
        drops_rows = self._recipe.valid_only and not all(job.valid)
        if draft or drops_rows or not self._only_reads(job.rows):
            return partial(on_cpu, self._start_by_row(job, draft, buffers or self._buffers))
        read = self._bulk_reader.submit(self._read_columns, job.rows)
        return partial(on_cpu, partial(self._finish_columns, job, read))

    def rest(self) -> None:
        """Let go of what only a pass under way needs."""
        self._buffers = BufferPool.private()
        self._reader.close()

    def close(self) -> None:
        self._decoders.close()
        self._bulk_reader.close()
        self._reader.close()

    def _only_reads(self, rows: Rows) -> bool:
        """Whether there is nothing to do to a sample but read a few bytes."""
        if self._recipe.decode or self._recipe.transform or any(rows.sizes):
            return False
        whole = all(None not in column.extensions for column in rows.columns.values())
        return whole and rows.stored_bytes() < SMALL_BYTES * len(rows)

    def _read_columns(self, rows: Rows) -> dict[str, list[bytes] | None]:
        return {
            name: self._reader.read_all(contents) if isinstance(contents, Extents) else contents
            for name, (_, contents) in rows.columns.items()
        }

    def _finish_columns(self, job: Job, read: Future[dict[str, list[bytes] | None]]) -> BatchResult:
        columns = read.result()
        if any(column is None for column in columns.values()):  # to name, or replace, the sample
            return self._start_by_row(job, None, self._buffers)()
        return undecoded_batch(job, self._recipe, columns)

    def _start_by_row(self, job: Job, draft: Draft | None, buffers: BufferPool) -> Finish:
        # In its turn, so that a job that only waits in the queue takes no memory.
        outputs = self._decoders.submit(self._outputs, job, buffers)
        count = len(job.rows)
        share = -(-count // self._threads)
        loads = [
            self._decoders.submit(self._load, job, outputs, range(count)[start : start + share])
            for start in range(0, count, share)
        ]

        def finish() -> BatchResult:
            loaded = [row for load in loads for row in load.result()]
            samples = [row.sample for row in loaded if not isinstance(row.sample, Gone)]
            if len(samples) < count:
                return BatchResult(Gone())
            columns = {
                name: codec.view(buffer) for name, (codec, buffer) in outputs.result().items()
            }
            result = (draft or Draft(job, self._recipe, columns)).add(job, samples)
            valid = list(compress(loaded, job.valid))
            hits, misses = sum(row.hits for row in valid), sum(row.misses for row in valid)
            return result._replace(cache_hits=hits, cache_misses=misses)

        return finish

    def _outputs(self, job: Job, buffers: BufferPool) -> dict[str, _Output]:
        """Where the size is known, a codec can write straight to the batch."""
        recipe, codecs = self._recipe, {}
        if job.replaces or not recipe.decode:
            return {}
        for name, (extensions, _) in job.rows.columns.items():
            own = [recipe.codec(name, extension) for extension in set(extensions) if extension]
            alike = None not in extensions and len(set(map(type, own))) == 1
            if alike and MATCH not in name and not recipe.collation(name):
                codecs[name] = own[0]
        size, sizes = job.target, set(job.rows.sizes)
        if not size and len(sizes) == 1 and self._spatial_columns(job.rows) == 1:
            size = sizes.pop()  # only the main picture's own size is known
        outputs = {}
        for name, codec in codecs.items():
            if row := codec.buffer_shape(size, job.frames):
                shape = len(job.rows), *row
                outputs[name] = _Output(codec, buffers.allocate(math.prod(shape)).reshape(shape))
        return outputs

    @staticmethod
    def _spatial_columns(rows: Rows) -> int:
        extensions = (set(column.extensions) for column in rows.columns.values())
        return sum(any(e and (is_spatial(e) or is_clip(e)) for e in own) for own in extensions)

    def _load(self, job: Job, outputs: Future[dict[str, _Output]], numbers: range) -> list[Loaded]:
        recipe, reader, columns = self._recipe, self._reader, outputs.result().items()
        rows = [(job.rows[n], {name: out.buffer[n] for name, out in columns}) for n in numbers]

        def load(row: Row, outs: Outs) -> Sample | Failed:
            return load_sample(row, job.target, outs, recipe, reader, frames=job.frames)

        if self._pixels:
            return list(self._pixels.load(rows, job.target, reader, load))
        return [Loaded(load(row, outs)) for row, outs in rows]
