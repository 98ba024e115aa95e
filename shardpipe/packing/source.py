"""The command's SOURCE: a folder, a COCO annotation file or a manifest."""

import os
import re
from pathlib import Path

from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.clips import has_clips
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest
from shardpipe.packing.coco import picture_folder, read_coco
from shardpipe.packing.folder import collect_folder
from shardpipe.packing.manifest import collect_manifest
from shardpipe.packing.output import read_annotation_record
from shardpipe.packing.sample import Collection, SourceOptions
from shardpipe.packing.unsupported import TAR, format_of
from shardpipe.storage.address import is_remote, redact
from shardpipe.views.view import View, chosen


def collect(location: str, output: Path, options: SourceOptions) -> Collection:
    """List the samples of any kind of source."""
    path = Path(location).expanduser()
    is_json = os.path.isfile(path) and path.suffix.lower() == ".json"
    if is_json and (coco := read_coco(path)):
        _refuse_flags(
            options, "a COCO file", "where", "yolo", "metadata", "picture_column", "caption_column"
        )
        if options.images and not options.images.is_dir():
            raise ShardpipeError(printable(f"--images {options.images} is no folder."))
        return collect_folder(options.images or picture_folder(coco), output, options, coco)
    if os.path.isdir(path):  # which, unlike `Path.is_dir`, takes a URL too long to be a path
        _refuse_flags(options, "a folder", "images", "where")
        if path.resolve() == output.resolve():
            raise ShardpipeError(
                "The output needs a folder of its own, which may be in the source."
            )
        return collect_folder(path, output, options)
    if not is_manifest(location):
        raise ShardpipeError(
            f"The source is a folder, a COCO file or a manifest, and {redact(location)} is none "
            f"of these: it {_what_else(location)}"
        )
    _refuse_flags(
        options, "a manifest", "caption_column", "picture_column", "metadata", "images", "pair"
    )
    manifest = Manifest(location)
    collection = collect_manifest(chosen(View(manifest), options.where))
    collection.video = options.video or has_clips(manifest)
    collection.declare_masks(options.mask)
    collection.yolo = options.yolo
    if is_json:
        read_annotation_record(path, collection)
    return collection


def _refuse_flags(options: SourceOptions, source: str, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            use = {"images": "a COCO file", "where": "a manifest"}.get(name, "a folder")
            raise ShardpipeError(f"--{name.replace('_', '-')} is for {use}, not for {source}.")


def _what_else(location: str) -> str:
    remote, path = is_remote(location), os.path.expanduser(location)
    form = format_of(location.partition("?")[0] if remote else path)
    shard_pattern = form == TAR and re.search(r"[*?{\[]", path)
    if not (remote or shard_pattern or os.path.exists(path)):
        return "does not exist."
    if form:
        return f"is {form.one}. {form.way_out}"
    if remote:
        return (
            "is a URL that does not end in .json. Copy a folder of pictures to a disk first. For "
            "tar shards, `shardpipe index` writes a manifest."
        )
    if path.lower().endswith((".yaml", ".yml")):
        return "is YAML. For a YOLO dataset, give the pictures' folder of one split, and --yolo."
    return "is a file of another kind. A manifest's name ends in .json."
