"""`precompute`: this rank's share, the wait for the others, and the result."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from shardpipe.arguments import replace
from shardpipe.dataset import Dataset
from shardpipe.errors import ShardpipeError, abridge, warn
from shardpipe.manifest.precomputed import ENTRY
from shardpipe.plan.draws import Ints
from shardpipe.precomputing.output import MANIFEST, Output
from shardpipe.precomputing.parts import Parts, PartWriter
from shardpipe.precomputing.result import write_result
from shardpipe.precomputing.share import batches, owners
from shardpipe.precomputing.task import Task
from shardpipe.precomputing.values import computed, names_of, sizes_of, valid_rows
from shardpipe.schedule.schedule import Topology
from shardpipe.storage.locations.expand import Location, shown
from shardpipe.storage.retry import Retrier
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.val import ValStream

SILENCE = 60.0  # seconds in which a living rank stores something; the patience comes on top
JOINED_A_SECOND = 100_000  # samples, at the least, as rank 0 writes the manifest

Function = Callable[[Any], Mapping[str, Any]]


def precompute(
    stream: ValStream, function: Function, output: Location, *, version: str = ""
) -> Dataset:
    """Store `function(batch)` for every sample of a stream, and return the values as a dataset.

        def encode(batch):
            return {"latent": vae.encode(batch["image"].cuda() / 127.5 - 1).latent_dist.mean}

        stream = ValStream("train.json", batch_size=32, buckets=512)
        data = precompute(stream, encode, "latents", version="sdxl-vae")
        train = TrainStream(data, batch_size=32, buckets=Buckets.by("latent"))

    Call it on every rank. Each does a share, and all return when the whole is done. The same call
    goes on after a kill, on any number of ranks, and does only new samples once the source grows.

    Args:
        stream: What the function gets. Its source may be a manifest, tars, a `Dataset` or a `Mix`.
        function: From a batch to a dict of values, each a tensor, array or list with one entry for
            each row. A value that is one number, boolean or short text also becomes a column. It
            runs without gradients. Ranks call it unequally often, so it must not wait for them.
        output: A folder that all ranks can reach, on a disk or in a store. It gets WebDataset tars,
            and a manifest.json that opens the result again.
        version: Names what shardpipe cannot see: the model, the function and any transform.

    Raises:
        ShardpipeError: If the output was made with other buckets, crop, flip, decoding, fields or
            `version`, or from wholly other samples. Or if a rank that is waited for has stored
            nothing for three minutes.
    """
    if not isinstance(stream, ValStream):
        raise ShardpipeError(
            f"precompute takes a ValStream, which gives each sample once, not {shown(stream)}."
            + " Pass loader.stream." * isinstance(stream, Loader)
        )
    if not callable(function):
        raise ShardpipeError(f"function must be a function of a batch, not {shown(function)}.")
    if not isinstance(version, str):
        raise ShardpipeError(f'version must be text, such as "sdxl-vae", not {shown(version)}.')
    run = _Run(stream, Task(stream, version), Output(output))
    if not run.is_finished(files := run.output.names()):
        run.do_share(function, files)
        run.finish()
    return run.result()


class _Run:
    """One call, on one rank."""

    def __init__(self, stream: ValStream, task: Task, output: Output) -> None:
        self._stream, self._task, self.output = stream, task, output
        self._topology: Topology = cursor_of(stream).schedule().topology
        self._parts, self._digest = Parts(output, task), task.digest(output)
        if any(str(part.manifest) == str(output.manifest) for part in task.sources.values()):
            raise ShardpipeError(f"{output} holds the stream's own source. Choose another output.")

    def is_finished(self, files: set[str]) -> bool:
        """Whether the manifest is that of this task, and none of its shards is gone or cut."""
        job, sizes = self._listed(files)
        return job == self._digest and sizes.keys() <= files and self.output.sizes(sizes) == sizes

    def _listed(self, files: set[str]) -> tuple[str | None, dict[str, int]]:
        """The digest of the task that the output's manifest is of, and the sizes of its tars."""
        if MANIFEST not in files:
            return None, {}
        with suppress(ValueError, KeyError, TypeError):
            head = json.loads(self.output.read(MANIFEST))
            own = head["shards"][head[ENTRY]["source_shards"] :]
            return head[ENTRY]["job"], {shard["url"]: shard["bytes"] for shard in own}
        raise ShardpipeError(
            f"{self.output.manifest} is not one that precompute wrote, and would be replaced. "
            "Choose another output."
        )

    def do_share(self, function: Function, files: set[str]) -> None:
        (rank, world_size), count = self._topology, len(self._task.ids)
        self._parts.refresh(files)
        if self._parts.are_of_other_samples(self._listed(files)[1]):
            raise ShardpipeError(
                f"{self.output.manifest} has none of this stream's samples, and would be replaced. "
                "Give each dataset or split an output of its own."
            )
        own = owners(np.arange(count), count, world_size) == rank
        if not len(numbers := np.flatnonzero(own & ~self._parts.done())):
            return
        label = "precompute" + f", rank 0 of {world_size}" * (world_size > 1)
        total = int(np.count_nonzero(own))
        writer = PartWriter(self.output, self._task, self._parts)
        with self._progress(label, total - len(numbers), total) as progress:
            try:
                for rows in self._compute(function, numbers, writer):
                    progress.update(rows)
            finally:  # what was done before an error or a Ctrl-C is kept
                writer.flush()

    def finish(self) -> None:
        """Rank 0 waits for all samples, and writes the manifest. The others wait for that."""
        if self._topology.rank:
            next(filter(self.is_finished, self._watch()))
            return
        self._parts.refresh(self.output.names())
        if not (done := self._parts.done()).all():
            with self._progress("precompute, all ranks", int(done.sum()), len(done)) as progress:
                for files in self._watch():
                    self._parts.refresh(files)
                    progress.update(int(self._parts.done().sum()) - progress.n)
                    if progress.n == len(done):
                        break
        self.output.sweep()
        write_result(self._task, self._parts, self.output)
        if cut := self._parts.cut:
            warn(
                f"{abridge(cut)} in {self.output}: the size is not the one that was written, so "
                "the result does without. Remove such tars before another library reads them."
            )

    def result(self) -> Dataset:
        stream, sources = self._stream, self._task.sources.values()
        signed = [s.url for p in sources for s in p.manifest.shards if getattr(s.url, "secret", 0)]
        remote = replace(stream.remote, urls=stream.remote.urls or signed or None)
        cache = stream.cache_dir, stream.cache_size
        data = Dataset(self.output.manifest, cache_dir=cache[0], cache_size=cache[1], remote=remote)
        if (lacking := len(self._task.ids) - len(data)) and not self._topology.rank:
            warn(
                f"{lacking:,} of {len(self._task.ids):,} samples failed or were refused by the "
                f"transform, and are not in {self.output.manifest}."
            )
        return data

    def _compute(self, function: Function, numbers: Ints, writer: PartWriter) -> Iterator[int]:
        """Yields the rows of each batch that it has done."""
        began = time.monotonic()
        with closing(batches(self._stream, self._task, numbers)) as all_work:
            for work in all_work:
                valid, sizes = valid_rows(work), sizes_of(work)
                values: Mapping[str, Any] = {}
                if any(valid):
                    with torch.no_grad():
                        values = function(work.batch)
                    self._parts.expect(names_of(values))
                for sample in computed(work, valid, sizes, values):
                    writer.add(sample)
                writer.flush_if_due(time.monotonic() - began)
                began = time.monotonic()
                yield len(valid)

    def _watch(self) -> Iterator[set[str]]:
        """The output's files, again and again, for as long as some rank adds to them."""
        limit = SILENCE + Retrier().patience + len(self._task.ids) / JOINED_A_SECOND
        longest_pause, pause = 1 + self._topology.world_size / 50, 0.02
        before, since = None, time.monotonic()
        while True:
            yield (files := self.output.names())
            if files != before:
                before, since = files, time.monotonic()
            elif time.monotonic() - since > limit:
                raise self._abandoned(files, limit)
            time.sleep(pause := min(1.5 * pause, longest_pause))

    def _abandoned(self, files: set[str], seconds: float) -> ShardpipeError:
        self._parts.refresh(files)
        left, count = np.flatnonzero(~self._parts.done()), len(self._task.ids)
        ranks = np.unique(owners(left, count, self._topology.world_size)).tolist()
        lack = f"rank(s) {abridge(list(map(str, ranks)))} have {len(left):,} samples left"
        return ShardpipeError(
            f"Nothing was added to {self.output} for {seconds:.0f} s, and "
            f"{lack if ranks else 'rank 0 has not written the manifest'}. If a rank has died, run "
            "the same call again, on any number of ranks: what is stored is kept. If it is only "
            "slow, raise SHARDPIPE_PATIENCE. All ranks must see the same output."
        )

    def _progress(self, label: str, done: int, total: int) -> "tqdm[Any]":
        """On rank 0. In a job's log it takes a line now and then."""
        return tqdm(
            desc=label,
            initial=done,
            total=total,
            unit=" samples",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            disable=self._topology.rank > 0,
        )
