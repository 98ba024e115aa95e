"""Opens the source of a stream or a `Dataset`: a manifest, or tars that are to be indexed."""

import json
import os
import re
from contextlib import suppress

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.format import RECORD_FORMAT, RECORDS, ListInstead
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest, open_if_sound
from shardpipe.storage.address import (
    Address,
    Locations,
    as_path,
    is_remote,
    parse_address,
)
from shardpipe.storage.locations.expand import Expansion
from shardpipe.storage.options import DEFAULT_STORAGE, StorageOptions
from shardpipe.storage.sequential import open_sequential

_PRECOMPUTED_TAR = re.compile(r"(.*)/(\d{10}-[0-9a-f]{8})\.tar", re.S)
_RANKS_TAR = re.compile(r"(.*)/shard-\d{5,}-\d{6,}\.tar", re.S)


def open_source(
    source: Locations,
    storage: StorageOptions = DEFAULT_STORAGE,
    *,
    skip: bool = False,
    video: bool = False,
    dots_start_fields: bool = False,
) -> Manifest:
    """The manifest that `source` names, or that of its tars.

    With `skip`, the damaged samples of such tars are left out. With `video`, a video that cannot
    be read counts as damage. `dots_start_fields` says that `a.0.jpg` is surely the field `0.jpg` of
    the sample `a`.
    """
    if isinstance(source, str | os.PathLike) and is_manifest(as_path("A source", source)):
        with suppress(ListInstead):
            return Manifest(source, storage.signer(), storage.cache)
    signer = storage.signer() if storage.remote.urls else None
    found = Expansion(source, signer)
    refuse_manifests(found.shards)
    _refuse_output_folders(source, found.shards)
    _refuse_folders_with_copies(source, found.shards, storage)
    found.refuse_missing()
    from shardpipe.manifest.indexing.cached import open_tars  # a ready manifest needs no indexer

    return open_tars(found, signer, storage.cache, skip, video, dots_start_fields)


def refuse_manifests(shards: list[str]) -> None:
    if manifests := list(filter(is_manifest, shards)):
        raise ShardpipeError(f"A source is one manifest or a list of tars: {abridge(manifests)}.")


def _refuse_output_folders(source: Locations, shards: list[str]) -> None:
    """Refuse a folder that `precompute` wrote.

    Its tars alone lack the order, columns and names, and may hold values that are outdated.
    """
    examples = {
        match[1]: (shard, match[2])
        for shard in shards
        if (match := _PRECOMPUTED_TAR.fullmatch(shard))
    }
    if not examples:
        return
    named = _named(source)
    for folder, (shard, stem) in examples.items():
        if _normalize(folder) in named and _has_record(shard, f"{RECORDS}/{stem}.json"):
            raise ShardpipeError(
                printable(
                    f'{folder} is an output of precompute. Pass "{folder}/manifest.json", which '
                    "is there once that call has finished. For the tars alone, without the "
                    f'values\' names and columns, pass "{folder}/*.tar".'
                )
            )


def _refuse_folders_with_copies(
    source: Locations, shards: list[str], storage: StorageOptions
) -> None:
    """Refuse a folder in which a `Writer`'s ranks wrote samples twice, as its manifest shows."""
    examples = {match[1]: shard for shard in shards if (match := _RANKS_TAR.fullmatch(shard))}
    named = _named(source) if examples else set()
    for folder, shard in examples.items():
        if _normalize(folder) not in named:
            continue
        manifest = open_if_sound(_beside(shard, "manifest.json"), storage.cache)
        if manifest and (count := manifest.head.get("excluded")):
            raise ShardpipeError(
                printable(
                    f"The tars in {folder} hold {count:,} sample(s) that its manifest leaves out. "
                    f'Pass "{folder}/manifest.json" or, for all that they hold, "{folder}/*.tar".'
                )
            )


def _named(source: Locations) -> set[str]:
    entries = source if isinstance(source, list | tuple) else [source]
    return {_normalize(os.fspath(e)) for e in entries if isinstance(e, str | os.PathLike)}


def _normalize(location: str) -> str:
    if is_remote(location):
        return parse_address(location).rstrip("/")
    return os.path.realpath(os.path.expanduser(location))


def _beside(shard: str, name: str) -> str:
    if isinstance(shard, Address):
        return shard.beside(name)
    return os.path.join(os.path.dirname(shard), name)


def _has_record(shard: str, name: str) -> bool:
    place = _beside(shard, name)
    with suppress(OSError, ValueError, KeyError, TypeError), open_sequential(place) as whole:
        return bool(json.load(whole.file)["format"] == RECORD_FORMAT)
    return False
