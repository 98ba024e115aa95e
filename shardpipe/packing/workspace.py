"""The hidden folder in which a job's ranks keep what is finished, until all of it gets its name.

    OUTPUT/.packing/JOB/    JOB is a digest of the source and the flags, so no two jobs can mix
        lock                held by all who work on it
        TASK/               a task's result, which gets this name only when it is whole
        TASK.claim          locked by the rank that is at it
        ready/              the last task: the manifests, and the receipt
    OUTPUT/.packed          the receipt, once all is in place

Every step is a rename that only one rank can win, and that any can try. So a kill at any moment
leaves a state from which the same job goes on.
"""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardpipe.errors import ShardpipeError, log, printable, warn
from shardpipe.packing.output import files_in_order, find_packed
from shardpipe.packing.parts import Hopeless
from shardpipe.ranks.launch import Ranks
from shardpipe.ranks.sharing import share_out
from shardpipe.storage.files import atomic_write, lock_file

RECEIPT = ".packed"  # tells a rank that comes after the end that its job is done

_GONE = "gone-"  # begins the name of a job's folder while it is removed
_REMOVAL_SECONDS = 1.0  # for which another rank of this job may hold the lock of an earlier one


class Workspace:
    """That of one job. `ranks` is None for a process that works alone."""

    def __init__(self, output: Path, job: str, ranks: Ranks | None) -> None:
        self._output, self._job, self._ranks = output, job, ranks
        self.folder = output / ".packing" / job
        self.ready = self.folder / "ready"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """What is finished outlasts an error, unless that is `Hopeless`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with ExitStack() as stack:
                try:
                    lock = lock_file(self.folder / "lock", 0, shared=self._ranks is not None)
                    stack.enter_context(lock)
                except TimeoutError:
                    raise self._busy_error("") from None
                self._remove_other_jobs()
                is_first = not (self._ranks and self._ranks.rank)
                if is_first and (count := len(_finished_tasks(self.folder))):
                    log.info(
                        printable(f"Going on from {count:,} finished part(s) in {self._output}.")
                    )
                yield
        except BaseException as error:
            with suppress(OSError):  # as when other ranks are still at work
                if isinstance(error, Hopeless) or not _finished_tasks(self.folder):
                    with lock_file(self.folder / "lock", 0):
                        _remove(self.folder)
            raise

    def share(
        self,
        tasks: Sequence[Path],
        fill: Callable[[int, Path], object],
        then: Callable[[int], object] = lambda _: None,
    ) -> None:
        """Return once these folders are there.

        `fill` gets a task's number and the draft of its folder, and `then` the number after that.
        """

        def do_task(number: int) -> None:
            draft = self.folder / f".{uuid.uuid4().hex}"
            draft.mkdir()
            try:
                fill(number, draft)
                draft.rename(tasks[number])  # which fails if another rank was quicker
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            then(number)

        def claim_of(number: int) -> Path:
            return tasks[number].with_suffix(".claim")

        ranks = self._ranks or Ranks()
        share_out(ranks, len(tasks), claim_of, lambda number: tasks[number].exists(), do_task)

    def write_receipt(self, draft: Path, shards: Mapping[str, Path], result: object) -> None:
        """Into the draft of `ready`, after its other files. `shards` are by their new names."""
        own = {path.name: path for path in draft.iterdir()}
        places = {name: self.ready / name for name in own} | dict(shards)
        receipt = {
            "job": self._job,
            "files": {name: _stamp(path) for name, path in (own | dict(shards)).items()},
            "from": {name: str(path.relative_to(self.folder)) for name, path in places.items()},
            "result": result,
        }
        (draft / "old").mkdir()
        with atomic_write(draft / RECEIPT) as file:
            file.write(json.dumps(receipt).encode())

    def is_ready(self) -> bool:
        """Whether nothing is left to do but `publish`."""
        return self.ready.exists() or self._result() is not None

    def publish(self) -> dict[str, Any]:
        """Replace an earlier run's files, clear up, and return the result."""
        with suppress(FileNotFoundError):  # if another rank has done it all
            sources = json.loads((self.ready / RECEIPT).read_bytes())["from"]
            # Manifests are the first to go and the last to come, so none names the wrong shards.
            old = files_in_order(path.name for path in find_packed(self._output))
            for name in RECEIPT, *reversed(old):
                _move(self._output / name, self.ready / "old" / name)
            # From here on, a slower rank has no place to move the new files to.
            _move(self.ready / "old", self.ready / "replaced")
            for name in files_in_order(sources):
                _move(self.folder / sources[name], self._output / name)
            _move(self.ready / RECEIPT, self._output / RECEIPT)
        result = self._result()
        _remove(self.folder)
        if result is None:
            raise ShardpipeError(
                printable(f"Files in {self._output} were changed meanwhile. Pack again.")
            )
        if self._ranks is None:
            (self._output / RECEIPT).unlink(missing_ok=True)
        return result

    def _result(self) -> dict[str, Any] | None:
        """That of this job, if it has ended and its files are as it left them."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            receipt = json.loads((self._output / RECEIPT).read_bytes())
            stamps = {name: _stamp(self._output / name) for name in receipt["files"]}
            if (receipt["job"], receipt["files"]) == (self._job, stamps):
                return dict(receipt["result"])
        return None

    def _remove_other_jobs(self) -> None:
        for other in self.folder.parent.iterdir():
            try:
                if other.name.startswith(_GONE):
                    shutil.rmtree(other, ignore_errors=True)
                elif not other.is_dir():
                    other.unlink()
                elif other != self.folder:
                    with lock_file(other / "lock", _REMOVAL_SECONDS):
                        count = len(_finished_tasks(other))
                        _remove(other)
                    if count:
                        warn(
                            f"An unfinished run into {printable(str(self._output))} had other "
                            f"flags, or its source has changed. Its {count:,} part(s) were "
                            "removed, and packing begins anew."
                        )
            except TimeoutError:
                raise self._busy_error(", with other flags or other files") from None
            except FileNotFoundError:  # another rank has removed it
                pass

    def _busy_error(self, how: str) -> ShardpipeError:
        same = " All ranks must make the same call, and see the same source." * bool(self._ranks)
        return ShardpipeError(printable(f"Another run is packing into {self._output}{how}.{same}"))


def _finished_tasks(job: Path) -> list[Path]:
    return [path for path in job.iterdir() if not path.name.startswith(".") and path.is_dir()]


def _remove(job: Path) -> None:
    """It loses its name first, so that no later run finds half of it."""
    _move(job, gone := job.with_name(_GONE + uuid.uuid4().hex))
    shutil.rmtree(gone, ignore_errors=True)
    with suppress(OSError):
        job.parent.rmdir()


def _move(path: Path, new: Path) -> None:
    """Unless another rank has done so."""
    with suppress(FileNotFoundError):
        path.rename(new)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
