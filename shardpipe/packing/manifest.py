"""The samples of a manifest, to be packed again."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from shardpipe.errors import abridge
from shardpipe.manifest.columns import cells_of_array
from shardpipe.manifest.format import NAME
from shardpipe.manifest.main_image import Presence, main_clip, main_image
from shardpipe.manifest.view import View
from shardpipe.packing.keys import unique
from shardpipe.packing.sample import Collection, LooseSample, Members, SourceOptions
from shardpipe.packing.splits import Division, by_column, by_documents, choose_split
from shardpipe.selection.catalog import catalog_of
from shardpipe.storage.reader import Reader

REPEATS = "repeats"  # the column that a saved view's counts become


def collect_manifest(view: View, options: SourceOptions) -> Collection:
    """Keys stay, unless they have a dot or came twice, in shards that may now be one."""
    manifest, numbers = view.manifest, view.numbers(np.arange(len(view)))
    catalog = catalog_of(manifest)
    lost = catalog.lost_extensions()
    extensions = [extension for extension in manifest.fields if extension not in lost]
    presence = Presence(extensions, Presence.of_manifest(manifest).count)
    collection = Collection(
        presence=presence,
        roles={name: role for name, role in manifest.roles.items() if name in extensions},
        latents=catalog.latents(),
        entries=catalog.entries_for_copy(),
        needed={Path(shard.url).resolve() for shard in manifest.shards},
        columns={name: view.cells(name) for name in manifest.extras.columns},
    )
    if lost:
        collection.advice.append(
            "The shards that the values were made from are gone, so the samples are packed "
            f"without their {abridge(lost)}."
        )
    if counts := view.counts:
        rates = counts.rates[view.by_index(counts.group_of)]
        collection.columns[REPEATS] = cells_of_array(REPEATS, rates, view.name_at)
        collection.advice.append(
            f'Each sample is stored once. For the view\'s repeats, use repeat("{REPEATS}").'
        )
    shards = manifest.shards[catalog.optional_shards if lost else 0 :]
    reader = Reader.for_shards(shards)

    def read_json(number: int) -> bytes:
        extent = "json" in extensions and manifest.extents("json", numbers[number : number + 1])[0]
        return reader.read(extent) if extent else b""

    divisions = chain(_divisions(collection), by_documents(len(numbers), read_json))
    kept = np.array(choose_split(divisions, manifest.keys(numbers), options, collection), np.bool_)
    numbers = numbers[kept]
    for name, cells in collection.columns.items():
        collection.columns[name] = cells._replace(
            values=cells.values[kept], present=cells.present[kept]
        )
    names = manifest.keys(numbers)
    keys = unique([_without_dots(name) for name in names])
    renamed = keys != names

    def read(number: int) -> Members:
        members = {NAME: names[number].encode(errors="backslashreplace")} if renamed else {}
        for extension in extensions:
            if extent := manifest.extents(extension, numbers[number : number + 1])[0]:
                members[extension] = reader.read(extent)
        return members

    def find_originals() -> list[str]:
        """An old manifest has no digest, and a mere collision only keeps two samples together."""
        marks: list[object] = list(keys)
        main = main_clip(presence) + main_image(presence, but=collection.roles)
        for extension in reversed(main):
            for number, extent in enumerate(manifest.extents(extension, numbers)):
                if extent:
                    marks[number] = extent.size, extent.crc, extent.digest
        first: dict[object, str] = {}
        for key, mark in sorted(zip(keys, marks, strict=True)):
            first.setdefault(mark, key)
        return [first[mark] for mark in marks]

    collection.samples = [LooseSample(key, key, partial(read, n)) for n, key in enumerate(keys)]
    collection.find_originals = find_originals
    if view.splits:  # so that a second `split` with the default seed is still refused
        collection.entries["splits"] = view.splits
    return collection


def _divisions(collection: Collection) -> Iterator[Division]:
    for name, cells in collection.columns.items():
        if name != "folder":  # which was looked at when the folder was packed
            yield from by_column(
                name, ("" if cell is None else str(cell) for cell in cells.array())
            )


def _without_dots(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")
