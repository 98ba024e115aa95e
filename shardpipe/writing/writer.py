"""`Writer`: samples from Python go in, one at a time, and shards with their manifest come out."""

import os
import re
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from shardpipe.errors import ShardpipeError, byte_count, describe, one_of, warn
from shardpipe.manifest.indexing.member_columns import bounds_in, parse_windows, values_in
from shardpipe.manifest.indexing.review import MAX_FIELDS
from shardpipe.manifest.indexing.shard_scan import ScanOptions, ShardScan
from shardpipe.ranks.launch import find_ranks
from shardpipe.ranks.meeting import Meeting
from shardpipe.storage.address import Location, safe_repr
from shardpipe.waiting import Task, ThreadPool
from shardpipe.writing.columns import ColumnRecorder
from shardpipe.writing.output import OutputFolder
from shardpipe.writing.result import RankFiles, write_result
from shardpipe.writing.shards import BUFFER_BYTES, ShardWriter
from shardpipe.writing.values import encode

KEY = "__key__"
MAX_SHARD_SAMPLES = 100_000  # a shard's index is in memory until the shard is stored
_TAR_ENDINGS = ".tar", ".tar.gz", ".tgz"

# A path that `tar -x` would not put inside its folder, or a character that ends a line.
_UNSAFE = re.compile(r"^/|(^|/)\.\./|[\x00-\x1f]")


