"""The command's SOURCE: a folder, Parquet files, a COCO file or a manifest."""

import os
import posixpath
import re
from pathlib import Path

from shardpipe.codecs.table import listed_codec
from shardpipe.dataset.condition import filter_or_refuse
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.main_image import has_clips
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.records import PARQUET
from shardpipe.manifest.view import View
from shardpipe.packing.coco import find_image_folder, read_coco
from shardpipe.packing.collection import Collection, SourceOptions
from shardpipe.packing.files import extension_of, walk_files
from shardpipe.packing.folder import collect_folder
from shardpipe.packing.indexed import collect_manifest
from shardpipe.packing.metadata import METADATA_NAMES
from shardpipe.packing.output import read_annotation_record
from shardpipe.packing.parquet.listing import collect_parquet, embeds_files
from shardpipe.storage.address import has_suffix, is_remote, redact
from shardpipe.storage.filetypes import identify
from shardpipe.storage.locations.expand import expand_files
from shardpipe.storage.tar import why_ignored

MAX_ILLUSTRATIONS = 100  # with more loose images, clips or arrays, a folder is one of those

_A_COCO, _A_FOLDER, _A_MANIFEST, _PARQUET = "a COCO file", "a folder", "a manifest", "Parquet"
# The flags that only some kinds of source take. A refusal names the first kind.
_FLAGS_FOR = {
    **dict.fromkeys(("caption_column", "picture_column"), (_A_FOLDER, _PARQUET)),
    **dict.fromkeys(("crowds", "boxes_on"), (_A_COCO,)),
    "metadata": (_A_FOLDER,),
    "split": (_A_FOLDER, _A_MANIFEST, _PARQUET),
    "yolo": (_A_FOLDER, _A_MANIFEST),
    "images": (_A_COCO, _PARQUET),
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
    if tables := _find_parquet(location, output, options):
        _refuse_flags(options, _PARQUET)
        root = path if os.path.isdir(path) else None
        return collect_parquet(tables, root, options, bool(root) or not _picks_parts(location))
    if os.path.isdir(path):  # which, unlike `Path.is_dir`, takes a URL too long to be a path
        _refuse_flags(options, _A_FOLDER)
        if path.resolve() == output.resolve():
            raise ShardpipeError(
                "The output needs a folder of its own, which may be in the source."
            )
        return collect_folder(path, output, options)
    if not is_manifest(location):
        raise ShardpipeError(
            f"The source is a folder, Parquet, a COCO file or a manifest, and {redact(location)} "
            f"is none of these: it {_describe_source(location)}"
        )
    _refuse_flags(options, _A_MANIFEST)
    manifest = Manifest(location)
    if manifest.extras.windows:
        raise ShardpipeError(
            f"The samples of {redact(location)} are windows, and each would get a copy of its "
            "whole file. Pack the manifest of the files, and index the new shards with --windows."
        )
    collection = collect_manifest(filter_or_refuse(View(manifest), options.where), options)
    collection.video = options.video or has_clips(manifest)
    collection.declare("--mask", options.mask, "mask")
    collection.declare("--pair", options.pair, "picture")
    collection.yolo = options.yolo
    if is_json:
        read_annotation_record(path, collection)
    return collection


def _find_parquet(location: str, output: Path, options: SourceOptions) -> list[str]:
    """The Parquet files that the source stands for, if it is not a source of another kind."""
    path = Path(location).expanduser()
    if os.path.isdir(path):
        return [] if options.metadata else _find_parquet_in(path, output)
    if has_suffix(location, *PARQUET):
        if posixpath.basename(location).lower() in METADATA_NAMES and os.path.isfile(path):
            return []
        return expand_files(location, PARQUET)
    name = location.partition("?")[0] if location.lower().startswith("http") else location
    is_glob = "*" in name
    is_folder = is_remote(name) and not (
        name.lower().startswith(("http", "pipe:")) or identify(name=name)
    )
    if is_manifest(location) or not (is_glob or is_folder) or ".tar" in name.lower():
        return []
    return [url for url in expand_files(location, PARQUET) if has_suffix(url, *PARQUET)]


def _picks_parts(location: str) -> bool:
    """Whether it names Parquet files by their numbers, and so may mean only some of a set."""
    name = posixpath.basename(location.partition("?")[0] if is_remote(location) else location)
    return bool(re.search(r"\d", name.partition("-of-")[0]))


def _find_parquet_in(folder: Path, output: Path) -> list[str]:
    """A dataset's folder may also hold a few images, as for its README."""
    tables, loose = [], 0
    for name in walk_files(folder, avoid=output, in_order=False):
        if posixpath.basename(name).lower() in METADATA_NAMES:
            return []
        if why_ignored(f"./{name}"):
            continue
        if has_suffix(name, *PARQUET):
            tables.append(os.path.abspath(folder / name))
        elif (
            listed_codec(extension_of(name)).has_shape and (loose := loose + 1) > MAX_ILLUSTRATIONS
        ):
            return []
    tables.sort(key=lambda path: path.split("/"))
    return tables if tables and (not loose or embeds_files(tables[0])) else []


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
            "is a URL that does not end in .json or .parquet. Copy a folder of pictures to a disk "
            "first. For tar shards, `shardpipe index` writes a manifest."
        )
    if path.lower().endswith((".yaml", ".yml")):
        return "is YAML. For a YOLO dataset, give the pictures' folder of one split, and --yolo."
    return "is a file of another kind. A manifest's name ends in .json."
