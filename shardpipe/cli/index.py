"""Scan tar shards and write their manifest. The tars are only read.

Each shard's scan is cached, so you can interrupt the command, and another run reads only new or
changed shards. It lists every error by shard, key and cause, and then exits with status 1 and
leaves an existing manifest as it was.

examples:
  shardpipe index 'data/train-{000..127}.tar' -o train.json
  shardpipe index 'laion/*.tar' -o laion.json --column json.aesthetic --table 'laion/*.parquet'
"""

import argparse
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from shardpipe.arrays import tally
from shardpipe.codecs.table import has_frames, listed_codec
from shardpipe.codecs.video.timing import clip_columns
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.machine import launched_as
from shardpipe.manifest.indexing.build import build_manifest
from shardpipe.manifest.keys import read_keys
from shardpipe.manifest.read import Manifest
from shardpipe.storage.address import has_suffix, redact
from shardpipe.storage.filetypes import SHARD_SUFFIXES
from shardpipe.storage.locations.expand import allow_pipe
from shardpipe.storage.locations.splits import refuse_several_splits

MAX_LISTED_FIELDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "urls",
        nargs="+",
        metavar="URL",
        help="a tar, folder, glob, brace pattern, :: list, .txt list, or the JSON list of timm "
        "(_info.json#SPLIT), Cosmos or wids; on a disk or in a store",
    )
    add(
        "-o",
        "--output",
        required=True,
        metavar="FILE.json",
        help="the manifest; its .tables file is written beside it",
    )
    add(
        "--skip-bad",
        action="store_true",
        help="leave out damaged samples and shards instead of failing, and record them",
    )
    add(
        "--split",
        choices=("first", "last"),
        help="the dot of a file name at which the extension begins (default: the first, if the "
        "names leave no doubt)",
    )
    add(
        "--video",
        action="store_true",
        help="make a video that cannot be read an error; videos are indexed whenever PyAV is "
        "installed",
    )
    add(
        "--join",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="parallel tars, whose members join the samples by key as NAME.EXTENSION (repeatable)",
    )
    add(
        "--column",
        action="append",
        default=[],
        metavar="MEMBER.PATH",
        help="a value to record for each sample, to filter and weigh by: cls, json.aesthetic or "
        "NAME=json.a.b (repeatable)",
    )
    add(
        "--table",
        action="append",
        metavar="FILES",
        help="Parquet, CSV or JSON Lines with more columns, joined by their column key; URL may "
        "then be a manifest, and no shard is read (repeatable)",
    )
    add(
        "--windows",
        metavar="MEMBER.PATH",
        help="a list in each sample's JSON to record for Dataset.windows(), as json.scenes; its "
        "items have start and end in seconds, or start_frame and end_frame",
    )
    add(
        "--keep",
        action="append",
        metavar="FILE",
        help="index only the keys in this text file, one on each line (repeatable)",
    )
    add(
        "--exclude",
        action="append",
        metavar="FILE",
        help="leave out the keys in this text file, one on each line (repeatable)",
    )
    add("--missing-ok", action="store_true", help="accept a list of keys that matches no sample")
    add(
        "--allow-splits", action="store_true", help="accept shards of several splits as one dataset"
    )
    add(
        "--allow-overlap",
        action="store_true",
        help="accept shards that are copies, or have the same keys, as separate samples",
    )
    add("--workers", type=int, metavar="N", help="processes that scan (default: one for each core)")
    add(
        "--distributed",
        action="store_true",
        help="share the scanning among the ranks of torchrun, srun or mpirun",
    )
    add("--allow-pipe", action="store_true", help="let pipe: locations run their shell commands")


def run(options: argparse.Namespace) -> int:
    start = time.perf_counter()
    joins: dict[str, list[str]] = {}
    for text in options.join:
        name, _, url = text.partition("=")
        if not url:
            raise ShardpipeError(f"--join takes NAME=URL, such as captions=a.tar, not {text!r}.")
        joins.setdefault(name, []).append(url)
    tars = [url for url in options.urls if has_suffix(url, *SHARD_SUFFIXES) and os.path.isfile(url)]
    if tars and not options.allow_splits:  # the shell may have made these from one glob
        refuse_several_splits("The list of tars", list(map(os.path.abspath, tars)))
    path = build_manifest(
        allow_pipe(options.urls) if options.allow_pipe else options.urls,
        options.output,
        skip_bad=options.skip_bad,
        split=options.split,
        workers=options.workers,
        join=joins,
        columns=options.column,
        table=options.table,
        windows=options.windows,
        keep=options.keep and _read_key_files(options.keep),
        exclude=_read_key_files(options.exclude or []),
        distributed=options.distributed,
        video=options.video,
        allow_splits=options.allow_splits,
        allow_overlap=options.allow_overlap,
        missing_ok=options.missing_ok,
    )
    if options.distributed and (launched_as() or [0])[0]:
        return 0  # rank 0 writes the manifest
    print(f"Wrote {redact(options.output)} in {time.perf_counter() - start:.1f} s.")
    print(*summary(Manifest(path)), sep="\n")
    return 0


