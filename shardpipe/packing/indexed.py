"""The samples of a manifest, which are packed again."""

import hashlib
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, compress
from pathlib import Path

import numpy as np

from shardpipe.arrays import Ints, chunks_of
from shardpipe.errors import abridge
from shardpipe.manifest.columns import cells_of_array
from shardpipe.manifest.format import NAME, PRECOMPUTED
from shardpipe.manifest.main_image import Presence, main_members
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import View
from shardpipe.packing.collection import (
    Collection,
    LooseSample,
    Measure,
    Members,
    SourceOptions,
    find_unwanted,
    size_in_tar,
)
from shardpipe.packing.copies import find_firsts, remember_copies
from shardpipe.packing.files import make_unique
from shardpipe.packing.metadata import FOLDER
from shardpipe.packing.splits import SplitDeclaration, by_column, by_documents, choose_split
from shardpipe.packing.spool import HELD, Spool
from shardpipe.selection.catalog import catalog_of
from shardpipe.storage.reader import Reader
from shardpipe.storage.tar_writer import replace_dots

REPEATS = "repeats"  # the column that a saved view's counts become


def collect_manifest(view: View, options: SourceOptions) -> Collection:
    """Keys stay, unless they have a dot or came twice, in shards that may now be one."""
    manifest, numbers = view.manifest, view.numbers(np.arange(len(view)))
    catalog = catalog_of(manifest)
    lost = catalog.lost_extensions()
    readable = [extension for extension in manifest.fields if extension not in lost]
    members = {extension: (extension,) for extension in manifest.fields}
    unwanted = find_unwanted(options.without, {**members, **catalog.values})
    extensions = [extension for extension in readable if extension not in unwanted]
    count = Presence.of_manifest(manifest).count
    collection = Collection(
        presence=Presence(extensions, count),
        roles={name: role for name, role in manifest.roles.items() if name in extensions},
        latents=catalog.latents(),
        values=dict(catalog.values),
        entries=catalog.entries_for_copy(),
        needed={Path(shard.url).resolve() for shard in manifest.shards},
        columns={name: view.cells(name) for name in manifest.extras.columns},
    )
    _leave_out(collection, unwanted)
    if missed := [extension for extension in lost if extension not in unwanted]:
        collection.advice.append(
            "The shards that the values were made from are gone, so the samples are packed "
            f"without their {abridge(missed)}."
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
        extent = "json" in readable and manifest.extents("json", numbers[number : number + 1])[0]
        return reader.read(extent) if extent else b""

    declarations = chain(_splits_by_column(collection), by_documents(len(numbers), read_json))
    chunks = chunks_of(len(numbers), HELD)
    names = Spool(key for some in chunks for key in manifest.keys(numbers[some]))
    kept = choose_split(declarations, names, options, collection)
    numbers = numbers[kept]
    for name, cells in collection.columns.items():
        collection.columns[name] = cells._replace(
            values=cells.values[kept], present=cells.present[kept]
        )
    names = Spool(compress(names, kept))
    keys = make_unique(Spool(map(replace_dots, names)))
    renamed = any(map(operator.ne, keys, names))

    def read(number: int, members: Members) -> Members:
        for extension in extensions:
            if extent := manifest.extents(extension, numbers[number : number + 1])[0]:
                members[extension] = reader.read(extent)
        if not members:
            raise ValueError("it has no member that is to be packed")
        return members

    def sample(number: int) -> LooseSample:
        key = keys[number]
        members = {NAME: names[number].encode(errors="backslashreplace")} if renamed else {}
        return LooseSample(key, key, partial(read, number, members))

    main = main_members(Presence(readable, count), but=manifest.roles)

    def find_originals() -> Iterator[str]:
        return find_firsts(keys, Spool(_mark_images(manifest, main, numbers)))

    collection.keys, collection.sample = keys, sample
    collection.measure = partial(_measure, manifest, extensions, numbers)
    collection.find_originals = find_originals
    if unwanted.intersection(main):
        remember_copies(collection)
    if view.splits:  # so that a second `split` with the default seed is still refused
        collection.entries["splits"] = view.splits
    return collection


def _splits_by_column(collection: Collection) -> Iterator[SplitDeclaration]:
    for name, cells in collection.columns.items():
        if name != FOLDER:  # which was looked at when the folder was packed
            texts = ("" if cell is None else str(cell) for cell in cells.array())
            yield from by_column(name, texts)


def _mark_images(manifest: Manifest, main: Sequence[str], numbers: Ints) -> Iterator[str]:
    """An old manifest has no digest, and a mere collision only keeps two samples together."""
    for some in chunks_of(len(numbers), HELD):
        extents = [manifest.extents(extension, numbers[some]) for extension in main]
        for number, *own in zip(range(some.start, some.stop), *extents, strict=True):
            image = next(filter(None, own), None)
            yield str((image.size, image.crc, image.digest) if image else number)


def _measure(manifest: Manifest, extensions: list[str], numbers: Ints) -> Measure:
    """The tables hold each member's checksum, so they change with any that can be read."""
    sizes = np.zeros(len(numbers), np.int64)
    for extension in extensions:
        table = manifest.fields[extension]
        for some in chunks_of(len(numbers), HELD):
            rows = table.rows(numbers[some])
            sizes[some][rows >= 0] += size_in_tar(table.size[rows[rows >= 0]].astype(np.int64))
    version = hashlib.sha256(repr((manifest.head["tables"]["crc32"], extensions)).encode())
    version.update(numbers.tobytes())
    return Measure(version.hexdigest(), sizes)


def _leave_out(collection: Collection, unwanted: set[str]) -> None:
    """A precomputed value with no member left is no longer one of the copy's."""
    collection.leave_out(unwanted)
    gone = {name for name, own in collection.values.items() if own and unwanted.issuperset(own)}
    if not gone:
        return
    collection.latents = [name for name in collection.latents if name not in gone]
    collection.values = {n: own for n, own in collection.values.items() if n not in gone}
    entry = collection.entries[PRECOMPUTED]
    entry["values"] = {name: own for name, own in entry["values"].items() if name not in gone}
    if "aligned" in entry:
        entry["aligned"] = collection.latents
