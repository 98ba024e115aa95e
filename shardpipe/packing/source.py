"""The command's SOURCE: a folder, a COCO file or a manifest, whose samples are listed here."""

import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from shardpipe.dataset.condition import filter_or_refuse
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.columns import cells_of_array
from shardpipe.manifest.format import NAME
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.main_image import Presence, has_clips, main_clip, main_image
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import View
from shardpipe.packing.coco import find_image_folder, read_coco
from shardpipe.packing.collection import Collection, LooseSample, Members, SourceOptions
from shardpipe.packing.files import make_unique
from shardpipe.packing.folder import collect_folder
from shardpipe.packing.metadata import FOLDER
from shardpipe.packing.output import read_annotation_record
from shardpipe.packing.splits import SplitDeclaration, by_column, by_documents, choose_split
from shardpipe.selection.catalog import catalog_of
from shardpipe.storage.address import is_remote, redact
from shardpipe.storage.filetypes import identify
from shardpipe.storage.reader import Reader
from shardpipe.storage.tar_writer import replace_dots

REPEATS = "repeats"  # the column that a saved view's counts become

_A_COCO, _A_FOLDER, _A_MANIFEST = "a COCO file", "a folder", "a manifest"
# The flags that only some kinds of source take. A refusal names the first kind.
_FLAGS_FOR = {
    **dict.fromkeys(("caption_column", "picture_column", "metadata"), (_A_FOLDER,)),
    **dict.fromkeys(("split", "yolo"), (_A_FOLDER, _A_MANIFEST)),
    **dict.fromkeys(("images", "crowds", "boxes_on"), (_A_COCO,)),
    "where": (_A_MANIFEST,),
}
_WAYS_ON = {
    "tar": "For tar shards, run `shardpipe index` and pack their manifest.",
    "archive": "Unpack it, and pack the folder.",
    "table": "Give the folder of the pictures, and the table as --metadata.",
    "picture": "Give the folder that holds it.",
    "video": "Give the folder that holds it.",
}


def collect(location: str, output: Path, options: SourceOptions) -> Collection:
    """List the samples of any kind of source."""
    path = Path(location).expanduser()
    is_json = os.path.isfile(path) and path.suffix.lower() == ".json"
    if is_json and (coco := read_coco(path)):
        _refuse_flags(options, _A_COCO)
        if options.images and not options.images.is_dir():
            raise ShardpipeError(printable(f"--images {options.images} is no folder."))
        return collect_folder(options.images or find_image_folder(coco), output, options, coco)
    if os.path.isdir(path):  # which, unlike `Path.is_dir`, takes a URL too long to be a path
        _refuse_flags(options, _A_FOLDER)
        if path.resolve() == output.resolve():
            raise ShardpipeError(
                "The output needs a folder of its own, which may be in the source."
            )
        return collect_folder(path, output, options)
    if not is_manifest(location):
        raise ShardpipeError(
            f"The source is a folder, a COCO file or a manifest, and {redact(location)} is none "
            f"of these: it {_describe_source(location)}"
        )
    _refuse_flags(options, _A_MANIFEST)
    manifest = Manifest(location)
    if manifest.extras.windows:
        raise ShardpipeError(
            f"The samples of {redact(location)} are windows, and each would get a copy of its "
            "whole file. Pack the manifest of the files, and index the new shards with --windows."
        )
    collection = _collect_manifest(filter_or_refuse(View(manifest), options.where), options)
    collection.video = options.video or has_clips(manifest)
    collection.declare("--mask", options.mask, "mask")
    collection.declare("--pair", options.pair, "picture")
    collection.yolo = options.yolo
    if is_json:
        read_annotation_record(path, collection)
    return collection


def _collect_manifest(view: View, options: SourceOptions) -> Collection:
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

    declarations = chain(_splits_by_column(collection), by_documents(len(numbers), read_json))
    kept = np.array(
        choose_split(declarations, manifest.keys(numbers), options, collection), np.bool_
    )
    numbers = numbers[kept]
    for name, cells in collection.columns.items():
        collection.columns[name] = cells._replace(
            values=cells.values[kept], present=cells.present[kept]
        )
    names = manifest.keys(numbers)
    keys = make_unique([replace_dots(name) for name in names])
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


def _splits_by_column(collection: Collection) -> Iterator[SplitDeclaration]:
    for name, cells in collection.columns.items():
        if name != FOLDER:  # which was looked at when the folder was packed
            yield from by_column(
                name, ("" if cell is None else str(cell) for cell in cells.array())
            )


def _refuse_flags(options: SourceOptions, source: str) -> None:
    for name, kinds in _FLAGS_FOR.items():
        if getattr(options, name) and source not in kinds:
            raise ShardpipeError(f"--{name.replace('_', '-')} is for {kinds[0]}, not for {source}.")


def _describe_source(location: str) -> str:
    remote, path = is_remote(location), os.path.expanduser(location)
    name = location.partition("?")[0] if remote else path
    what = identify(name=re.sub(r"(?i)(?<=\.tar)\.\w+$", "", name))
    shard_pattern = what and what.kind == "tar" and re.search(r"[*?{\[]", path)
    if not (remote or shard_pattern or os.path.exists(path)):
        return "does not exist."
    if what:
        return f"is {what.name}. {_WAYS_ON.get(what.kind, '')}".strip()
    if remote:
        return (
            "is a URL that does not end in .json. Copy a folder of pictures to a disk first. For "
            "tar shards, `shardpipe index` writes a manifest."
        )
    if path.lower().endswith((".yaml", ".yml")):
        return "is YAML. For a YOLO dataset, give the pictures' folder of one split, and --yolo."
    return "is a file of another kind. A manifest's name ends in .json."
