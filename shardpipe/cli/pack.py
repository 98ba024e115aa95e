"""Write WebDataset shards and their manifest, from a folder, a COCO file, Parquet or a manifest.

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
import inspect
from collections.abc import Iterator
from typing import Any

from shardpipe.cli.common import AllOf, add_json_flag, at_least, checked_by, show
from shardpipe.cli.stream_flags import BUCKET_FORMS
from shardpipe.errors import abridge, byte_count, printable
from shardpipe.inspection.tables import format_count, format_size, format_table
from shardpipe.manifest.format import ANNOTATION_RECORD
from shardpipe.packing.arguments import parse_count_or_share
from shardpipe.packing.output import CLASSES
from shardpipe.packing.pack import DEFAULT_QUALITY, pack
from shardpipe.ranks.launch import find_ranks

MAX_LISTED_FAULTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "docs/reference/pack.md has the rules for layouts, metadata, splits, labels and resizing."
    )
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a folder, Parquet files, a COCO file or a manifest",
    )
    add("-o", "--output", required=True, metavar="OUT", help="the local folder to write to")
    add(
        "--shard-size",
        type=checked_by(byte_count),
        metavar="SIZE",
        help="the largest size of a shard, unless one sample exceeds it (default: 500MB)",
    )
    add(
        "--shuffle",
        action=argparse.BooleanOptionalAction,
        help="store the training samples in random order, as is the default, since a stream keeps "
        "neighbours together; otherwise they go by name, or in a manifest's order",
    )
    add("--seed", type=int, metavar="N", help="for --shuffle and --val (default: 0)")
    add("--skip-bad", action="store_true", help="list bad samples and go on, instead of stopping")
    add(
        "--overwrite",
        action="store_true",
        help="replace what an earlier run wrote to OUT; this needs room for both copies",
    )
    add(
        "--distributed",
        action="store_true",
        help="share the work among the ranks of torchrun, srun or mpirun, which must all reach OUT",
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
        type=checked_by(parse_count_or_share),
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
    add(
        "--without",
        action="append",
        metavar="NAME",
        help="a member to leave out, as jpg, a precomputed value or a Parquet column. Repeat it "
        "for more",
    )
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
        metavar="FILE",
        help="a CSV, JSON lines or Parquet table of another name",
    )
    add(
        "--picture-column",
        metavar="NAME",
        help="the column with each image's path, from the table's folder (default: file_name); "
        "in Parquet, that of the main image, clip or recording",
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
        metavar="FOLDER",
        help="where a COCO file's images are (default: beside it, or in a folder such as "
        "train2017 or images), or the files that Parquet cells only name",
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
        metavar="NAME",
        help="a mask, whose values stay intact: a suffix, extension, folder or column; in a "
        "manifest, a member such as seg.png. Repeat it for more",
    )
    add(
        "--pair",
        action="append",
        metavar="NAME",
        help="a second image or video, or a depth map, named as for --mask",
    )


def _add_resize_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("resizing ahead of training").add_argument
    add("--resize", metavar="BUCKETS", help=f"store images fitted to their buckets: {BUCKET_FORMS}")
    add(
        "--copy",
        action="append",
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
    """Each flag is the argument of that name, and one that is not given has its default."""
    given = {name: value for name, value in vars(options).items() if value is not None}
    del given["run"], given["json"]
    result = inspect.unwrap(pack)(**given)  # unwrapped, its messages name flags
    if not find_ranks(options.distributed).rank:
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
