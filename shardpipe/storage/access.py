"""How a run reaches remote shards: its settings, and the secrets that no manifest keeps."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, field

from shardpipe.arguments import frozen
from shardpipe.errors import whole_number
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import Locations, allow_pipe, expand

Urls = Locations | Callable[[str], str] | None


@frozen
class Remote:
    """Settings for a stream's `remote=` argument, which most streams do not need.

        TrainStream("https://host/train.json", batch_size=32, remote=Remote(urls=sign))

    Args:
        read_ahead: The most bytes that one rank holds in memory ahead of its batches. With less,
            reads are shorter and requests are more.
        urls: The signed URLs or commands of a manifest's shards, in any order, since a manifest
            keeps no secret; or a function from a shard's URL to a signed one, which is called
            again when that is refused. Wrap commands in `allow_pipe`. Default: `$SHARDPIPE_URLS`.
    """

    _: KW_ONLY
    read_ahead: int = 800_000_000
    urls: Urls = field(default=None, repr=False)

    def __post_init__(self) -> None:
        whole_number("read_ahead, in bytes,", self.read_ahead, least=0)


class Access:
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
