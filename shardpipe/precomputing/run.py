"""`precompute`: this rank's share, the wait for the others, and the result."""

import json
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from shardpipe.arguments import replace
from shardpipe.arrays import Ints
from shardpipe.dataset.dataset import Dataset
from shardpipe.errors import ShardpipeError, abridge, log, one_of, printable, warn
from shardpipe.manifest.fingerprints import fingerprints, match_indices
from shardpipe.manifest.format import PRECOMPUTED, RECORDS
from shardpipe.manifest.read import open_if_sound
from shardpipe.precomputing.compare import Values, are_close, matches_stored, samples_to_try
from shardpipe.precomputing.function import Identity
from shardpipe.precomputing.parts import Part, Parts, PartWriter
from shardpipe.precomputing.result import write_result
from shardpipe.precomputing.share import SourceBatch, assign_ranks, load_batches
from shardpipe.precomputing.task import Computation
from shardpipe.precomputing.values import (
    Computed,
    copy_size_keys,
    extensions_of,
    names_of,
    serialize_rows,
)
from shardpipe.ranks.life import pulsing, watch
from shardpipe.schedule.schedule import Topology
from shardpipe.storage.address import Location, safe_repr
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.retry import Retrier
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.val import ValStream
from shardpipe.writing.output import MANIFEST, OutputFolder

SILENCE = 60.0  # seconds in which a living rank stores something; the patience comes on top
PULSE = f"{RECORDS}/pulse"  # rank 0 rewrites it while it waits for, reads and joins the parts

Function = Callable[[Any], Mapping[str, Any]]


def precompute(
    stream: ValStream,
    function: Function,
    output: Location,
    *,
    version: str = "",
    same_function: bool = False,
) -> Dataset:
    """Run a function over every sample of a stream once, and store its values as a dataset.

    Use it for latents, embeddings and scores. The source's shards are only read.

    ```python
    def encode(batch):
        return {"latent": vae.encode(batch["image"].cuda() / 127.5 - 1).latent_dist.mean}


    stream = sp.ValStream("train.json", batch_size=32, buckets=512)
    data = sp.precompute(stream, encode, "latents", version="sdxl-vae")
    train = sp.TrainStream(data, batch_size=32, buckets=sp.Buckets.by("latent"))
    ```

    Call it on every rank. Each does a share, and all return when the whole is done.

    Args:
        stream: A `ValStream` of a manifest, tars, a `Dataset` or a `Mix`. Each sample gets the crop
            and flip that it has in a loop over the stream. No workers are started.
        function: Takes a batch, and returns a dict of values. Each is a tensor, an array or a list
            with one entry for each row. It runs under `torch.no_grad()`. Ranks call it unequally
            often, so it must not talk to other ranks: use the model without DDP or FSDP.
        output: A folder that all ranks can reach, on a disk or in `s3://`, `gs://` or `az://`. It
            gets WebDataset tars, and a `manifest.json` by which later scripts open the result.
        version: Names the model, and all else that the function and the transforms depend on.
        same_function: True says that a function whose code you have edited still gives the same
            values.

    Returns:
        The source's samples with the new values, in the source's order and with its columns and
            repeats. The result of a `Mix` has its sources one after the other, by name, with a
            column `source` and no weights or repeats.

    Raises:
        ShardpipeError: If the output was made with another function, with other buckets, crop,
            flip, decoding, fields or `version`, or from wholly other samples. Nothing is changed
            then. Also if a rank that is waited for has stored nothing for a minute plus
            `SHARDPIPE_PATIENCE`, which is three minutes by default.

    **Values.** A value's name may not be that of a member or a column of the source.

    | A row's value | Is stored as | And comes back as |
    |---|---|---|
    | A tensor or a NumPy array | `NAME.safetensors` | A tensor of the same dtype and shape |
    | A number or a boolean | `NAME.safetensors` | A tensor with no axis |
    | Text, or lists and dicts that JSON can hold | `NAME.json` | What JSON gives |
    | Bytes | `NAME.bin` | Bytes |
    | None | Nothing | None, or a gap in the column |

    A value that is a single number in every row, or text of up to 255 bytes, is also a column.
    Captions and other members that average up to 64 KiB are copied beside the values, so training
    on the values does not need the source's shards. Single numbers are the exception: the manifest
    holds them itself, and no tar does. If all values are such, no tar is written and nothing is
    copied.

    **Reading the result.** With no `fields`, a stream gives the values by name and the source's
    other members, but no image or video, and none of the masks and boxes that `pack` has recorded.
    In `fields`, a value's name stands where an extension would. The size keys (`original_size`,
    `target_size`, `crop_top_left` and `flipped`) are those of the image that was encoded. To store
    others, return them from the function.

    An image or video that is read beside a latent gets the crop, flip and frames that were encoded,
    and so do its masks and boxes. A latent is any value with two or more axes from a call that read
    an image. Pass the buckets that `precompute` had, or `Buckets.by("latent")`. A `Picture` field
    gets the encoded crop only if `precompute` had a field of that name. The stream raises if the
    crop cannot be made again, as when the function or a transform has set a size key other than
    `original_size`.

    **Calling it again.** Each rank stores a shard every 45 seconds or 256 MB. After a kill, make
    the same call on any number of ranks and with any batch size. It does only the samples that are
    new, have changed, have lost their tar, or were left out because they failed or a transform
    rejected them. Do not run two calls on one output at once.

    A call raises if the function's code has changed, apart from comments and layout. With no
    `version`, it also looks at the variables, helpers, transforms and weights that the function
    uses. If one has changed, or cannot be compared, as a list or a config object cannot, it
    computes eight stored samples again, and raises unless they are the same but for rounding. Files
    are not looked at, and of a tensor only the first 256 values are. So give a `version`, and
    change it with the model. A function that draws random numbers needs one too.

    **Adding values.** A result can be the source of another call, and the new result has the values
    of both. A sample has one set of size keys, which go with the value that has the most axes,
    counted up to two. If both calls give latents, their crops must be the same.

    A `batch_transform` may sort, drop or repeat rows. It must then return their `__key__` too, in
    the same order as every field, or the call raises.
    """
    if not isinstance(stream, ValStream):
        raise ShardpipeError(
            f"precompute takes a ValStream, which gives each sample once, not {safe_repr(stream)}."
            + " Pass loader.stream." * isinstance(stream, Loader)
        )
    if not callable(function):
        raise ShardpipeError(f"function must be a function of a batch, not {safe_repr(function)}.")
    if not isinstance(version, str):
        raise ShardpipeError(f'version must be text, such as "sdxl-vae", not {safe_repr(version)}.')
    one_of("same_function", same_function, True, False)
    task = Computation(stream, function, version)
    run = _PrecomputeRun(stream, function, task, OutputFolder(output), same_function)
    if not run.has_nothing_to_do():
        run.do_share()
        run.finish()
    return run.result()


