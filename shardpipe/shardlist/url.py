"""A shard's URL on its way down a pipeline."""

from typing import Any

from shardpipe.storage.address import Address, address, is_remote


class DealtURL(str):
    """A shard's URL that also says who reads it, since webdataset carries only the URL along."""

    place: str  # as storage names the shard: a path, or an `Address`, which shows no secret
    visit: int  # who reads it and in which pass, as a seed for later stages
    endless: bool  # whether more passes follow, as in training

    @classmethod
    def of(cls, text: str, location: str, visit: int, endless: bool) -> "DealtURL":
        url = cls(text)
        url.place, url.visit, url.endless = location, visit, endless
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # so that no checkpoint depends on this class


def in_full(location: str) -> str:
    """With the signature, password or command that any other reader needs to open it."""
    if not isinstance(location, Address) or not isinstance(location.secret, str):
        return location
    return f"pipe:{location.secret}" if location.scheme == "pipe" else location.secret


def location_of(url: str) -> str:
    """What to open. Only a `ShardList` can say that a command is allowed to run."""
    if isinstance(url, DealtURL):
        return url.place
    return address(url) if is_remote(url) else url


def for_samples(url: str) -> str:
    """With no secret, since samples end up in batches and logs."""
    name = str(location_of(url))
    if isinstance(url, DealtURL):
        return DealtURL.of(name, url.place, url.visit, url.endless)
    return name
