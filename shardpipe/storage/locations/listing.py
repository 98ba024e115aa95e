"""The shards that a folder or a glob in a store stands for."""

import glob
import re
from urllib.parse import urlsplit

from shardpipe.errors import ShardpipeError, printable
from shardpipe.storage.address import Address
from shardpipe.storage.sequential import look_up_all

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_HUB_KINDS = ("datasets", "models", "spaces", "buckets")


def found_in_store(place: Address, suffixes: tuple[str, ...], alone: bool) -> list[str]:
    """A name with no shard's suffix may be a folder, which is worth a request if it is `alone`."""
    is_glob = "*" in urlsplit(place).path if place.is_web else glob.has_magic(place.key)
    if place.scheme == "pipe" or (place.is_web and not is_glob and not place.endswith("/")):
        return [place]
    if is_glob:
        folder = re.split(r"[*?[]", place)[0].rpartition("/")[0]
        pattern = re.compile(re.sub(r"\*\*/?|\[!?[^]]+\]|.", _translate, place, flags=re.S))
        if found := list(filter(pattern.fullmatch, _below(folder, place))):
            return found
        raise ShardpipeError(f"No object matches {printable(place)}.")
    last = place.key.rpartition("/")[2]
    repository = place.scheme == "hf" and place.key.count("/") <= (place.root in _HUB_KINDS)
    blob = None
    if last and not repository:
        if last.lower().endswith(suffixes) or not alone:
            return [place]
        if (blob := look_up_all([place])[0]) and blob[0]:  # an empty one may stand for a folder
            return [place]
    if found := [url for url in _below(place, place) if url.lower().endswith(suffixes)]:
        return found
    if blob:
        return [place]
    raise ShardpipeError(f"{printable(place)} is no shard, and no folder that holds a tar file.")


def _below(folder: str, place: Address) -> list[str]:
    from shardpipe.storage.remote.requests import keys_below

    keys = keys_below(Address.of(folder.rstrip("/") + "/", place.secret))
    return [
        Address.of(f"{place.scheme}://{place.root}/{key}", place.secret)
        for key in sorted(keys)
        # Neither a folder's marker nor, as on a disk, a hidden file such as macOS's ._x.tar.
        if key.rpartition("/")[2][:1] not in ("", ".")
    ]


def _translate(token: re.Match[str]) -> str:
    text = token[0]
    if len(text) > 2 and text.startswith("["):
        return text.replace("[!", "[^", 1)
    return _WILDCARDS.get(text, re.escape(text))
