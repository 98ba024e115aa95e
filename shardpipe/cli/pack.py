"""Write WebDataset shards and their manifest, from a folder of pictures or from a manifest.

The folder may have caption files beside the pictures, a subfolder for each class, or a
metadata.jsonl or metadata.csv with a column file_name.

examples:
  shardpipe pack photos -o shards --shuffle --val 2%
  shardpipe pack shards/manifest.json -o shards-512 --resize 512
"""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardpipe.cli.common import add_json_flag, at_least, progress, show, size, table
from shardpipe.cli.source import BUCKET_FORMS, parse_buckets
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.inspection.wording import counted
from shardpipe.machine import default_threads
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest
from shardpipe.packing.folder import collect_folder
from shardpipe.packing.unsupported import TAR, format_of
from shardpipe.packing.manifest import collect_manifest
from shardpipe.packing.output import CLASSES, check_free
from shardpipe.packing.sample import Collection
from shardpipe.storage.address import is_remote, redact

DEFAULT_QUALITY = 90
MAX_LISTED_FAULTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder of pictures, or a manifest")
    add("-o", "--output", required=True, metavar="OUT", help="the folder to write to")
    add(
        "--shard-size",
        type=_byte_count,
        default="500MB",
        metavar="SIZE",
        help="the most that a shard may take (default: 500MB)",
    )
    add("--shuffle", action="store_true", help="store the training samples in random order")
    add(
        "--val",
        type=_count_or_share,
        default=0,
        metavar="AMOUNT",
        help="pictures to set aside in OUT/val.json: 500, 0.02 or 2%%",
    )
    add("--seed", type=int, default=0, metavar="N", help="for --shuffle and --val (default: 0)")
    add(
        "--resize",
        metavar="BUCKETS",
        help=f"store pictures fitted to their buckets: {BUCKET_FORMS}",
    )
    add(
        "--mask",
        action="append",
        default=[],
        metavar="EXT",
        help="a member whose values --resize must keep intact, as seg.png",
    )
    add(
        "--quality",
        type=at_least(1),
        metavar="N",
        help=f"of the JPEGs that --resize writes, up to 100 (default: {DEFAULT_QUALITY})",
    )
    add(
        "--caption-column",
        metavar="NAME",
        help="of the metadata (default: text, caption or prompt)",
    )
    add(
        "--allow-splits",
        action="store_true",
        help="treat folders such as train and val as any others",
    )
    add("--skip-bad", action="store_true", help="pack what is sound, and list what is left out")
    add("--overwrite", action="store_true", help="replace what an earlier run wrote to OUT")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    if options.quality and not (options.resize and options.quality <= 100):
        raise ShardpipeError("--quality is a number from 1 to 100, and needs --resize.")
    if "://" in options.output:
        raise ShardpipeError("The output is a local folder, not a URL. Copy it there afterwards.")
    buckets = options.resize and parse_buckets(options.resize)[0]
    output = Path(options.output).expanduser()
    collection = _collect(options.source, output, options.caption_column, options.allow_splits)
    check_free(output, options.overwrite, collection.shards)
    masks = frozenset(extension.strip(" .").lower() for extension in options.mask)
    if masks and not buckets:
        raise ShardpipeError("--mask needs --resize. Without it, all bytes are copied as they are.")

    # These bring in torch, which neither --help nor a mistake above should wait for.
    from shardpipe.packing.pack import Settings, pack
    from shardpipe.packing.resize import Resizer

    quality = options.quality or DEFAULT_QUALITY
    settings = Settings(
        shard_size=options.shard_size,
        shuffle=options.shuffle,
        seed=options.seed,
        val=options.val,
        resizer=Resizer(collection, buckets, quality, masks) if buckets else None,
        masks=masks,
        skip_bad=options.skip_bad,
        threads=default_threads(1),
    )
    with progress(len(collection.samples), "samples") as bar:
        result = pack(collection, output, settings, bar.update)
    show(result, options.json, _lines)
    return 0


def _collect(
    location: str, output: Path, caption_column: str | None, allow_splits: bool
) -> Collection:
    path = Path(location).expanduser()
    if os.path.isdir(path):  # which, unlike `Path.is_dir`, takes a URL too long to be a path
        if path.resolve() == output.resolve():
            raise ShardpipeError(
                "The output needs a folder of its own, which may be in the source."
            )
        return collect_folder(path, output, caption_column, allow_splits)
    if not is_manifest(location):
        raise ShardpipeError(
            f"The source is a folder or a manifest, and {redact(location)} is neither: it "
            f"{_what_else(location)}"
        )
    if caption_column:
        raise ShardpipeError("--caption-column is for a folder with metadata, not for a manifest.")
    return collect_manifest(Manifest(location))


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
    return "is a file of another kind. A manifest's name ends in .json."


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for split in result["splits"].values():
        total = split["samples"]
        yield (
            f"Wrote {split['manifest']}: {counted(total, 'sample')} in "
            f"{counted(split['shards'], 'shard')}, {size(split['bytes'])}."
        )
        yield from table(
            [
                (name, f"{count:,}", f"{count / total:.0%}")
                for name, count in split["fields"].items()
            ]
        )
    if classes := result["classes"]:
        yield f"Classes: {len(classes):,}, named in {CLASSES}: {abridge(classes, 5)}"
    if empty := result["empty_classes"]:
        yield f"Classes that have a number but no sample: {abridge(empty)}"
    for why, note in result["ignored"].items():
        yield f"Ignored {why}: {note['count']:,}, such as {printable(note['first'])}"
    if faults := result["left_out"]:
        yield f"Left out {counted(len(faults), 'sample')}:"
        yield from (f"  {fault}" for fault in faults[:MAX_LISTED_FAULTS])
        if len(faults) > MAX_LISTED_FAULTS:
            yield "  and more, which --json lists"
    yield from result["advice"]


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*)\s*([kmgt])(i?)b?\s*", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 1GiB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def _count_or_share(text: str) -> int | float:
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", text)
    if match and match[1].isdecimal() and not match[2]:
        return int(match[1])
    if match and (share := float(match[1]) / (100 if match[2] else 1)) < 1:
        return share
    raise argparse.ArgumentTypeError(f"must be a count, or a share as 0.02 or 2%, not {text!r}")
