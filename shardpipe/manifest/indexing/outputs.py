"""Tells the output folder of `precompute` from a folder of tars that is to be indexed."""

import json
import os
import re
from contextlib import suppress

from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.precomputed import RECORD_FORMAT, RECORDS
from shardpipe.storage.address import Address, address, is_remote
from shardpipe.storage.locations.expand import Locations
from shardpipe.storage.sequential import open_sequential

_TAR = re.compile(r"(.*)/(\d{10}-[0-9a-f]{8})\.tar", re.S)


def refuse_output_folders(source: Locations, shards: list[str]) -> None:
    """Their tars alone lack the order, columns and names, and may hold values that are outdated."""
    examples = {match[1]: (shard, match[2]) for shard in shards if (match := _TAR.fullmatch(shard))}
    if not examples:
        return
    entries = source if isinstance(source, list | tuple) else [source]
    named = {_plain(os.fspath(e)) for e in entries if isinstance(e, str | os.PathLike)}
    for folder, (shard, stem) in examples.items():
        if _plain(folder) in named and _has_record(shard, f"{RECORDS}/{stem}.json"):
            raise ShardpipeError(
                printable(
                    f'{folder} is an output of precompute. Pass "{folder}/manifest.json", which '
                    "is there once that call has finished. For the tars alone, without the "
                    f'values\' names and columns, pass "{folder}/*.tar".'
                )
            )


def _plain(location: str) -> str:
    if is_remote(location):
        return address(location).rstrip("/")
    return os.path.realpath(os.path.expanduser(location))


def _has_record(shard: str, name: str) -> bool:
    place = (
        shard.beside(name)
        if isinstance(shard, Address)
        else os.path.join(os.path.dirname(shard), name)
    )
    with suppress(OSError, ValueError, KeyError, TypeError), open_sequential(place) as whole:
        return bool(json.load(whole.file)["format"] == RECORD_FORMAT)
    return False