class Writer:
    """Writes samples as WebDataset tars, with their manifest. No shard is read back.

    ```python
    with sp.Writer("shards") as out:
        for name, image, tokens, score in rows:
            sample = {"__key__": name, "jpg": image, "tokens.npy": tokens}
            out.write(sample, columns={"score": score})

    data = sp.Dataset("shards/manifest.json")
    ```

    The manifest is written when the `with` block ends, or by `close`. After an exception or a kill
    there is none. The samples keep the order in which they were written, rank after rank.

    Args:
        output: A folder, on a disk or in `s3://`, `gs://` or `az://`. It gets `shard-000000.tar`
            and so on, or `shard-RANK-000000.tar` from several ranks, and `manifest.json`.
        shard_size: The largest size of a shard, in bytes or as `"500MB"`, unless one sample has
            more. A shard also ends at 100,000 samples.
        windows: The path of a list in each sample's JSON, such as `"json.scenes"`, to record for
            `Dataset.windows`, as `build_manifest` does.
        overwrite: Remove what an earlier `Writer` has left in the folder, at once. Without it,
            such a folder is refused.
        distributed: By default, every rank of `torchrun`, `srun`, `mpirun` or a process group
            opens the `Writer`, writes its own samples and closes it. With False, this process
            writes alone.

    Attributes:
        manifest: The path or URL that the manifest gets.
    """

    def __init__(
        self,
        output: Location,
        *,
        shard_size: int | str = "500MB",
        windows: str | None = None,
        overwrite: bool = False,
        distributed: bool | None = None,
    ) -> None:
        one_of("overwrite", overwrite, True, False)
        one_of("distributed", distributed, None, True, False)
        limit = byte_count("shard_size", shard_size)
        self._windows = None if windows is None else parse_windows(windows)
        self._bounds = self._windows and bounds_in(self._windows)
        self._output, ranks = OutputFolder(output), find_ranks(distributed)
        if str(self._output).lower().endswith(_TAR_ENDINGS):  # as webdataset's writers take
            raise ShardpipeError(
                f"output is a folder, in which the Writer names the tars, not {self._output}."
            )
        self.manifest: Path | str = self._output.manifest
        self._output.check_size(limit)
        self._files = RankFiles(self._output, ranks)
        self._files.claim(overwrite)
        options = ScanOptions(columns=(self._bounds,) if self._bounds else ())
        self._shards = _Shards(self._output, self._files, options, limit)
        self._extensions: set[str] = set()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._is_open, self._failure = True, ""
        self._error_at_start = sys.exc_info()[1]
        self._meeting = Meeting(self._output, ranks).__enter__()
        self._unclosed = weakref.finalize(self, _give_up, self._meeting, self._output, self._pid)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() == self._pid:
            self._end(error)

    def __getstate__(self) -> None:
        raise _other_process_error()

    def write(self, sample: Mapping[str, Any], columns: Mapping[str, Any] | None = None) -> None:
        """Add one sample. Several threads may call it, and then encode their values side by side.

        Args:
            sample: Its `"__key__"`, and a value for each extension. None is a member that the
                sample lacks. Other entries that begin with `__`, such as `"__url__"`, are ignored.
            columns: Values by name, to filter and split by with no reading. Each is a number, a
                boolean or a text of up to 255 bytes. A sample may lack any of them.

        Raises:
            ShardpipeError: If readers would not get the key or a value back. Nothing of that
                sample is stored then, and you can go on writing. Also if a shard could not be
                stored, after which every call raises, and there will be no manifest.

        Bytes are stored as they are, and a `Path` gives its file's. Any other value is stored as
        the last part of its extension says, and compressed if `.gz` follows:

        | Extension | Takes |
        |---|---|
        | `jpg`, `png`, `webp`, `tif` and other images | A Pillow image, an array or a tensor |
        | `txt` | A `str` |
        | `cls` | A whole number |
        | `json`, `msgpack` | Numbers, text, lists and dicts. Arrays in them become lists. |
        | `npy` | An array, a tensor, a number or a list of numbers |
        | `npz` | A dict of those |
        | `safetensors` | One of those, also in `bfloat16`, or a dict of them |
        | `ten` | A list of arrays |
        | `mp4`, `wav` and all others | Only bytes or a `Path` |
        """
        key = self._key_of(sample)
        try:
            members = self._encode(key, sample)
            with self._lock:
                self._check_usable()
                self._add(key, members, columns)
        except ValueError as error:
            cause = f"{str(error).rstrip('.')}. It was not written."
            raise ShardpipeError(describe(str(self._output), key[:200], cause)) from None

    def close(self) -> None:
        """Store the last shard, wait for all ranks, and return once the manifest is there.

        Raises:
            ShardpipeError: If no sample was written, if another rank has failed, or if one has
                given no sign for `SHARDPIPE_PATIENCE`, which is two minutes by default. A rank
                that is only slow is waited for.
        """
        if os.getpid() != self._pid:
            raise _other_process_error()
        if self._is_open and sys.exc_info()[1] not in (None, self._error_at_start):
            warn(
                f"The Writer of {self._output} is closed during an exception, so its manifest may "
                "lack samples. A `with` block writes none after an exception."
            )
        self._end(None)

    def _key_of(self, sample: object) -> str:
        if os.getpid() != self._pid:
            raise _other_process_error()
        if not isinstance(sample, Mapping):
            raise ShardpipeError(
                f'A sample is a dict, as {{"{KEY}": "a", "txt": "a cat"}}, not {safe_repr(sample)}.'
            )
        key = sample.get(KEY)
        if isinstance(key, bool) or not isinstance(key, str | Integral):
            raise ShardpipeError(
                f'A sample needs a "{KEY}", which is text or a whole number, not {safe_repr(key)}.'
            )
        return str(key)

    def _encode(self, key: str, sample: Mapping[str, Any]) -> dict[str, bytes]:
        if _UNSAFE.search(key):
            raise ValueError("a key is a relative path, with no .. and no control character")
        members = {}
        for extension, value in sample.items():
            if not isinstance(extension, str):
                raise ValueError(f'an extension is text, such as "jpg", not {extension!r:.40}')
            if value is None or extension.startswith("__"):
                continue
            try:
                members[extension] = data = encode(extension, value)
                if self._bounds and extension.lower() == self._bounds.extension:
                    (found,) = values_in(data, self._bounds.extension, [self._bounds.path])
                    if isinstance(found, list):
                        raise ValueError(f"its windows at {self._windows}: {found[0]}")
            except ValueError as error:
                raise ValueError(f".{extension}: {error}") from None
        if not members:
            raise ValueError("it has no member")
        return members

    def _add(self, key: str, members: dict[str, bytes], columns: Mapping[str, Any] | None) -> None:
        extensions = self._extensions
        if not extensions.issuperset(members):
            extensions = extensions | members.keys()
        if len(extensions) > MAX_FIELDS:
            raise ValueError(f"the samples would have over {MAX_FIELDS:,} different extensions")
        try:
            self._shards.add(key, members, columns)
        except ValueError:
            raise
        except BaseException as error:  # the sample may be half written, or an earlier shard lost
            self._failure = str(error) or type(error).__name__
            if isinstance(error, OSError):
                raise self._failure_error() from None
            raise
        self._extensions = extensions

    def _check_usable(self) -> None:
        if self._failure:
            raise self._failure_error()
        if not self._is_open:
            raise ShardpipeError(f"The Writer of {self._output} is closed.")

    def _failure_error(self) -> ShardpipeError:
        return ShardpipeError(f"The Writer of {self._output} has failed: {self._failure}")

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            if not self._is_open:
                if self._failure and not error:
                    raise self._failure_error()
                return
            self._is_open = False
            self._unclosed.detach()
            if error:
                self._abandon(error)
                return
            try:
                self._finish()
            except BaseException as own:
                self._abandon(own)
                if isinstance(own, OSError):
                    raise self._failure_error() from None
                raise
            self._meeting.__exit__(None, None, None)

    def _finish(self) -> None:
        if self._failure:
            raise self._failure_error()
        self._shards.finish()
        self._files.check_claim()
        self._meeting.finish(
            self._shards.count, lambda counts: write_result(self._output, counts, self._windows)
        )

    def _abandon(self, error: BaseException) -> None:
        """What was written is kept, as whole tars, unless the Writer itself has failed."""
        is_sound, self._failure = not self._failure, self._failure or repr(error)
        self._meeting.__exit__(type(error), error, None)
        with suppress(ShardpipeError, OSError):  # the first error is the one to see
            self._shards.finish() if is_sound else self._shards.discard()
            if not self._shards.count:
                self._files.withdraw()


