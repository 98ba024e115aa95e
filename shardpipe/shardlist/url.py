"""A shard's URL on its way down a pipeline."""

from typing import Any

from shardpipe.storage.address import Address, address, is_remote


class DealtURL(str):
    """It knows more than it says, since a URL is all that webdataset carries into a sample."""

    place: str  # as storage names the shard: a path, or an `Address`, which shows no secret
    visit: int  # who reads it and in which pass, as a seed for later stages

    @classmethod
    def of(cls, text: str, place: str, visit: int) -> "DealtURL":
        url = cls(text)
        url.place, url.visit = place, visit
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # so that no checkpoint depends on this class


def in_full(place: str) -> str:
    """With the signature, password or command that any other reader needs to open it."""
    if not isinstance(place, Address) or not isinstance(place.secret, str):
        return place
    return f"pipe:{place.secret}" if place.scheme == "pipe" else place.secret


def place_of(url: str) -> str:
    """What to open. Only a `ShardList` can say that a command is allowed to run."""
    if isinstance(url, DealtURL):
        return url.place
    return address(url) if is_remote(url) else url


def for_samples(url: str) -> str:
    """With no secret, since samples end up in batches and logs."""
    name = str(place_of(url))
    return DealtURL.of(name, url.place, url.visit) if isinstance(url, DealtURL) else name
