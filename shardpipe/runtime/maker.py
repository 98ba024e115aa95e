"""Makes batches in one process: reading, decoding and fitting on threads, then the transforms.

A job with no transform and at most one plain image is loaded by column, and any other by row. Both
give the same.

Codecs write straight into a batch's memory, which is used again once the last tensor on it is gone.
The kernel clears every page that it hands out, which costs up to a tenth of decoding into it.
"""

import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import has_torch_function

from shardpipe.codecs.base import Codec
from shardpipe.decode.columns import load_columns, loads_by_column
from shardpipe.decode.draft import BatchResult, Draft, batch_of_columns
from shardpipe.decode.images import ImageJob, common_size
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import load_samples
from shardpipe.geometry import Geometry
from shardpipe.job import UNREAD_BYTES, ColumnRole, Job, Row
from shardpipe.stopwatch import Stage, timed
from shardpipe.storage.reader import Reader
from shardpipe.waiting import ThreadPool, WaitReason

SMALL_BYTES = 1 << 15  # a member that is read sooner than two threads can trade the GIL

_READING = WaitReason("a thread that reads or decodes it", "Check the disk that holds the shards.")

Bytes = NDArray[np.uint8]
Memory = Any  # any writable buffer
Outs = Mapping[str, Bytes]  # a row's memory in the batch, for each column that is decoded in place
Finish = Callable[[], BatchResult]
Fitted = tuple[list[Geometry], Counter[str]]  # of some rows, or none after an error; and `counts`
T = TypeVar("T")


class Executor(Protocol):
    """Whatever makes batches of jobs: a `BatchMaker`, the workers, or a wrapper around those."""

    def start(self, job: Job, draft: Any = None) -> Finish:
        """Begin a job, and return the call that finishes it. With a `draft`, it has its spares."""

    def rest(self) -> None:
        """Let go of what only a pass under way needs."""

    def close(self) -> None:
        """Stop all threads and processes."""


class _ColumnMemory(NamedTuple):
    """The memory of a column that is decoded in place."""

    codec: Codec
    buffer: Bytes  # [row, ...]