class _OutputState(NamedTuple):
    """What the output's manifest says, if it has one."""

    job: str | None = None
    sizes: Mapping[str, int] = {}  # of its own tars
    lacks_samples: bool = False
    attempt: int = 0
    function: Identity | None = None


class _PrecomputeRun:
    """One call, on one rank."""

    def __init__(
        self,
        stream: ValStream,
        function: Function,
        task: Computation,
        output: OutputFolder,
        trusted: bool,
    ) -> None:
        self._stream, self._function, self._task, self.output = stream, function, task, output
        self._topology: Topology = cursor_of(stream).schedule().topology
        self._job, self._trusted = task.digest(output), trusted
        if any(str(part.manifest) == str(output.manifest) for part in task.sources.values()):
            raise ShardpipeError(f"{output} holds the stream's own source. Choose another output.")
        self._files = output.names()  # at the start, as is the next
        self._before = self._read_manifest(self._files)
        self._parts = Parts(output, task, self._before.attempt + 1)

    def has_nothing_to_do(self) -> bool:
        before = self._before
        is_whole = self._is_current(before, self._files) and not before.lacks_samples
        if not (is_whole and self._looks_like_ours(before.function)):
            return False
        if self._task.may_differ and not self._trusted:
            self._parts.refresh(self._files)
            self._check_function(may_try=True)
        return True

    def do_share(self) -> None:
        (rank, world_size), count, parts = self._topology, len(self._task.ids), self._parts
        parts.refresh(self._files)
        self._check_samples(self._before)
        self._check_function(may_try=True)
        writer = PartWriter(self.output, self._task, parts, self._job, rank)
        own = assign_ranks(np.arange(count), count, world_size) == rank
        # Rank 0 would not wait for another that tried a sample twice within one attempt.
        numbers = np.flatnonzero(own & ~(parts.done() if rank else parts.has_values()))
        if not len(numbers):
            if rank and self._before.lacks_samples:
                writer.report_in()
            return
        self.output.check_size(self._task.manifest_bytes(len(parts.names) or 1))
        label = "precompute" + f", rank 0 of {world_size}" * (world_size > 1)
        total, began = int(np.count_nonzero(own)), time.monotonic()
        all_work = load_batches(self._stream, self._task, numbers, total - len(numbers))
        with self._progress(label, total - len(numbers), total) as progress, closing(all_work):
            try:
                for work in all_work:
                    for sample in self._compute(work):
                        writer.add(sample)
                    self.output.check_size(self._task.manifest_bytes(len(parts.names)))
                    writer.flush_if_due(time.monotonic() - began)
                    began = time.monotonic()
                    progress.update(len(work.numbers))
            finally:  # what was done before an error or a Ctrl-C is kept
                writer.flush()

    def finish(self) -> None:
        """Rank 0 waits for all samples, and writes the manifest. The others wait for that."""
        if self._topology.rank:
            self._wait_for_manifest()
            return
        with self._pulsing():
            files = self._wait_for_parts()
            if any(p.job != self._job for n, p in self._parts.read.items() if n not in self._files):
                raise ShardpipeError(
                    f"Another job, with other samples, has written to {self.output} since this one "
                    "began. Give each dataset or split an output of its own."
                )
            self._check_samples(self._read_manifest(files))
            self._check_function(may_try=False)
            self.output.sweep()
            write_result(self._task, self._parts, self.output)
        if cut := self._parts.cut:
            warn(
                f"The samples of {abridge(cut)} in {self.output} had to be computed again: the "
                "size is not the one that was written. The result does not use such a tar."
            )

    def result(self) -> Dataset:
        stream, sources = self._stream, self._task.sources.values()
        signed = [s.url for p in sources for s in p.manifest.shards if getattr(s.url, "secret", 0)]
        remote = replace(stream.remote, urls=stream.remote.urls or signed or None)
        cache = stream.cache_dir, stream.cache_size
        data = Dataset(self.output.manifest, cache_dir=cache[0], cache_size=cache[1], remote=remote)
        if (lacking := len(self._task.ids) - len(data)) and not self._topology.rank:
            warn(
                f"{lacking:,} of {len(self._task.ids):,} samples failed or were refused by a "
                f"transform, and are not in {self.output.manifest}. `shardpipe inspect --left-out` "
                "names them, and the same call tries them again."
            )
        return data

    def _read_manifest(self, files: set[str]) -> _OutputState:
        if MANIFEST not in files:
            return _OutputState()
        with suppress(ValueError, KeyError, TypeError):
            head = json.loads(self.output.read(MANIFEST))
            entry = head[PRECOMPUTED]
            return _OutputState(
                entry["job"],
                {own["url"]: own["bytes"] for own in head["shards"][entry["source_shards"] :]},
                bool(head["excluded"] or head["left_out"]),
                entry.get("attempt", 0),
                Identity(**entry["function"]) if "function" in entry else None,
            )
        raise ShardpipeError(
            f"{self.output.manifest} is not one that precompute wrote, and would be replaced. "
            "Choose another output."
        )

    def _is_current(self, state: _OutputState, files: set[str]) -> bool:
        """Whether a manifest is that of this task, and none of its shards is gone or cut."""
        job, sizes = state.job, state.sizes
        return job == self._job and sizes.keys() <= files and self.output.sizes(sizes) == sizes

    def _check_samples(self, state: _OutputState) -> None:
        """Refuse to replace the manifest of another dataset. New captions make no other one."""

        def is_used(part: Part) -> bool:
            if part.tar:
                return part.tar in state.sizes
            return bool(part.held) and part.attempt <= state.attempt and part.job != self._job

        theirs = [part.numbers for part in self._parts.read.values() if is_used(part)]
        if not theirs or any(numbers.max() >= 0 for numbers in theirs):
            return
        if manifest := open_if_sound(self.output.manifest, Cache(self._stream.cache_dir)):
            ours = np.concatenate([part.fingerprints() for part in self._task.sources.values()])
            if len(match_indices(ours, np.concatenate(list(fingerprints(manifest))))[0]):
                return
        raise ShardpipeError(
            f"{self.output.manifest} has none of this stream's samples, or all of them have "
            "changed, and it would be replaced. Give each dataset or split an output of its own."
        )

    def _looks_like_ours(self, theirs: Identity | None) -> bool:
        """Format 1 does not say what made its values."""
        has_version = bool(self._task.settings["version"])
        return self._trusted or not theirs or self._task.function.is_surely(theirs, has_version)

    def _check_function(self, may_try: bool) -> None:
        """Refuse to use or add to the values of another function."""
        ours = self._task.function
        used = {part.function: part for part in self._parts.stored if part.numbers.max() >= 0}
        for theirs, part in used.items():
            looks_same = self._looks_like_ours(theirs)
            if not theirs or self._trusted or (looks_same and not self._task.may_differ):
                continue
            if ours.has_other_code(theirs):
                fault = f"by {theirs.name}, and the code of {ours.name} is not the same"
            elif may_try and self._gives_other_values(part, looks_same):
                fault = f"with another model, transform or variable: {ours.name} gives other values"
            else:
                continue
            raise ShardpipeError(
                printable(f"The output {self.output} was made {fault}. ")
                + "Values of two functions must not be mixed: choose another output, or remove "
                "it. If the function computes what it did before, pass same_function=True."
            )

    def _gives_other_values(self, part: Part, looks_same: bool) -> bool:
        """Compute some of a part's samples again.

        A function that draws random numbers, or pads to its batch, differs even from itself. Then
        that shows nothing, and `looks_same` decides.
        """
        values = self._recompute(numbers := samples_to_try(part))
        if matches_stored(values, part, self._value_extensions(), self.output):
            return False
        if not looks_same:
            return True
        again: Values = {}
        for half in filter(len, (numbers[::2], numbers[1::2])):
            again |= self._recompute(half)
        return are_close(values, again)

    def _value_extensions(self) -> set[str]:
        return {extension for name in self._parts.names for extension in extensions_of(name)}

    def _recompute(self, numbers: Ints) -> Values:
        with closing(load_batches(self._stream, self._task, numbers)) as all_work:
            return {
                (sample.number, extension): sample.members[extension]
                for work in all_work
                for sample in self._compute(work)
                for extension in self._value_extensions() & sample.members.keys()
            }

    def _compute(self, work: SourceBatch) -> Iterator[Computed]:
        if len(work.causes) == len(work.numbers):
            return serialize_rows(work, {}, {})
        sizes = copy_size_keys(work)
        try:
            with torch.no_grad():
                values = self._function(work.batch)
        except Exception as error:  # it keeps its type, for a caller that handles it
            keys, url = abridge(work.rows.keys, 64), printable(work.rows.urls[0])
            note = (
                f"precompute's function raised this on the samples {keys}. The first is in {url}."
            )
            if sys.version_info >= (3, 11):
                error.add_note(note)
            else:
                log.error(note)
            raise
        self._parts.expect(names_of(values))
        return serialize_rows(work, sizes, values)

    def _wait_for_parts(self) -> set[str]:
        """Returns the output's files, once every sample is done."""
        parts, count = self._parts, len(self._task.ids)
        parts.refresh(files := self.output.names())
        if parts.done().all() and not self._absent_ranks():
            return files
        with self._progress("precompute, all ranks", int(parts.done().sum()), count) as progress:
            for files in self._watch():
                parts.refresh(files)
                progress.update((done := int(parts.done().sum())) - progress.n)
                if done == count and not self._absent_ranks():
                    return files
        raise self._explain_silence(files)

    def _absent_ranks(self) -> list[int]:
        """A rank that came after the manifest would take it for the last attempt's, and wait."""
        if not self._before.lacks_samples:
            return []
        present = {part.rank for part in self._parts.of_attempt()}
        return [rank for rank in range(1, self._topology.world_size) if rank not in present]

    def _wait_for_manifest(self) -> None:
        for files in self._watch():
            state = self._read_manifest(files)
            is_outdated = state.lacks_samples and state.attempt < self._parts.attempt
            if self._is_current(state, files) and not is_outdated:
                return
        if not self._is_current(state, files):  # else rank 0 had finished before this one began
            raise self._explain_silence(files)

    def _watch(self) -> Iterator[set[str]]:
        """The output's files, again and again, for as long as some other rank shows life."""

        def look() -> tuple[set[str], bytes | None]:
            files = self.output.names()
            pulse = self.output.read(PULSE) if PULSE in files and self._topology.rank else None
            return files - {PULSE}, pulse

        return (files for files, _ in watch(look, self._topology.world_size, _silence_limit()))

    def _pulsing(self) -> AbstractContextManager[None]:
        """To read a long job's records from a store takes longer than the others would wait."""
        if self._topology.world_size == 1:
            return nullcontext()
        return pulsing(lambda: self.output.write(PULSE, uuid.uuid4().hex), _silence_limit())

    def _explain_silence(self, files: set[str]) -> ShardpipeError:
        self._parts.refresh(files)
        left, count = np.flatnonzero(~self._parts.done()), len(self._task.ids)
        ranks = np.unique(assign_ranks(left, count, self._topology.world_size)).tolist()
        lack = f"rank(s) {abridge(list(map(str, ranks)))} have {len(left):,} samples left"
        if not ranks:
            absent = abridge(list(map(str, self._absent_ranks())))
            is_ours = absent and not self._topology.rank
            lack = (
                f"rank(s) {absent} never came" if is_ours else "rank 0 has not written the manifest"
            )
        return ShardpipeError(
            f"Nothing was added to {self.output} for {_silence_limit():.0f} s, and "
            f"{lack}. If a rank has died, run "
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


def _silence_limit() -> float:
    return SILENCE + Retrier().patience
