"""The lists of shards that other libraries write: timm's, Cosmos's and wids's."""

import json
import os
import posixpath
import re
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from shardpipe.errors import ShardpipeError, abridge, log, printable
from shardpipe.storage.address import Address, is_remote, redact
from shardpipe.storage.filetypes import HEAD_BYTES, identify
from shardpipe.storage.sequential import open_sequential

MAX_LIST_BYTES = 1 << 28
TIMM_NAME = "_info.json"


class ShardListing(NamedTuple):
    """The locations in a list, as it spells them. A relative one starts from the list's folder."""

    shards: list[str]
    columns: dict[str, list[str]]  # parallel tars, by the name to join them as


def list_format(content: object) -> str | None:
    """Whose list of shards some parsed JSON is, if it is one."""
    if not isinstance(content, dict):
        return None
    if "shardlist" in content or "wids_version" in content:
        return "wids"
    if "data_list" in content and content.keys() & {"root", "data_keys", "total_key_count"}:
        return "Cosmos"
    splits = content.get("splits")  # the Hub's dataset_info.json has these too, with no file names
    if isinstance(splits, dict) and any(
        isinstance(split, dict) and "filenames" in split for split in splits.values()
    ):
        return "timm"
    return None


def read_json_list(path: str, split: str | None) -> ShardListing | None:
    """None for any other file, which whoever opens it next will name."""
    content = _read_json(path)
    if not (writer := list_format(content)):
        return None
    if split is not None and writer != "timm":
        raise ShardpipeError(printable(f"{path} has no splits. Name it without #{split}."))
    try:
        if writer == "timm":
            return _timm(content, path, split)
        return _cosmos(content, path) if writer == "Cosmos" else _wids(content)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ShardpipeError(
            printable(f"{path} is a damaged list of shards of {writer}: {cause}. Name the tars.")
        ) from None


def splits_listed_in(folder: str) -> list[str]:
    """The splits of timm's list in a folder on a disk, of which a shard is there."""
    info = _read_json(os.path.join(folder, TIMM_NAME))
    with suppress(KeyError, TypeError):  # the folder was asked for, not its list
        if list_format(info) == "timm":
            return [
                name
                for name, split in info["splits"].items()
                if any(_exists(folder, shard, "") for shard in split["filenames"])
            ]
    return []


def _read_json(path: str) -> Any:
    try:
        with open_sequential(path) as whole:
            start = whole.file.read(HEAD_BYTES)
            what = identify(start)
            if whole.size > MAX_LIST_BYTES or not (what and what.name.startswith("JSON")):
                return None
            return json.loads(start + whole.file.read(MAX_LIST_BYTES))
    except (OSError, ValueError, RecursionError):
        return None


def _timm(info: dict[str, Any], path: str, split: str | None) -> ShardListing:
    splits = info["splits"]
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        asked = "" if split is None else f', and no "{split}"'
        raise ShardpipeError(
            printable(
                f"{path} lists the splits {abridge(list(splits))}{asked}. Name one, as "
                f"'{path}#{next(iter(splits))}'."
            )
        )
    return ShardListing(_names(splits[split]["filenames"], "filenames"), {})


def _wids(index: dict[str, Any]) -> ShardListing:
    """A dataset that is given by its `source_url` stays in the list, as another list."""
    shards = []
    for dataset in index, *index.get("datasets", ()):
        if "source_url" in dataset and dataset is not index:
            shards += _names([dataset["source_url"]], "source_url")
            continue
        urls = _names([shard["url"] for shard in dataset.get("shardlist", ())], "url")
        base = dataset.get("base") or index.get("base") or ""
        shards += [url if is_remote(url) else _below(base, url) for url in urls]
    return ShardListing(shards, {})


def _cosmos(info: dict[str, Any], path: str) -> ShardListing:
    """Each tar is at root/key/name, once for every key. The keys are parallel tars."""
    names = _names(info["data_list"], "data_list")
    keys = _names(info.get("data_keys") or [], "data_keys")
    (root,) = _names([info.get("root") or "."], "root")
    if not names:
        return ShardListing([], {})
    if not isinstance(path, Address):
        root, keys = _cosmos_on_disk(path, root, keys, names[0])
    elif not is_remote(root):  # in a bucket, Cosmos counts from the top
        root = f"/{root}" if path.scheme in ("s3", "gs", "az") and root != "." else "."
    main = next((key for key in keys if re.match("image|video", key)), keys[0] if keys else "")

    def tars(key: str) -> list[str]:
        return [_below(root, posixpath.join(key, name)) for name in names]

    others = [key for key in keys if key != main]
    return ShardListing(
        tars(main), {re.sub(r"[^a-z0-9_-]", "_", k.lower()): tars(k) for k in others}
    )


def _cosmos_on_disk(path: str, root: str, keys: list[str], name: str) -> tuple[str, list[str]]:
    """The root is where the data was written, and the keys may be left to a training config."""
    folder = os.path.dirname(os.path.abspath(path))
    stated = [] if is_remote(root) else [os.path.join(folder, root), os.path.abspath(root)]
    for candidate in filter(os.path.isdir, [*stated, folder]):
        holds = partial(_exists, candidate, name)
        found = keys or ([""] if holds("") else sorted(filter(holds, os.listdir(candidate))))
        if any(map(holds, found)):
            if candidate not in stated:
                message = f"{path} gives the root {redact(root)}. The tars beside it are used."
                log.info(printable(message))
            return candidate, found
    return root, keys


def _exists(root: str, name: str, key: str) -> bool:
    return os.path.exists(os.path.join(root, key, name))


def _below(base: str, path: str) -> str:
    base, mark, query = base.partition("?") if is_remote(base) else (base, "", "")
    if is_remote(base) and path.startswith("/"):
        return "/".join(base.split("/")[:3]) + path + mark + query
    return posixpath.join(base, path) + mark + query


def _names(values: object, what: str) -> list[str]:
    if not isinstance(values, list) or not all(
        isinstance(value, str) and value and "\0" not in value for value in values
    ):
        raise TypeError(f'"{what}" holds something other than names')
    return values
