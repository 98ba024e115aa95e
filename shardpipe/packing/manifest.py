"""The samples of a manifest, to be packed again."""

from functools import partial
from pathlib import Path

import numpy as np

from shardpipe.manifest.packed import NAME
from shardpipe.manifest.read import Manifest
from shardpipe.packing.advice import Finding
from shardpipe.packing.keys import unique
from shardpipe.packing.sample import Collection, LooseSample, Members
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader


def collect_manifest(manifest: Manifest) -> Collection:
    """Keys stay, unless they have a dot or came twice, in shards that may now be one."""
    reader = Reader(UnpackedShards.reserve(manifest.shards, None, None))
    names = manifest.keys(np.arange(len(manifest)))
    keys = unique([_without_dots(name) for name in names])
    renamed = keys != names

    def read(number: int, found: list[Finding]) -> Members:
        members = {NAME: names[number].encode(errors="backslashreplace")} if renamed else {}
        for extension in manifest.fields:
            if extent := manifest.extents(extension, np.array([number]))[0]:
                members[extension] = reader.read(extent)
        return members

    def together(*extensions: str) -> bool:
        first, second = (manifest.fields[extension].sample for extension in extensions)
        return first is None or second is None or bool(np.isin(first, second).any())

    return Collection(
        [LooseSample(key, key, partial(read, number)) for number, key in enumerate(keys)],
        extensions=list(manifest.fields),
        together=together,
        needed={Path(shard.url).resolve() for shard in manifest.shards},
    )


def _without_dots(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")