class BatchMaker:
    """The executor that does the work, on threads of one process.

    Any number of jobs may be under way. A job's transforms run on the thread that finishes it.
    """

    def __init__(self, recipe: Recipe, reader: Reader, threads: int) -> None:
        self._recipe, self._reader, self._threads = recipe, reader, threads
        self._buffers = BufferPool.private()
        self._decoders = ThreadPool(threads, "decode", _READING)
        self._column_loader = ThreadPool(1, "read", _READING)

    def start(
        self, job: Job, draft: Draft | None = None, buffers: "BufferPool | None" = None
    ) -> Finish:
        """A worker passes `buffers` of shared memory."""
        buffers = buffers or self._buffers
        if not draft and loads_by_column(job, self._recipe):
            return partial(_run_on_cpu, self._start_by_column(job, buffers))
        if not draft and (images := self._images_of(job)):
            return partial(_run_on_cpu, self._start_images(images, buffers))
        return partial(_run_on_cpu, self._start_by_row(job, draft, buffers))

    def rest(self) -> None:
        self._buffers = BufferPool.private()
        self._reader.close()

    def close(self) -> None:
        self._decoders.close()
        self._column_loader.close()
        self._reader.close()

    def _start_by_column(self, job: Job, buffers: "BufferPool") -> Finish:
        load = self._column_loader.submit(
            load_columns, job.rows, self._recipe, self._reader, buffers.allocate, self._divide
        )

        def finish() -> BatchResult:
            if (columns := load.result()) is None:  # to name, or replace, the sample
                return self._start_by_row(job, None, buffers)()
            return batch_of_columns(job, self._recipe, columns)

        return finish

    def _images_of(self, job: Job) -> ImageJob | None:
        """A subclass returns None for a job that must reach its `_load_rows`."""
        return ImageJob.of(job, self._recipe)

    def _start_images(self, images: ImageJob, buffers: "BufferPool") -> Finish:
        recipe, job = self._recipe, images.whole
        shape = len(job.rows), *images.size, 3
        # In its turn, so that a job that only waits in the queue takes no memory.
        memory = self._decoders.submit(lambda: buffers.allocate(math.prod(shape)).reshape(shape))
        fits = [
            self._decoders.submit(self._try_fitting, images, memory, share)
            for share in self._shares(len(job.rows))
        ]
        load = self._column_loader.submit(
            load_columns, images.rest.rows, recipe, self._reader, buffers.allocate, self._divide
        )

        def finish() -> BatchResult:
            rest, shares = load.result(), [fit.result() for fit in fits]
            if rest is None or not all(own for own, _ in shares):
                return self._start_by_row(job, None, buffers)()  # to name, or replace, the sample
            geometries = [geometry for own, _ in shares for geometry in own]
            columns = images.join(recipe, rest, geometries, memory.result())
            counts = sum((own for _, own in shares), Counter[str]())
            return batch_of_columns(job, recipe, columns)._replace(counts=counts)

        return finish

    @timed(Stage.LOADING)
    def _try_fitting(self, images: ImageJob, memory: Future[Bytes], share: slice) -> Fitted:
        try:
            return self._fit(images, share, memory.result()[share])
        except Exception:
            return [], Counter()

    def _fit(self, images: ImageJob, share: slice, out: Bytes) -> Fitted:
        """Fill one thread's share of the images."""
        geometries = images.crop(self._recipe, share)
        images.decode(self._recipe, self._reader, share, geometries, out)
        return geometries, Counter()

    def _divide(self, work: Callable[[slice], T], sizes: Sequence[int]) -> Iterable[T]:
        """Do the work on a column: on this thread if its members are small, or else on all."""
        if self._threads == 1 or sum(sizes) < SMALL_BYTES * len(sizes):
            return [work(slice(None))]
        return self._decoders.map(timed(Stage.LOADING)(work), self._shares(len(sizes)))

    def _shares(self, count: int) -> list[slice]:
        """Each thread's rows."""
        share = -(-count // self._threads)
        return [slice(start, start + share) for start in range(0, count, share)]

    def _row_shares(self, job: Job) -> list[range]:
        numbers = range(len(job.valid))
        return [numbers[share] for share in self._shares(len(numbers))]

    def _start_by_row(self, job: Job, draft: Draft | None, buffers: "BufferPool") -> Finish:
        # In its turn, so that a job that only waits in the queue takes no memory.
        outputs = self._decoders.submit(self._outputs, job, buffers)
        loads = [self._decoders.submit(self._load, job, outputs, n) for n in self._row_shares(job)]

        def finish() -> BatchResult:
            loaded = [row for load in loads for row in load.result()]
            columns = {
                name: codec.view(buffer) for name, (codec, buffer) in outputs.result().items()
            }
            result = self._assemble(job, loaded, draft or Draft(job, self._recipe, columns))
            if unread := sum(job.rows.unread):
                return result._replace(counts={**result.counts, UNREAD_BYTES: unread})
            return result

        return finish

    def _outputs(self, job: Job, buffers: "BufferPool") -> dict[str, _ColumnMemory]:
        """Where the size is known, a codec can write straight to the batch."""
        recipe, codecs = self._recipe, {}
        if job.replaces or not recipe.decode:
            return {}
        for column, (extensions, _) in job.rows.columns.items():
            if column.role is not ColumnRole.VALUE:
                continue
            name = column.name
            own = [recipe.codec(name, extension) for extension in set(extensions) if extension]
            alike = None not in extensions and len(set(map(type, own))) == 1
            if alike and not recipe.collation(name):
                codecs[name] = own[0]
        size, outputs = common_size(job, recipe), {}
        for name, codec in codecs.items():
            if row := codec.buffer_shape(size, job.frames):
                shape = len(job.valid), *row
                outputs[name] = _ColumnMemory(
                    codec, buffers.allocate(math.prod(shape)).reshape(shape)
                )
        return outputs

    @timed(Stage.LOADING)
    def _load(
        self, job: Job, outputs: Future[dict[str, _ColumnMemory]], numbers: range
    ) -> list[Any]:
        columns = outputs.result().items()
        rows = [(job.rows[n], {name: out.buffer[n] for name, out in columns}) for n in numbers]
        return self._load_rows(job, rows)

    def _load_rows(self, job: Job, rows: Sequence[tuple[Row, Outs]]) -> list[Any]:
        """One thread's share of a job. A subclass may return whatever its `_assemble` takes."""
        return load_samples(rows, job.target, self._recipe, self._reader, frames=job.frames)

    def _assemble(self, job: Job, loaded: list[Any], draft: Draft) -> BatchResult:
        return draft.add(job, loaded)


def _run_on_cpu(finish: Finish) -> BatchResult:
    """Call `finish` with the CPU as the default device.

    A default device is a torch function mode, which slows every operation. So ours is set only
    where there is a mode already. Asking for the default device itself would start CUDA.
    """
    if not has_torch_function((None,)):
        return finish()
    with torch.device("cpu"):
        return finish()


class BufferPool:
    """Lends arrays, and takes each one's memory back when its last view is gone.

    Args:
        new: Makes memory of a capacity, or returns None if it will make no more.
        min_bytes: Smaller arrays are left to malloc, as are those for which `new` has no memory.
        most_idle: The most buffers of one capacity that are kept while nobody uses them.
    """

    def __init__(
        self, new: Callable[[int], Memory | None], min_bytes: int, most_idle: int | None = None
    ) -> None:
        self._new, self._min_bytes = new, min_bytes
        self._idle: defaultdict[int, deque[Memory]] = defaultdict(lambda: deque(maxlen=most_idle))
        self._loans: dict[int, weakref.finalize[Any, Bytes]] = {}  # by the id of their memory

    @classmethod
    def private(cls) -> "BufferPool":
        """For batches that stay in this process."""
        return cls(lambda capacity: np.empty(capacity, np.uint8).data, 1 << 20, most_idle=2)

    def allocate(self, size: int) -> Bytes:
        """Any thread may call this."""
        if size < self._min_bytes:
            return np.empty(size, np.uint8)
        capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
        idle = self._idle[capacity]
        try:
            memory = idle.pop()  # with no test first: another thread may take it in between
        except IndexError:
            if (memory := self._new(capacity)) is None:
                return np.empty(size, np.uint8)
        whole = np.frombuffer(memory, np.uint8)  # every view of it keeps it alive
        self._loans[id(memory)] = weakref.finalize(whole, _take_back, memory, idle, self._loans)
        return whole[:size]

    def in_use(self) -> list[tuple[Memory, Bytes]]:
        """Each buffer that is lent, and the array that covers it."""
        loans = filter(None, [loan.peek() for loan in self._loans.copy().values()])
        return [(arguments[0], whole) for whole, _, arguments, _ in loans]

    def retire(self, memory: Memory) -> None:
        """Never lend a buffer that is in use again."""
        self._loans.pop(id(memory)).detach()


def _take_back(memory: Memory, idle: deque[Memory], loans: dict[int, Any]) -> None:
    del loans[id(memory)]
    idle.append(memory)