class _Shards:
    """One rank's. While one is being filled, the one before is stored by a thread."""

    def __init__(
        self, output: OutputFolder, files: RankFiles, options: ScanOptions, limit: int
    ) -> None:
        self._output, self._files, self._options, self._limit = output, files, options, limit
        self.count = 0  # of those that are full
        self._columns = ColumnRecorder()
        self._shard: ShardWriter | None = None
        self._draft = ExitStack()  # which removes the shard's file, unless that is stored
        self._thread = ThreadPool(1, "writer")
        self._storing: Task[None] | None = None

    def add(self, key: str, members: dict[str, bytes], columns: Mapping[str, Any] | None) -> None:
        """After a `ValueError` nothing has changed."""
        self._columns.check(columns)
        shard = self._shard
        limit = self._limit if len(shard or ()) < MAX_SHARD_SAMPLES else 0
        if shard is None or not shard.add(key, members, limit):
            shard = self._begin_shard()
            shard.add(key, members)
        self._columns.add(len(shard) - 1)

    def finish(self) -> None:
        try:
            self._end_shard()
            self._wait()
        finally:
            self.discard()

    def discard(self) -> None:
        self._shard = None
        with self._thread, self._draft:
            self._wait()

    def _begin_shard(self) -> ShardWriter:
        self._end_shard()
        self._path = self._draft.enter_context(self._output.draft(self._files.tar(self.count)))
        self._file = self._draft.enter_context(self._path.open("wb", BUFFER_BYTES))
        self._shard = ShardWriter(self._file, self._options, is_strict=True)
        return self._shard

    def _end_shard(self) -> None:
        shard, self._shard = self._shard, None
        if not shard:  # or its first sample was refused
            return
        self._columns.move_to(scan := shard.finish())
        self._file.close()
        self._wait()
        draft = self._draft.pop_all()
        self._storing = self._thread.submit(self._store, self.count, draft, self._path, scan)
        self.count += 1

    def _store(self, number: int, draft: ExitStack, path: Path, scan: ShardScan) -> None:
        with draft:
            self._files.store(number, path, scan)

    def _wait(self) -> None:
        storing, self._storing = self._storing, None
        if storing:
            storing.result()


def _give_up(meeting: Meeting, output: OutputFolder, pid: int) -> None:
    if os.getpid() == pid:
        error = ShardpipeError(f"The Writer of {output} was never closed, so it has no manifest.")
        meeting.__exit__(ShardpipeError, error, None)
        warn(f"{error} Use it in a `with` block, or call close().")


def _other_process_error() -> ShardpipeError:
    return ShardpipeError(
        "Only the process that opened a Writer can use it. Have your workers return their "
        "samples, and write them there, or start ranks with torchrun."
    )