def _read_key_files(files: list[str]) -> list[str]:
    return [key for file in files for key in read_keys("A list of keys", file)]


def summary(manifest: Manifest) -> list[str]:
    head = manifest.head
    size = tqdm.format_sizeof(
        sum(shard.size or shard.unpacked_size for shard in manifest.shards), "B"
    )
    lines = [f"  {len(manifest):,} samples in {len(manifest.shards):,} shard(s), {size}"]
    extensions = sorted(manifest.fields, key=lambda name: -len(manifest.fields[name].size))
    for extension in extensions[:MAX_LISTED_FIELDS]:
        count = len(manifest.fields[extension].size)
        line = f"  {printable(extension):<14}{count:>13,}  {_describe_shapes(manifest, extension)}"
        lines.append(line.rstrip())
    if rare := extensions[MAX_LISTED_FIELDS:]:
        lines.append(f"  rarer fields: {abridge(rare, 5)}")
    if columns := manifest.extras.columns:
        lines.append(f"  columns: {abridge(sorted(columns), 30)}")
    if listed := manifest.extras.window_list:
        place = printable(f"{listed.form.member}.{listed.form.path}".rstrip("."))
        lines.append(f"  {len(listed.start):,} window(s) in {place}")
    for why, note in head["ignored"].items():
        lines.append(f"  ignored: {note['count']:,} {why}, such as {printable(note['first'])}")
    if "excluded" in head:
        lines.append(f"  {head['excluded']:,} sample(s) left out by key")
    if empty := int((~manifest.shard_used).sum()):
        lines.append(f"  {empty:,} shard(s) hold no sample")
    if packed := manifest.compressed_shards:
        lines.append(f"  {packed:,} compressed shard(s), which a run unpacks once into the cache")
    if head["left_out"]:
        lines.append(
            f'  {len(head["left_out"]):,} fault(s) skipped: see "left_out" in the manifest'
        )
    return lines


def _describe_shapes(manifest: Manifest, extension: str) -> str:
    column = manifest.fields[extension].shape
    if column is None:
        why = "as bytes (no PyAV, or none can be read: --video says which)"
        return why if has_frames(extension) else ""
    counts = tally(column, len(manifest.shape_sides))
    used = 1 + np.flatnonzero(counts[1:])  # shape 0 is none
    codec = listed_codec(extension)
    if not len(used):
        return ""
    if codec.has_sound:
        samples, rate, _ = manifest.shape_sides[used, :3].T
        unread = f"; {counts[0]:,} cannot be read (verify --decode says why)" if counts[0] else ""
        return f"{_describe_ranges({'seconds': samples / rate, 'Hz': rate})}{unread}"
    if not codec.spatial:
        only = f"shape {codec.describe(manifest.shape(used[0]))}"
        return only if len(used) == 1 else f"{len(used):,} shapes"
    sides = manifest.shape_sides[used]
    sizes = sorted(dict.fromkeys(map(tuple, sides[:, :2].tolist())), key=math.prod)
    least, most = (codec.describe(size) for size in (sizes[0], sizes[-1]))
    line = f"all {least}" if len(sizes) == 1 else f"{len(sizes):,} sizes, {least} to {most}"
    if not codec.has_frames:
        return line
    unread = f"; {counts[0]:,} cannot be read (--video says why)" if counts[0] else ""
    return f"{line}; {_describe_ranges(clip_columns(sides))}{unread}"


def _describe_ranges(columns: Mapping[str, NDArray[Any]]) -> str:
    """Such as "48 to 300 frames, 24 fps, 2 to 12.5 seconds"."""
    parts = []
    for name, values in columns.items():
        ends = dict.fromkeys(f"{round(end, 2):,.10g}" for end in (values.min(), values.max()))
        parts.append(f"{' to '.join(ends)} {name}")
    return ", ".join(parts)
