"""A stream run ahead of its consumer, counting what it hands over."""

import copy
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.job import UNREAD_BYTES
from shardpipe.runtime.executors import RunSettings, parse_device
from shardpipe.runtime.jobs import Counters
from shardpipe.stream.base import cursor_of
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.defaults import DefaultWorkers, RunPolicy
from shardpipe.stream.parts import extra_statistics
from shardpipe.stream.runner import Adapt, Runner
from shardpipe.stream.stats import Stats, advise, stage_seconds
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

MAX_PREFETCH = 10_000


class Loader:
    """An iterable that prepares a stream's batches while you train, and keeps your position.

    ```python
    loader = Loader(TrainStream("train.json", batch_size=32, buckets=512))
    for epoch in range(loader.epoch, 10):
        for batch in loader:
            ...
        save(loader.state_dict())
    ```

    A `for` loop over a training loader continues where the last one stopped, to the end of that
    epoch. Over a validation loader it makes one pass. No argument changes the batches.

    Args:
        stream: A `TrainStream` or a `ValStream`.
        num_workers: The number of processes that make batches. With 0, threads of this process make
            them. The default is one for each of the rank's cores, or fewer as described below.
        threads: The number of decoding threads in each process. By default, the processes divide
            the rank's cores among them, up to 8 each.
        prefetch: The number of batches in progress in each process, at most 10,000.
        pin_memory: Whether to return page-locked tensors, for `to(device, non_blocking=True)`.
        device: A device to return tensors on: a name such as "cuda", a GPU's number or a
            `torch.device`. It needs no `pin_memory`.
        start_method: "fork", "spawn" or "forkserver". The default is that of `multiprocessing`. The
            last two need transforms that can be pickled, and a `__main__` guard in your script.
        timeout: The seconds to wait for one batch before raising an error. By default there is no
            limit.

    Attributes:
        stream: The stream. To change a transform, assign `loader.stream.transform`.

    **Default workers.** Training gets one for each of the rank's cores, within these limits:

    - The workers and their batches take at most a quarter of the rank's share of the machine's or
      the container's memory. Large batches mean fewer of them in progress, though never fewer than
      `prefetch` + 1. Until the first is made, their size is judged by their images, and at most 8
      are begun. Memory that a transform keeps for itself is not counted.
    - Beyond 4 workers, there is one for each 32 samples of the data, and one for each 32 files that
      `ulimit -n` allows.
    - There are none for `decode=False` with no transform, since sending bytes costs more than
      reading them. Nor are there any in a daemon process, or if you pass no `start_method` and
      Python's is not "fork", as on macOS and from Python 3.14.

    Pass `num_workers=0` if a training transform uses the GPU, changes a variable of your script,
    starts a `multiprocessing.Process`, or returns something that cannot be pickled. A count that
    you pass has none of these limits. `shardpipe bench` finds the best one for your data.

    **Default workers in validation.** A pass with over a second of work gets forked workers of its
    own, within the same memory, if it has a transform or the rank has over two cores. The work is
    judged by earlier passes, and at first as 4 ms a sample. Threads stay if a transform uses
    a file, a logger, a thread, shared memory, a tensor on a GPU, or an array of over 16 MiB that is
    not read-only. The workers check that it changes no object that it can reach. If it does, or if
    anything fails in a worker, threads make that batch again, and all later ones. The check does
    not see what installed libraries keep in their globals or in C, or write to files. Pass
    `num_workers=0` if a transform relies on that, or to change one in the middle of a pass.

    A rank keeps any cores that are bound to it alone. Shared cores and a container's CPU quota are
    divided among the machine's ranks. Lightning and `torch.multiprocessing.spawn` do not say how
    many that is. All ranks then count if `MASTER_ADDR` is the loopback address, and otherwise at
    most one for each visible GPU. Set `LOCAL_WORLD_SIZE` if that estimate is wrong.

    **When workers start and stop.**

    - Nothing starts until you ask for the first batch. A training loader prefetches across the end
      of an epoch. A validation loader holds no batches between passes, and keeps its workers only
      if you passed `num_workers`.
    - `break`, an exception, Ctrl-C, `close()` and the end of a `with` block stop the workers. The
      next loop starts new ones at the same position. `batches(n)` avoids that restart.
    - If a worker dies, the loop raises an error. The next loop makes that worker's batch again.
    - Workers run none of your signal handlers, and ignore SIGTERM, SIGUSR1 and similar signals. So
      when Slurm signals the whole job, your loop gets batches until it has saved and stopped.
      Install handlers under the `__main__` guard, since Python 3.14's fork server would run them.
    - Workers exit when the trainer does, even if it is killed. On macOS, a worker that is stuck in
      C code with the GIL stays until that call returns.

    **Memory.** Workers pass batches through anonymous shared memory, so a crash leaves none behind,
    and on Linux it does not count against `/dev/shm`. You may keep a batch as long as you like. A
    child that you fork gets a copy-on-write copy, unless the batch is pinned or C code forks
    without telling Python. Views of one tensor arrive as views unless they are pinned, but a thin
    slice of a large tensor arrives as a compact copy. Batches are made on the CPU, despite
    `torch.set_default_device`.

    **Large members.** Sending a video's bytes from a worker costs more than reading them. So this
    process's threads make a batch if its samples have 4 MiB or more on average, at least 90% of
    that stays `bytes`, and the stream has no transform of either kind. Only one such batch is made
    ahead. If you have a transform, let it decode or drop the bytes, so that they are not sent back.

    **Devices.** For a CUDA device, a thread copies the next batch from page-locked memory on a side
    stream, so the GPU holds one batch beyond those that you hold.

    - "cuda" means the GPU that is current when you ask for the first batch.
    - Every tensor moves, `valid` included, in any nesting of dicts, lists, tuples and dataclasses.
      Any other object that has a `to` method is moved with that, in your thread.
    - A batch is safe to use on the CUDA stream that is current when you receive it. To use it on
      another, call `wait_stream` and `record_stream` as for any tensor.
    - You may capture a CUDA graph while the loader runs, but take batches outside the capture.
    - Transforms still run on the CPU. With `num_workers=0` they run one batch earlier.
    - With "cpu" nothing moves. Any other kind of device, such as "mps", gets a plain `to(device)`.

    **Long waits.** When a batch has taken 60 seconds, the `shardpipe` logger warns, and again each
    time that the wait doubles. The warning names the batch's keys and what is waited for. Past
    `timeout`, the loop raises `ShardpipeError` and stops the workers, with the position unchanged.
    Allow time for starting the workers, and for the Hugging Face Hub's rate limit, which can last
    five minutes. With `num_workers=0`, a timeout cannot interrupt a transform, and a thread that is
    stuck is left behind. If a forked worker hangs, the usual cause is a library that started
    threads before the fork: pass `start_method="spawn"`.
    """

    def __init__(
        self,
        stream: TrainStream | ValStream,
        *,
        num_workers: int | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        pin_memory: bool = False,
        device: str | int | torch.device | None = None,
        start_method: str | None = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(stream, TrainStream | ValStream):
            raise ShardpipeError(
                f"A Loader runs a TrainStream or a ValStream, not {stream!r}. A webdataset "
                "pipeline goes in DataLoader(pipeline, batch_size=None)."
            )
        one_of("start_method", start_method, None, *multiprocessing.get_all_start_methods())
        self.stream = stream
        settings = RunSettings(
            workers=0 if num_workers is None else whole_number("num_workers", num_workers, least=0),
            threads=None if threads is None else whole_number("threads", threads, least=1),
            prefetch=whole_number("prefetch", prefetch, least=1),
            pin_memory=pin_memory,
            device=None if device is None else parse_device(device),
            start_method=start_method,
            timeout=None if timeout is None else _parse_timeout(timeout),
        )
        if prefetch > MAX_PREFETCH:
            raise ShardpipeError(f"prefetch is at most {MAX_PREFETCH:,} batches, not {prefetch:,}.")
        self._counters = Counters()
        policy = RunPolicy if num_workers is not None else DefaultWorkers
        self._runner = Runner(self._counters, policy=policy(settings))
        self._waited = self._used = 0.0  # seconds: for batches, and on them

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("transform", "batch_transform") and type(self) is Loader:
            raise ShardpipeError(f"A Loader has no {name}. Assign loader.stream.{name}.")
        super().__setattr__(name, value)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0.

        For a `ValStream(resume=True)`, it is the number of completed passes.
        """
        return cursor_of(self.stream).position().epoch

    @property
    def step(self) -> int:
        """The number of global steps completed, over all epochs and restarts.

        A `Timeline` counts the same steps. For a `ValStream(resume=True)`, it is the number of
        batches so far in the present pass.
        """
        if not isinstance(cursor := cursor_of(self.stream), TrainCursor):
            return int(cursor.position().steps)
        return cursor.step()

    def __len__(self) -> int:
        """The number of this rank's batches in a whole epoch."""
        return cursor_of(self.stream).epoch_length()

    def __iter__(self) -> Iterator[Any]:
        return self._batches(None)

    def batches(self, n: int) -> Iterator[Any]:
        """Yield the next `n` training batches, across epochs, or at most the first `n` of a pass.

        Unlike a `break`, the end of this loop leaves the workers running.

        Args:
            n: The number of batches on this rank.
        """
        return self._batches(whole_number("n", n, least=0))

    def skip(self, n: int) -> None:
        """Skip the next `n` training batches without reading them.

        Args:
            n: The number of batches on this rank.
        """
        if not isinstance(cursor := cursor_of(self.stream), TrainCursor):
            raise ShardpipeError("skip() is for training. A validation pass has every sample.")
        cursor.skip(whole_number("n", n, least=0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that you received, to save in a checkpoint.

        The state is a small dict of JSON values. It is the same on every rank, so save one and
        load it on all. Batches that were only prefetched do not count. The state identifies the
        dataset by its content, so you can move the data.
        """
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        """Continue from a saved position, with the very next batch.

        Training resumes on any number of ranks and with any batch size. A validation pass resumes
        in the middle only with `ValStream(resume=True)`.

        Args:
            state_dict: What `state_dict()` returned, on any rank.
            new_phase: Whether to accept a state of other data, weights or buckets. It must be from
                the end of an epoch, and only its count of epochs is kept. To change the data
                within an epoch, use a `Timeline`.

        Raises:
            ShardpipeError: If the state is from another dataset, seed, shuffle or set of buckets.
        """
        self.stream.load_state_dict(state_dict, new_phase=new_phase)

    def stats(self) -> Stats:
        """Return this rank's throughput, and where its time has gone, since the loader was made.

        If `wait_share` is near 0, the loader keeps up. Time counts only while a loop is running.
        The result is a dict of numbers. Its attribute `advice`, which is printed with it, names the
        slowest stage and the setting that would help.

        | Key | Meaning |
        |---|---|
        | `wait_share` | The share of the time spent waiting for a batch, the first included. |
        | `samples`, `samples_per_second` | The valid rows delivered, and their rate. |
        | `bytes_read` | The stored size of the members delivered, or of the parts that were read. |
        | `retries` | Remote requests that were repeated. |
        | `skipped` | Samples that failed, and were replaced under `on_error="skip"`. |
        | `rejected` | Samples that your transform marked as not valid. |
        | `reading_seconds` | CPU time for reading and checking members, in part estimated. |
        | `decoding_seconds` | CPU time for decoding, cropping and resizing. |
        | `transform_seconds` | Time in your transforms, by the clock. |
        | `copying_seconds` | CPU time for collating, and for copies from workers and to a device. |
        | `planning_seconds` | CPU time of your thread for choosing samples and handing them out. |
        | `fetching_seconds` | Time that your thread waited for a store or a slow disk. |
        | `cache_hits` | With `Decode(cache=True)`: valid rows' images that came from the cache. |
        | `cache_misses` | With `Decode(cache=True)`: those that did not. |

        The seconds are summed over all workers and threads.
        """
        counters, elapsed = self._counters, self._waited + self._used or float("inf")
        counts = {
            "samples": counters.samples,
            "samples_per_second": counters.samples / elapsed,
            "wait_share": self._waited / elapsed,
            "bytes_read": counters.bytes_read - counters.extra[UNREAD_BYTES],
            "retries": counters.retries,
            "skipped": counters.skipped,
            "rejected": counters.rejected,
        }
        recipe, runner = cursor_of(self.stream).recipe, self._runner
        stats = Stats(counts | stage_seconds(counters.seconds))
        stats.update({name: counters.extra[name] for name in extra_statistics(recipe)})
        reason = runner.policy.why_no_workers
        stats.advice = advise(stats, self._waited, recipe, runner.settings, reason)
        return stats

    def close(self) -> None:
        """Stop all processes and threads. The position stays, and the next loop starts new ones."""
        self._runner.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batches(self, count: int | None, adapt: Adapt | None = None) -> Iterator[Any]:
        cursor, runner = cursor_of(self.stream), self._runner
        loop = cursor.loop(count)
        while not loop.ended:
            asked = time.perf_counter()
            batch = runner.next_batch(cursor, loop, adapt)
            handed, position = time.perf_counter(), runner.position
            self._waited += handed - asked
            try:
                yield batch
            except GeneratorExit:  # `break`, or an exception in the loop
                if not loop.ended and runner.position is position:  # and no other loop has begun
                    self.close()
                raise
            self._used += time.perf_counter() - handed  # not if dropped: that may be much later
            del batch


def adapted_batches(loader: Loader, count: int, adapt: Adapt) -> Iterator[tuple[Any, int, int]]:
    """For an adapter: `batches(count)`, each with its number of valid rows, and of planned rows."""
    counters = loader._counters
    before = replace(counters)
    for batch in loader._batches(count, adapt):
        rows = counters.rows + counters.fillers - before.rows - before.fillers
        yield batch, counters.samples - before.samples, rows
        before = replace(counters)


def copy_loader(loader: Loader) -> Loader:
    """A loader with the same settings, and a position of its own."""
    twin = Loader(copy.copy(loader.stream))
    twin._runner = Runner(twin._counters, policy=copy.copy(loader._runner.policy))
    return twin


def _parse_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ShardpipeError(
            f"timeout must be a number of seconds above 0, or None for no limit, not {timeout!r}."
        )
    return float(timeout)
