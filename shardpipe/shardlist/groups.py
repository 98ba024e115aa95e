"""The `source` of a `ShardList`, as named lists of shards."""

import filecmp
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.head import ListInstead
from shardpipe.manifest.indexing.build import refuse_manifests
from shardpipe.manifest.indexing.overlap import repeated_shards
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest
from shardpipe.plan.draws import Ints
from shardpipe.storage.address import is_remote
from shardpipe.storage.locations.expand import Locations, expand

ShardGroups = Locations | Mapping[str, Locations]


class Group(NamedTuple):
    """The shards under one name of a `ShardList`'s source."""

    name: str | None
    urls: list[str]
    sizes: Ints  # the samples of each shard, or all 1 if any group's are unknown


def read_groups(source: ShardGroups) -> list[Group]:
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
    _refuse_copies([url for _, urls, counts in found if not counts for url in urls])
    counted = all(counts for _, _, counts in found)
    return [
        Group(name, urls, np.array(counts if counted else [1] * len(urls), np.int64))
        for name, urls, counts in found
    ]


def merged(groups: list[Group]) -> Group:
    urls = [url for group in groups for url in group.urls]
    return Group(None, urls, np.concatenate([group.sizes for group in groups]))


def _refuse_copies(urls: list[str]) -> None:
    """Only local files of one size are opened, and only those that begin alike are compared."""
    by_size: defaultdict[int, list[str]] = defaultdict(list)
    for url in filterfalse(is_remote, urls):
        with suppress(OSError):  # reading it will say so
            by_size[os.path.getsize(url)].append(url)
    firsts: dict[tuple[int, bytes], str] = {}
    for size, alike in by_size.items():
        for url in alike if size and len(alike) > 1 else ():
            with suppress(OSError), open(url, "rb") as file:
                original = firsts.setdefault((size, file.read(1024)), url)
                if original != url and filecmp.cmp(original, url, shallow=False):
                    raise ShardpipeError(repeated_shards([f"{url} repeats {original}"]))


def _named_shards(name: str, source: Locations) -> tuple[list[str], list[int]]:
    try:
        return _shards(source)
    except ShardpipeError as error:
        raise ShardpipeError(f"Group {name!r}: {error}") from None


def _shards(source: Locations) -> tuple[list[str], list[int]]:
    """URLs, and from a manifest their counts of samples."""
    if isinstance(source, str | os.PathLike) and is_manifest(source):
        with suppress(ListInstead):
            return _counted_shards(Manifest(source))
    urls = expand(source)
    refuse_manifests(urls)
    return urls, []


def _counted_shards(manifest: Manifest) -> tuple[list[str], list[int]]:
    if joined := [name for name, field in manifest.fields.items() if field.shard is not None]:
        raise ShardpipeError(
            f"{manifest} takes {abridge(joined)} from other tars than a sample's own, and whole "
            "shards would come without those. Use TrainStream, or name the tars themselves."
        )
    if manifest.extras.counts:
        raise ShardpipeError(f"{manifest} has repeats, which need a TrainStream.")
    if excluded := manifest.head.get("excluded"):
        raise ShardpipeError(
            f"{manifest} leaves out {excluded:,} sample(s) by key, which whole shards would bring "
            "back. Use TrainStream, or name the tars themselves."
        )
    used = np.flatnonzero(manifest.shard_samples).tolist()
    return [manifest.shards[i].url for i in used], manifest.shard_samples[used].tolist()
