"""How a run reaches its shards and the cache: the user's settings, and the secrets among them."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from shardpipe.arguments import frozen
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.storage.address import Address, Location, Locations
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.locations.expand import allow_pipe, expand

Urls = Locations | Callable[[str], str] | None


@frozen
class Remote:
    """Settings for reading from a store or a slow disk, which most streams do not need.

    ```python
    TrainStream("https://host/train.json", batch_size=32, remote=Remote(urls=sign))
    ```

    Args:
        read_ahead: The most bytes that one rank holds in memory ahead of its batches. A few
            batches and up to 32 MB of socket buffers come on top. With less, reads are shorter and
            there are more requests. The default suits up to 32 rows a step on each rank; add 25 MB
            for each further row. The limit also applies to paths on a slow disk.
        urls: The secrets of the shards, since a manifest stores none. Give the signed URLs or the
            commands of the shards in any order, as a list, a pattern or a text file, and wrap
            commands in `allow_pipe`. Or give a function from a shard's URL to a signed one. It is
            called once for each shard, and again when the store refuses. The default is the
            environment variable `SHARDPIPE_URLS`, which the command line reads too.

    `urls` also signs the tars and the lists of shards that you give as a stream's source. If one
    query or password serves a whole folder, you need no `urls`: add it to the manifest's URL, as in
    `"https://host/train.json?sig=..."`, and the shards with relative paths get it too.

    If `read_ahead` is far too small for a store, the stream warns, and gives the sizes of memory or
    disk cache that would do. Linux counts this memory as shared, and not in a process's RSS or in
    `/dev/shm`. macOS uses a temporary file.
    """

    _: KW_ONLY
    read_ahead: int = 800_000_000
    urls: Urls = field(default=None, repr=False)

    def __post_init__(self) -> None:
        whole_number("read_ahead, in bytes,", self.read_ahead, least=0)


@dataclass(frozen=True)
class StorageOptions:
    """The storage arguments of a stream or a dataset, checked, as one value to pass on."""

    cache_dir: Location | None = None
    cache_size: int | None = None
    remote: Remote = field(default_factory=Remote)

    def __post_init__(self) -> None:
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise ShardpipeError(f"cache_dir must be a path, not {self.cache_dir!r}.")
        if self.cache_size is not None:
            whole_number("cache_size, in bytes,", self.cache_size, least=0)
        if not isinstance(self.remote, Remote):
            raise ShardpipeError(f"remote must be a Remote, not a {type(self.remote).__name__}.")

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir, self.cache_size)

    def signer(self) -> "Signer":
        """Reads the list that `remote.urls` names, if it names one."""
        return Signer(self.remote.urls)


DEFAULT_STORAGE = StorageOptions()


class Signer:
    """The secrets of a run. Calling it gives a name from a manifest its secret back."""

    def __init__(self, urls: Urls = None) -> None:
        if urls is None and (given := os.environ.get("SHARDPIPE_URLS")):
            urls = allow_pipe(given)
        self._sign = urls if callable(urls) else None
        listed = [] if urls is None or callable(urls) else expand(urls, any_split=True)
        self._known = {url: url for url in listed if isinstance(url, Address)}

    def __call__(self, name: Address) -> Address:
        if self._sign and name.is_web:
            return Address.of(name, self._sign)
        return self._known.get(name, name)
