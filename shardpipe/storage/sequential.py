"""A file read once, from its first byte to its last: on a disk, in a store, or from a command."""

import os
import selectors
import signal
import stat
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader, RawIOBase
from typing import TYPE_CHECKING, Any, NamedTuple

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import Address, is_remote, parse_address
from shardpipe.storage.retry import Abandoned, Retrier, retry_disk

if TYPE_CHECKING:
    from shardpipe.storage.remote.objects import RemoteObject


READ_BYTES = 1 << 20  # at a time, from a disk


class OpenShard(NamedTuple):
    """A shard that is open at its first byte."""

    file: "BufferedReader[Any]"
    size: int  # 0 if its store does not say, as a command does not
    version: str = ""  # what a store calls this content; a local file has none


@contextmanager
def open_sequential(
    url: str, retrier: Retrier | None = None, known: "RemoteObject | None" = None
) -> Iterator[OpenShard]:
    """Raises `FileNotFoundError` for a shard that is not there.

    A remote read resumes after a cut. A store that refuses or stays down raises `ShardpipeError`,
    never an `OSError` that could pass for damage to the shard. `known` is the same object as seen
    earlier, whose version must still hold.
    """
    if not is_remote(url):
        regular = stat.S_ISREG(retry_disk(url, lambda: os.stat(url)).st_mode)
        with BufferedReader(_RetryingFile(url), READ_BYTES) if regular else open(url, "rb") as file:
            yield OpenShard(file, os.fstat(file.fileno()).st_size)
        return
    name, retrier = parse_address(url), retrier or Retrier()
    if name.scheme == "pipe":
        with BufferedReader(_CommandOutput(name, retrier), 1 << 16) as output:
            yield OpenShard(output, 0)
        return
    from shardpipe.storage.remote.objects import RemoteObject

    remote = known or RemoteObject(name)
    with remote.open(retrier) as file:
        yield OpenShard(file, remote.size or 0, remote.version)


def look_up_all(urls: Sequence[str]) -> list[tuple[int, str] | None]:
    """The size and version of each remote shard, or None if it is gone."""
    if not urls:
        return []
    from shardpipe.storage.remote.objects import RemoteObject, probe_all

    objects = [RemoteObject(parse_address(url)) for url in urls]
    gone = probe_all([remote for remote in objects if remote.address.scheme != "pipe"])
    return [None if remote in gone else (remote.size or 0, remote.version) for remote in objects]


def command_of(address: Address) -> str:
    """The command behind a `pipe:` name. It has one only if the caller, not a file, allowed it."""
    if not isinstance(address.secret, str):
        raise ShardpipeError(
            f"{address} is the output of a command, and a manifest keeps no command. Pass the "
            'commands again, as remote=Remote(urls=allow_pipe("pipe:...")).'
        )
    return address.secret


class _CommandOutput(RawIOBase):
    """A command's output as a file, which ends only if the command has succeeded."""

    def __init__(self, address: Address, retrier: Retrier) -> None:
        self._address, self._retrier = address, retrier
        self._process: subprocess.Popen[bytes] | None = None
        self._selector = selectors.PollSelector()
        self._process = subprocess.Popen(
            command_of(address),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that a whole pipeline can be stopped
        )
        assert self._process.stdout
        self._descriptor = self._selector.register(self._process.stdout, selectors.EVENT_READ).fd

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        assert self._process
        view, filled = memoryview(buffer), 0
        while filled < len(view):
            self._await_output()
            if not (count := os.readv(self._descriptor, [view[filled:]])):
                if status := self._process.wait():
                    raise self._failed(f"its command exited with status {status}.")
                break
            filled += count
        return filled

    def close(self) -> None:
        if (process := self._process) and process.stdout:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.stdout.close()
            process.wait()
        super().close()

    def _await_output(self) -> None:
        patience = self._retrier.patience
        deadline = time.monotonic() + patience
        while not self._retrier.stopped.is_set():
            if self._selector.select(0.1):
                return
            if time.monotonic() > deadline:
                raise self._failed(f"its command was silent for SHARDPIPE_PATIENCE={patience:g} s.")
        raise Abandoned

    def _failed(self, cause: str) -> ShardpipeError:
        return ShardpipeError(describe(self._address, None, cause))


class _RetryingFile(RawIOBase):
    """A regular file for reading, which goes on from the same byte after a passing fault."""

    def __init__(self, path: str) -> None:
        self._path, self._position, self._descriptor = path, 0, -1
        retry_disk(path, self._open)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = retry_disk(
            self._path, lambda: os.preadv(self._descriptor, [buffer], self._position), self._open
        )
        self._position += count
        return count

    def close(self) -> None:
        self._release()
        super().close()

    def _open(self) -> None:
        self._release()
        self._descriptor = os.open(self._path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
