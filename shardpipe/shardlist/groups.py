"""The `source` of a `ShardList`, as named lists of shards."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.build import open_source
from shardpipe.manifest.place import is_manifest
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
        names = " and ".join(repr(name) for name, urls, _ in found if twice in urls)
        raise ShardpipeError(printable(f"{twice} is listed under {names}. Keep it in one group."))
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
    if not (isinstance(source, str | os.PathLike) and is_manifest(source)):
        urls = expand(source)
        if manifests := list(filter(is_manifest, urls)):
            raise ShardpipeError(
                f"A source is one manifest or a list of tars: {abridge(manifests)}."
            )
        return urls, []

    manifest = open_source(source)
    if joined := [name for name, field in manifest.fields.items() if field.shard is not None]:
        warnings.warn(
            f"The manifest takes {abridge(joined)} from other tars than a sample's own. "
            "Whole shards come without those: use TrainStream to read them.",
            stacklevel=2,
        )
    if excluded := manifest.head.get("excluded"):
        raise ShardpipeError(
            f"{manifest} leaves out {excluded:,} sample(s) by key, which whole shards would bring "
            "back. Use TrainStream, or name the tars themselves."
        )
    used = np.flatnonzero(manifest.shard_samples).tolist()
    return [manifest.shards[i].url for i in used], manifest.shard_samples[used].tolist()
