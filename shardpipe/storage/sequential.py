"""A shard read once, from its first byte to its last."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from typing import TYPE_CHECKING, Any, NamedTuple

from shardpipe.storage.address import address, is_remote
from shardpipe.storage.disk import RetryingFile, with_retries
from shardpipe.storage.pipe import Output
from shardpipe.storage.retry import Retrier

if TYPE_CHECKING:
    from shardpipe.storage.remote.objects import Object


class OpenShard(NamedTuple):
    file: "BufferedReader[Any]"
    size: int  # 0 if the source does not say, as a command does not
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
        with BufferedReader(RetryingFile(url), 1 << 16) if regular else open(url, "rb") as file:
            yield OpenShard(file, os.fstat(file.fileno()).st_size)
        return
    place, retrier = address(url), retrier or Retrier()
    if place.scheme == "pipe":
        with BufferedReader(Output(place, retrier), 1 << 16) as output:
            yield OpenShard(output, 0)
        return
    from shardpipe.storage.remote.objects import Object

    source = known or Object(place)
    with source.open(retrier) as file:
        yield OpenShard(file, source.size or 0, source.version)


def look_up_all(urls: Sequence[str]) -> list[tuple[int, str] | None]:
    """The size and version of each remote shard, or None if it is gone."""
    if not urls:
        return []
    from shardpipe.storage.remote.objects import Object, probe_all

    sources = [Object(address(url)) for url in urls]
    gone = probe_all([source for source in sources if source.address.scheme != "pipe"])
    return [None if source in gone else (source.size or 0, source.version) for source in sources]
