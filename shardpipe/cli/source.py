"""The flags that pick a stream's data, buckets and crop, for the commands that make a stream."""

import argparse
import os
from pathlib import Path
from typing import Any

from shardpipe.cli.buckets import add_bucket_arguments, buckets_of
from shardpipe.cli.common import AllOf
from shardpipe.cli.expressions import parse_crop, parse_field
from shardpipe.codecs.table import is_clip, is_spatial
from shardpipe.codecs.video.timing import are_clips
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.fields import OWN_KEYS, Video, has_video, parse_fields
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.main_image import Presence, main_clip, main_image
from shardpipe.manifest.precomputed import ENTRY as PRECOMPUTED
from shardpipe.manifest.read import Manifest
from shardpipe.packing.files import manifests_in
from shardpipe.schedule.layout import FIT_RECORD, has_only_views
from shardpipe.storage.address import redact
from shardpipe.storage.filetypes import identify


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", metavar="MANIFEST", help="from `shardpipe index` or `pack`")
    add = parser.add_argument_group("the data, as in TrainStream and Buckets").add_argument
    add(
        "--where",
        action=AllOf,
        metavar="CONDITION",
        help="only the samples that meet it, as 'score > 5'",
    )
    add_bucket_arguments(add)
    add(
        "--crop",
        type=parse_crop,
        help="center (the default), random, or as in Python: 'Letterbox()', 'CenterCrop(0.9)', "
        "'RandomResizedCrop(scale=(0.2, 1))'",
    )
    add("--fps", type=float, help="with --frames and no --field: the rate of the clips")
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
        found = identify(name=options.manifest)
        what = "a folder" if os.path.isdir(folder) else found and found.name
        raise ShardpipeError(
            f"{redact(options.manifest)} is not a manifest, whose name ends in .json"
            f"{f', but {what}' if what else ''}. "
            "`shardpipe index` writes one for tars, and `shardpipe pack` for a folder of pictures."
        )
    manifest, fields = Manifest(options.manifest), options.field and dict(options.field)
    if options.frames and not fields:
        fields = _video_fields(manifest, options.fps, 1 in options.frames)
    elif options.fps is not None:
        raise ShardpipeError(
            "--fps goes with --frames and no --field. In a field, write "
            """'video=Video("mp4", fps=16)'."""
        )
    # `Picture` fields have sizes of their own, and clips are fitted only with --frames.
    unfitted = has_only_views(parse_fields(fields or {})) or has_video(fields)
    unfitted |= PRECOMPUTED in manifest.head and not any(
        field.follows_crop for field in parse_fields(fields or {}).values()
    )
    buckets, code = buckets_of(options, any(map(is_spatial, manifest.fields)) and not unfitted)
    arguments = {"source": options.manifest, "buckets": buckets, "fields": fields}
    asked = {"crop": options.crop, "flip": options.flip}
    return arguments | {name: value for name, value in asked.items() if value}, code


def _video_fields(manifest: Manifest, fps: float | None, with_pictures: bool) -> dict[str, Any]:
    """The main clip as "video", and the members that every sample has."""
    presence = Presence.of_manifest(manifest)
    clips, images = main_clip(presence), main_image(presence, but=manifest.roles)
    shapes = (manifest.fields[extension].shape for extension in images)
    is_animation = are_clips(manifest.shape_sides)
    if not clips and not any(own is not None and is_animation[own].any() for own in shapes):
        raise ShardpipeError(
            f"--frames is for clips, and the samples have {abridge(sorted(manifest.fields))}."
        )
    choices = clips
    if with_pictures or not clips:  # not a thumbnail, which only comes beside a clip
        choices += tuple(extension for extension in images if presence.count(extension, clips))
    complete = (e for e, field in manifest.fields.items() if field.sample is None)
    others = (e for e in complete if e not in (*choices, *OWN_KEYS, "video", FIT_RECORD))
    fields = {e: Video(e, fps=fps) if is_clip(e) else e for e in others}
    return {"video": Video(";".join(choices), fps=fps), **fields}
