"""The samples of a manifest, to be packed again."""

from functools import partial
from pathlib import Path

import numpy as np

from shardpipe.manifest.columns import cells_of_array
from shardpipe.manifest.packed import NAME
from shardpipe.manifest.precomputed import ENTRY as PRECOMPUTED
from shardpipe.packing.advice import Finding
from shardpipe.packing.keys import unique
from shardpipe.packing.sample import Collection, LooseSample, Members
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader
from shardpipe.views.view import View

REPEATS = "repeats"  # the column that a saved view's counts become


def collect_manifest(view: View) -> Collection:
    """Keys stay, unless they have a dot or came twice, in shards that may now be one."""
    manifest, numbers = view.manifest, view.numbers(np.arange(len(view)))
    reader = Reader(UnpackedShards.reserve(manifest.shards, None, None))
    names = manifest.keys(numbers)
    keys = unique([_without_dots(name) for name in names])
    renamed = keys != names

    def read(number: int, found: list[Finding]) -> Members:
        members = {NAME: names[number].encode(errors="backslashreplace")} if renamed else {}
        for extension in manifest.fields:
            if extent := manifest.extents(extension, numbers[number : number + 1])[0]:
                members[extension] = reader.read(extent)
        return members

    def together(*extensions: str) -> bool:
        first, second = (manifest.fields[extension].sample for extension in extensions)
        return first is None or second is None or bool(np.isin(first, second).any())

    collection = Collection(
        [LooseSample(key, key, partial(read, number)) for number, key in enumerate(keys)],
        columns={name: view.cells(name) for name in manifest.extras.columns},
        extensions=list(manifest.fields),
        together=together,
        needed={Path(shard.url).resolve() for shard in manifest.shards},
    )
    if entry := manifest.head.get(PRECOMPUTED):  # without its job, so `precompute` never adds to it
        kept = {name: value for name, value in entry.items() if name != "job"}
        collection.entries[PRECOMPUTED] = kept | {"source_shards": 0}
    if counts := view.counts:
        rates = counts.rates[view.by_index(counts.group_of)]
        collection.columns[REPEATS] = cells_of_array(REPEATS, rates, view.name_at)
        collection.advice.append(
            f'Each sample is stored once. For the view\'s repeats, use repeat("{REPEATS}").'
        )
    return collection


def _without_dots(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")
