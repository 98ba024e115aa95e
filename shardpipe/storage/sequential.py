"""A shard read once, from its first byte to its last."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from typing import TYPE_CHECKING, Any, NamedTuple

from shardpipe.storage.address import address, is_remote
from shardpipe.storage.disk import READ_BYTES, RetryingFile, with_retries
from shardpipe.storage.pipe import Output
from shardpipe.storage.retry import Retrier

if TYPE_CHECKING:
    from shardpipe.storage.remote.objects import Object


class OpenShard(NamedTuple):
    """A shard that is open at its first byte."""

    file: "BufferedReader[Any]"
    size: int  # 0 if its store does not say, as a command does not
    version: str = ""  # what a store calls this content; a local file has none


@contextmanager
def open_sequential(
    url: str, retrier: Retrier | None = None, known: "Object | None" = None
) -> Iterator[OpenShard]:
    """Raises `FileNotFoundError` for a shard that is not there.

    A remote read resumes after a cut. A store that refuses or stays down raises `ShardpipeError`,
    never an `OSError` that could pass for damage to the shard. `known` is the same object as seen
    earlier, whose version must still hold.
    """
    if not is_remote(url):
        regular = stat.S_ISREG(with_retries(url, lambda: os.stat(url)).st_mode)
        with BufferedReader(RetryingFile(url), READ_BYTES) if regular else open(url, "rb") as file:
            yield OpenShard(file, os.fstat(file.fileno()).st_size)
        return
    name, retrier = address(url), retrier or Retrier()
    if name.scheme == "pipe":
        with BufferedReader(Output(name, retrier), 1 << 16) as output:
            yield OpenShard(output, 0)
        return
    from shardpipe.storage.remote.objects import Object

    remote = known or Object(name)
    with remote.open(retrier) as file:
        yield OpenShard(file, remote.size or 0, remote.version)


def look_up_all(urls: Sequence[str]) -> list[tuple[int, str] | None]:
    """The size and version of each remote shard, or None if it is gone."""
    if not urls:
        return []
    from shardpipe.storage.remote.objects import Object, probe_all

    objects = [Object(address(url)) for url in urls]
    gone = probe_all([remote for remote in objects if remote.address.scheme != "pipe"])
    return [None if remote in gone else (remote.size or 0, remote.version) for remote in objects]
