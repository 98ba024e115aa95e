"""Write WebDataset shards and their manifest, from a folder, a COCO file or a manifest.

The folder holds images or videos. It may have caption files beside them, a subfolder for each
class, or a metadata.jsonl, metadata.csv or metadata.parquet with a column file_name. The last line
of the output gives the fields= that reads the shards.

examples:
  shardpipe pack photos -o shards --val 2%
  shardpipe pack shards/manifest.json -o shards-512 --resize 512
  shardpipe pack dataset/images/train -o shards --yolo
  shardpipe pack coco/annotations/instances_train2017.json -o shards
  shardpipe pack scenes -o shards --mask mask --pair depth
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardpipe.cli.common import AllOf, add_json_flag, at_least, progress, show
from shardpipe.cli.stream_flags import BUCKET_FORMS, parse_buckets
from shardpipe.codecs.video.codec import import_pyav
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.inspection.tables import format_count, format_size, format_table
from shardpipe.machine import default_threads
from shardpipe.manifest.format import ANNOTATION_RECORD
from shardpipe.packing.collection import SourceOptions, parse_members
from shardpipe.packing.output import CLASSES, check_free
from shardpipe.packing.pack import PackSettings, pack
from shardpipe.packing.resize import Resizer
from shardpipe.packing.source import collect

DEFAULT_QUALITY = 90
MAX_LISTED_FAULTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "docs/reference/pack.md has the rules for layouts, metadata, splits, labels and resizing."
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder of images or videos, a COCO file or a manifest")
    add("-o", "--output", required=True, metavar="OUT", help="the local folder to write to")
    add(
        "--shard-size",
        type=_byte_count,
        default="500MB",
        metavar="SIZE",
        help="the largest size of a shard, unless one sample exceeds it (default: 500MB)",
    )
    add(
        "--shuffle",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="store the training samples in random order, as is the default, since a stream keeps "
        "neighbours together; otherwise they go by name, or in a manifest's order",
    )
    add("--seed", type=int, default=0, metavar="N", help="for --shuffle and --val (default: 0)")
    add("--skip-bad", action="store_true", help="list bad samples and go on, instead of stopping")
    add(
        "--overwrite",
        action="store_true",
        help="replace what an earlier run wrote to OUT; this needs room for both copies",
    )
    add_json_flag(parser)
    _add_sample_arguments(parser)
    _add_label_arguments(parser)
    _add_resize_arguments(parser)


def _add_sample_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which samples")
    add = group.add_argument
    add(
        "--val",
        type=_count_or_share,
        default=0,
        metavar="AMOUNT",
        help="images to set aside in OUT/val.json, as 500, 0.02 or 2%%; all captions and exact "
        "copies of an image stay together",
    )
    add(
        "--where",
        action=AllOf,
        metavar="CONDITION",
        help="only the samples of a manifest that meet it, as 'score > 5'",
    )
    add("--video", action="store_true", help="pack videos too, where the folder has images")
    add("--unpaired", action="store_true", help="make samples of files that are named like masks")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--split",
        metavar="NAME",
        help="pack only this split, or the images that this file lists by name or path",
    )
    add("--allow-splits", action="store_true", help="pack all of the source's splits together")


def _add_label_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("captions, boxes and masks").add_argument
    add(
        "--metadata",
        type=_path,
        metavar="FILE",
        help="a CSV, JSON lines or Parquet table of another name",
    )
    add(
        "--picture-column",
        metavar="NAME",
        help="the column with each image's path, from the table's folder (default: file_name)",
    )
    add(
        "--caption-column",
        metavar="NAME",
        help="the column that becomes txt, or '' for none (default: text, caption or prompt)",
    )
    add(
        "--yolo",
        action="store_true",
        help="take boxes from YOLO label files; in a manifest, from text of any extension",
    )
    add(
        "--images",
        type=_path,
        metavar="FOLDER",
        help="where a COCO file's images are (default: beside it, or in a folder such as "
        "train2017 or images)",
    )
    add(
        "--crowds",
        choices=("apart", "objects"),
        help="what a COCO file's iscrowd marks; needed where most annotations have it",
    )
    add(
        "--boxes-on",
        choices=("upright", "stored"),
        help="the image that COCO boxes were drawn on, where its EXIF tag leaves that open",
    )
    add(
        "--mask",
        action="append",
        default=[],
        metavar="NAME",
        help="a mask, whose values stay intact: a suffix, extension, folder or column; in a "
        "manifest, a member such as seg.png. Repeat it for more",
    )
    add(
        "--pair",
        action="append",
        default=[],
        metavar="NAME",
        help="a second image or video, or a depth map, named as for --mask",
    )


def _add_resize_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("resizing ahead of training").add_argument
    add("--resize", metavar="BUCKETS", help=f"store images fitted to their buckets: {BUCKET_FORMS}")
    add(
        "--copy",
        action="append",
        default=[],
        metavar="EXT",
        help="a member that --resize is to copy as it is, so that it still describes the original",
    )
    add(
        "--quality",
        type=at_least(1),
        metavar="N",
        help=f"of the JPEGs that --resize writes, up to 100 (default: {DEFAULT_QUALITY}); from 95 "
        "up, colour is stored at full resolution and decodes more slowly",
    )


def run(options: argparse.Namespace) -> int:
    if options.quality and not (options.resize and options.quality <= 100):
        raise ShardpipeError("--quality is a number from 1 to 100, and needs --resize.")
    if "://" in options.output:
        raise ShardpipeError("The output is a local folder, not a URL. Copy it there afterwards.")
    buckets = options.resize and parse_buckets(options.resize)[0]
    output = Path(options.output).expanduser()
    copied = parse_members(options.copy)
    if copied and not buckets:
        raise ShardpipeError("--copy needs --resize. Without it, all bytes are copied as they are.")
    reading = SourceOptions(**{name: getattr(options, name) for name in SourceOptions._fields})
    collection = collect(options.source, output, reading)
    if collection.video:
        import_pyav()
    check_free(output, options.overwrite, collection.needed)

    quality = options.quality or DEFAULT_QUALITY
    settings = PackSettings(
        shard_size=options.shard_size,
        shuffle=options.shuffle,
        seed=options.seed,
        val=options.val,
        resizer=Resizer(collection, buckets, quality, copied) if buckets else None,
        skip_bad=options.skip_bad,
        threads=default_threads(1),
    )
    with progress(len(collection.samples), "samples") as bar:
        result = pack(collection, output, settings, bar.update)
    show(result, options.json, _lines)
    return 0


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for split in result["splits"].values():
        total = split["samples"]
        yield (
            f"Wrote {split['manifest']}: {format_count(total, 'sample')} in "
            f"{format_count(split['shards'], 'shard')}, {format_size(split['bytes'])}."
        )
        yield from format_table(
            [
                (name, f"{count:,}", f"{count / total:.0%}")
                for name, count in split["fields"].items()
            ]
        )
    if classes := result["classes"]:
        yield f"Classes: {len(classes):,}, named in {CLASSES}: {abridge(classes, 5)}"
    if empty := result["empty_classes"]:
        yield f"Classes that have a number but no sample: {abridge(empty)}"
    if names := list(result["box_classes"].values()):
        yield f"Classes of boxes: {len(names):,}, named in {ANNOTATION_RECORD}: {abridge(names, 5)}"
    for why, note in result["ignored"].items():
        yield f"Ignored {why}: {note['count']:,}, such as {printable(note['first'])}"
    if faults := result["left_out"]:
        yield f"Left out {format_count(len(faults), 'sample')}:"
        yield from (f"  {fault}" for fault in faults[:MAX_LISTED_FAULTS])
        if len(faults) > MAX_LISTED_FAULTS:
            yield "  and more, which --json lists"
    yield from result["advice"]
    yield f"Read it with {result['read_with']}"


def _path(text: str) -> Path:
    return Path(text).expanduser()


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
