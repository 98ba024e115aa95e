"""The shards that a folder or a glob in a store stands for."""

import glob
import re
from collections.abc import Callable
from itertools import filterfalse
from urllib.parse import urlsplit

from shardpipe.errors import ShardpipeError, printable
from shardpipe.storage.address import Address
from shardpipe.storage.locations.folders import Found, unfinished
from shardpipe.storage.sequential import look_up_all

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_HUB_KINDS = ("datasets", "models", "spaces", "buckets")


def found_in_store(url: Address, suffixes: tuple[str, ...], alone: bool) -> Found:
    """A name with no shard's suffix may be a folder, which is worth a request if it is `alone`."""
    is_glob = "*" in urlsplit(url).path if url.is_web else glob.has_magic(url.key)
    if url.scheme == "pipe" or (url.is_web and not is_glob and not url.endswith("/")):
        return Found([url], {})
    if is_glob:
        folder = re.split(r"[*?[]", url)[0].rpartition("/")[0]
        pattern = re.compile(re.sub(r"\*\*/?|\[!?[^]]+\]|.", _translate, url, flags=re.S))
        if (found := _among(_below(folder, url), pattern.fullmatch)).shards:
            return found
        raise ShardpipeError(f"No object matches {printable(url)}.")
    last = url.key.rpartition("/")[2]
    repository = url.scheme == "hf" and url.key.count("/") <= (url.root in _HUB_KINDS)
    blob = None
    if last and not repository:
        if last.lower().endswith(suffixes) or not alone:
            return Found([url], {})
        if (blob := look_up_all([url])[0]) and blob[0]:  # an empty one may stand for a folder
            return Found([url], {})
    if (found := _among(_below(url, url), lambda name: name.lower().endswith(suffixes))).shards:
        return found
    if blob:
        return Found([url], {})
    raise ShardpipeError(f"{printable(url)} is no shard, and no folder that holds a tar file.")


def _among(names: list[str], is_wanted: Callable[[str], object]) -> Found:
    shards = list(filter(is_wanted, names))
    return Found(shards, unfinished(filterfalse(is_wanted, names), shards, is_wanted))


def _below(folder: str, url: Address) -> list[str]:
    from shardpipe.storage.remote.requests import keys_below

    keys = keys_below(Address.of(folder.rstrip("/") + "/", url.secret))
    return [
        Address.of(f"{url.scheme}://{url.root}/{key}", url.secret)
        for key in sorted(keys)
        # Neither a folder's marker nor, as on a disk, a hidden file such as macOS's ._x.tar.
        if key.rpartition("/")[2][:1] not in ("", ".")
    ]


def _translate(token: re.Match[str]) -> str:
    text = token[0]
    if len(text) > 2 and text.startswith("["):
        return text.replace("[!", "[^", 1)
    return _WILDCARDS.get(text, re.escape(text))
