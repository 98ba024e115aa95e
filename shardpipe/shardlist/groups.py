"""The `source` of a `ShardList`, as named lists of shards."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from webdataset.shardlists import expand_urls

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.build import open_source
from shardpipe.plan.draws import Ints
from shardpipe.storage.urls import Locations, expand

Source = Locations | Mapping[str, Locations]


class Group(NamedTuple):
    name: str | None
    urls: list[str]
    sizes: Ints  # the samples of each shard, or all 1 if any group's are unknown


def read_groups(source: Source) -> list[Group]:
    found: list[tuple[str | None, list[str], list[int]]]
    if not isinstance(source, Mapping):
        found = [(None, *_shards(source))]
    elif source:
        found = [(name, *_named_shards(name, urls)) for name, urls in source.items()]
    else:
        raise ShardpipeError("The source is empty: it names no shard.")

    listed = Counter(url for _, urls, _ in found for url in urls)
    if twice := next((url for url, times in listed.items() if times > 1), None):
        names = [repr(name) for name, urls, _ in found if twice in urls]
        where = f"under {' and '.join(names)}" if len(names) > 1 else "twice"
        raise ShardpipeError(printable(f"{twice} is listed {where}. List each shard once."))
    counted = all(counts for _, _, counts in found)
    return [
        Group(name, urls, np.array(counts if counted else [1] * len(urls), np.int64))
        for name, urls, counts in found
    ]


def merged(groups: list[Group]) -> Group:
    urls = [url for group in groups for url in group.urls]
    return Group(None, urls, np.concatenate([group.sizes for group in groups]))


def _named_shards(name: str, source: Locations) -> tuple[list[str], list[int]]:
    try:
        return _shards(source)
    except ShardpipeError as error:
        raise ShardpipeError(f"Group {name!r}: {error}") from None


def _shards(source: Locations) -> tuple[list[str], list[int]]:
    """URLs, and from a manifest their counts of samples."""
    entries = list(source) if isinstance(source, list | tuple) else [source]
    if entries and all(isinstance(url, str) and url.startswith("pipe:") for url in entries):
        return [url for entry in entries for url in _commands(entry)], []
    if not (isinstance(source, str | os.PathLike) and _is_manifest(os.fspath(source))):
        urls = expand(source)
        if manifests := list(filter(_is_manifest, urls)):
            raise ShardpipeError(
                f"A source is one manifest or a list of tars: {abridge(manifests)}."
            )
        return urls, []

    manifest = open_source(source)
    if joined := [name for name, field in manifest.fields.items() if field.shard is not None]:
        warnings.warn(
            f"{manifest.path.name} takes {abridge(joined)} from other tars than a sample's own. "
            "Whole shards come without those: use TrainStream to read them.",
            stacklevel=2,
        )
    used = np.flatnonzero(manifest.shard_samples).tolist()
    return [manifest.shards[i].url for i in used], manifest.shard_samples[used].tolist()


def _commands(pattern: object) -> list[str]:
    """`pipe:` URLs, spelt out for webdataset's reader to run. Nothing here runs them."""
    try:
        return list(expand_urls(pattern))
    except (AssertionError, ValueError) as error:  # an unset variable, or an unpaired brace
        raise ShardpipeError(printable(f"Cannot expand a pipe: URL: {error}")) from None


def _is_manifest(url: str) -> bool:
    return url.lower().endswith(".json")
