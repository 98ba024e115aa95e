"""The flags that pick a stream's data, buckets and crop, for the commands that make a stream."""

import argparse
import os
from pathlib import Path
from typing import Any

from shardpipe.cli.common import at_least
from shardpipe.cli.expressions import parse_crop, parse_field
from shardpipe.codecs.table import is_spatial
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.fields import parse_fields
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest
from shardpipe.packing.files import manifests_in
from shardpipe.plan.buckets import Buckets
from shardpipe.schedule.layout import has_only_views
from shardpipe.storage.address import redact
from shardpipe.storage.filetypes import type_by_name
from shardpipe.storage.locations.expand import has_suffix
from shardpipe.storage.locations.folders import SHARD_SUFFIXES

RESOLUTION = "512"
BUCKET_FORMS = "512, tiers as 256,512, sizes as 640x384,512x512, sdxl or novelai"


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", metavar="MANIFEST", help="from `shardpipe index` or `pack`")
    add = parser.add_argument_group("the data, as in TrainStream and Buckets").add_argument
    add(
        "--buckets",
        help=f"{BUCKET_FORMS}; stored; or none (default: {RESOLUTION} if there are pictures)",
    )
    add("--no-upscale", action="store_true", help="leave out pictures that fill no bucket")
    add("--min-side", type=at_least(0), metavar="N", help="leave out pictures with a shorter side")
    add("--max-crop", type=float, metavar="SHARE", help="leave out pictures that would lose more")
    add(
        "--crop",
        type=parse_crop,
        help="center (the default), random, or as in Python: 'Letterbox()', 'CenterCrop(0.9)', "
        "'RandomResizedCrop(scale=(0.2, 1))'",
    )
    add("--flip", action="store_true", help="mirror half of the samples")
    add(
        "--field",
        type=parse_field,
        action="append",
        metavar="NAME=EXT",
        help="once for each of fields=, as 'image=jpg;png' or "
        """'targets=Boxes("txt", format="yolo")' (default: all members)""",
    )


def source_arguments(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """A stream's arguments for these flags, and the buckets as they are written in code."""
    folder = Path(options.manifest).expanduser()
    if os.path.isdir(folder) and (manifests := manifests_in(folder)):
        raise ShardpipeError(f"This is a folder. Give the manifest in it: {abridge(manifests)}")
    if not is_manifest(options.manifest):
        what = "a folder" if os.path.isdir(folder) else type_by_name(options.manifest)
        what = "a tar" if has_suffix(options.manifest, *SHARD_SUFFIXES) else what
        raise ShardpipeError(
            f"{redact(options.manifest)} is not a manifest, whose name ends in .json"
            f"{f', but {what}' if what else ''}. "
            "`shardpipe index` writes one for tars, and `shardpipe pack` for a folder of pictures."
        )
    fields = options.field and dict(options.field)
    has_pictures = any(map(is_spatial, Manifest(options.manifest).fields))
    if has_only_views(parse_fields(fields or {})):  # they have sizes of their own
        has_pictures = False
    text = (options.buckets or (RESOLUTION if has_pictures else "none")).strip().lower()
    given = {
        "upscale": False if options.no_upscale else None,
        "min_side": options.min_side,
        "max_crop": options.max_crop,
    }
    limits = {name: value for name, value in given.items() if value is not None}
    buckets: Buckets | str | None
    if text not in ("none", "stored"):
        buckets, code = parse_buckets(text, **limits)
    elif limits:
        raise ShardpipeError("--no-upscale, --min-side and --max-crop need buckets that resize.")
    else:
        buckets, code = (text, repr(text)) if text == "stored" else (None, "None")
    arguments = {"source": options.manifest, "buckets": buckets, "fields": fields}
    asked = {"crop": options.crop, "flip": options.flip}
    return arguments | {name: value for name, value in asked.items() if value}, code


def parse_buckets(text: str, **limits: Any) -> tuple[Buckets, str]:
    """The buckets, and how they are written in code."""
    parts = text.lower().strip("[] ,").replace(" ", "").split(",")
    settings = [f"{name}={value}" for name, value in limits.items()]
    if parts in (["sdxl"], ["novelai"]):
        return getattr(Buckets, parts[0])(**limits), f"Buckets.{parts[0]}({', '.join(settings)})"
    value: Any = parts
    make: Any = Buckets
    if all(part.isdecimal() for part in parts):
        value = list(map(int, parts)) if len(parts) > 1 else int(parts[0])
        make = Buckets.for_resolution
    code = f"{make.__qualname__}({', '.join([repr(value), *settings])})" if limits else repr(value)
    return make(value, **limits), code
