"""The flags that stand for a stream's data, buckets, crop and fields.

Crops and fields are written as they are in Python. That text is parsed, and never run.
"""

import argparse
import ast
import inspect
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardpipe.cli.common import AllOf, at_least, list_of, parse_windows
from shardpipe.codecs.table import has_frames, is_spatial
from shardpipe.codecs.video.timing import Rate, are_clips
from shardpipe.crops import CROP_CLASSES, NAMED_CROPS, Patch
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.fields import FIELD_CLASSES, OWN_KEYS, Video, has_video, parse_fields
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.main_image import Presence, main_clip, main_image
from shardpipe.manifest.read import Manifest
from shardpipe.packing.arguments import parse_buckets
from shardpipe.packing.files import find_manifests
from shardpipe.plan.buckets import Buckets
from shardpipe.selection.catalog import catalog_of
from shardpipe.selection.layout import FIT_RECORD, has_only_views
from shardpipe.storage.address import redact
from shardpipe.storage.filetypes import identify

DEFAULT_RESOLUTION = "512"
BUCKET_FORMS = "512, tiers as 256,512, sizes as 640x384,512x512, sdxl or novelai"

_MODULE = r"(?:sp\.|shardpipe\.)?"
_CALL_OR_STRING = re.compile(r"""\s*(?:[\w.]+\s*\(|["'])""")


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", metavar="MANIFEST", help="from `shardpipe index` or `pack`")
    add = parser.add_argument_group("the data, as in TrainStream and Buckets").add_argument
    add(
        "--windows",
        nargs="?",
        const={},
        type=parse_windows,
        metavar="LENGTH",
        help="make windows the samples: those of `index --windows` or, with a value, those of so "
        "many seconds, tiles as 64,64,64, or the rows of a table's file",
    )
    add(
        "--where",
        action=AllOf,
        metavar="CONDITION",
        help="only the samples that meet it, as 'score > 5'",
    )
    _add_bucket_arguments(add)
    add(
        "--crop",
        type=parse_crop,
        help="center (the default), random, or as in Python: 'Letterbox()', 'CenterCrop(0.9)', "
        "'RandomResizedCrop(scale=(0.2, 1))'",
    )
    add(
        "--fps",
        type=frame_rate,
        help='with --frames and no --field: the rate to read videos at, or "fit"',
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


def _add_bucket_arguments(add: Callable[..., object]) -> None:
    add(
        "--buckets",
        help=f"{BUCKET_FORMS}; stored; or none (default: {DEFAULT_RESOLUTION} if there are images, "
        "unless only Picture fields read them)",
    )
    add("--no-upscale", action="store_true", help="leave out images that fill no bucket")
    add("--min-side", type=at_least(0), metavar="N", help="leave out images with a shorter side")
    add(
        "--max-crop",
        type=float,
        metavar="SHARE",
        help="leave out images that would lose more of their area",
    )
    add(
        "--frames",
        type=list_of(1),
        metavar="N,N",
        help="the frame counts of videos, as 1,17,33. With no --field, the main videos are read as "
        "video, and the images too if 1 is listed",
    )
    add("--by", metavar="NAME", help="in place of --buckets: group by an array field or a column")
    add("--edges", type=_parse_edges, metavar="N,N", help="with --by: the longest in each bucket")


def source_arguments(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """A stream's arguments for these flags, and the buckets as they are written in code."""
    folder = Path(options.manifest).expanduser()
    if os.path.isdir(folder) and (manifests := find_manifests(folder)):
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
    # `Picture` fields have sizes of their own, and videos are fitted only with --frames.
    unfitted = has_only_views(parse_fields(fields or {})) or has_video(fields)
    unfitted |= getattr(options.crop, "keeps_whole", False) or isinstance(options.crop, Patch)
    unfitted |= not catalog_of(manifest).reads_image_by_default and not any(
        field.follows_crop for field in parse_fields(fields or {}).values()
    )
    buckets, code = _choose_buckets(options, any(map(is_spatial, manifest.fields)) and not unfitted)
    arguments = {"source": options.manifest, "buckets": buckets, "fields": fields}
    asked = {"crop": options.crop, "flip": options.flip}
    return arguments | {name: value for name, value in asked.items() if value}, code


def _video_fields(manifest: Manifest, fps: Rate, with_pictures: bool) -> dict[str, Any]:
    """The main video as "video", and the members that every sample has."""
    presence = Presence.of_manifest(manifest)
    clips, images = main_clip(presence), main_image(presence, but=manifest.roles)
    shapes = (manifest.fields[extension].shape for extension in images)
    is_animation = are_clips(manifest.shape_sides)
    if not clips and not any(own is not None and is_animation[own].any() for own in shapes):
        raise ShardpipeError(
            f"--frames is for clips, and the samples have {abridge(sorted(manifest.fields))}."
        )
    choices = clips
    if with_pictures or not clips:  # not a thumbnail, which only comes beside a video
        choices += tuple(extension for extension in images if presence.count(extension, clips))
    complete = (e for e, field in manifest.fields.items() if field.sample is None)
    others = (e for e in complete if e not in (*choices, *OWN_KEYS, "video", FIT_RECORD))
    fields = {e: Video(e, fps=fps) if has_frames(e) else e for e in others}
    return {"video": Video(";".join(choices), fps=fps), **fields}


def _choose_buckets(options: argparse.Namespace, has_pictures: bool) -> tuple[Any, str]:
    """The argument, and how it is written in code."""
    given = {
        "frames": options.frames,
        "upscale": False if options.no_upscale else None,
        "min_side": options.min_side,
        "max_crop": options.max_crop,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    if options.by is not None and options.buckets:
        raise ShardpipeError("--by and --buckets both say how to group. Give one of them.")
    if options.edges and options.by is None:
        raise ShardpipeError("--edges needs --by, with the field or column to measure.")
    resizes = (has_pictures or options.frames) and options.by is None
    text = (options.buckets or (DEFAULT_RESOLUTION if resizes else "none")).strip().lower()
    if text not in ("none", "stored"):
        return parse_buckets(text, **settings)
    if settings:
        raise ShardpipeError(
            "--frames, --no-upscale, --min-side and --max-crop need buckets that resize."
        )
    if options.by is not None:
        buckets = Buckets.by(options.by, options.edges)
        return buckets, repr(buckets)
    return (text, repr(text)) if text == "stored" else (None, "None")


def parse_batch_size(text: str) -> int | dict[Any, int]:
    """A number, or one for each tier: a resolution, an edge, or "256x17" for 17 frames."""
    if ":" not in text:
        return at_least(1)(text)
    pairs = (part.partition(":") for part in text.strip(", ").split(","))
    return {_parse_tier(tier): at_least(1)(size) for tier, _, size in pairs}


def _parse_tier(text: str) -> float | tuple[int, ...]:
    return (
        tuple(map(at_least(1), text.lower().split("x")))
        if "x" in text.lower()
        else _parse_number(text)
    )


def _parse_edges(text: str) -> list[float]:
    return list(map(_parse_number, text.strip("[] ,").split(",")))


def _parse_number(text: str) -> float:
    for kind in int, float:
        with suppress(ValueError):
            return kind(text)
    raise argparse.ArgumentTypeError(f"must be a number, not {text!r}")


def parse_crop(text: str) -> Any:
    """From `Letterbox(fill=0)`, or from a name alone: `random`, `letterbox`, `center_crop`."""
    name = re.sub(f"^{_MODULE}|[_-]", "", text.strip(" '\"").lower())
    if name in NAMED_CROPS:
        return name
    for kind in CROP_CLASSES:
        if name == kind.__name__.lower():
            text = f"{kind.__name__}()"  # which says what is missing, if it needs an argument
    if "(" not in text:
        raise _flag_error(
            f"must be {', '.join(NAMED_CROPS)}, {_list_classes(CROP_CLASSES)}, not {text!r}"
        )
    return _parse_expression(text, CROP_CLASSES)


def frame_rate(text: str) -> Rate:
    return "fit" if text == "fit" else float(text)


def parse_field(text: str) -> tuple[str, Any]:
    """From `image=jpg;png`, or from `targets=Boxes("txt", format="yolo")`."""
    name, equals, value = text.partition("=")
    if not equals or _CALL_OR_STRING.match(name):
        raise _flag_error(
            f"""must be NAME=EXT, as caption=txt or 'seg=Mask("png")', not {text!r}"""
        )
    return name.strip(), _parse_expression(value, FIELD_CLASSES) if _CALL_OR_STRING.match(
        value
    ) else value


def _parse_expression(text: str, kinds: Sequence[type]) -> Any:
    """A string, or an object of one of the kinds."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
        return _build_object(node, kinds)
    except SyntaxError as error:
        raise _flag_error(f"{text!r} is not written as in Python: {error.msg}") from None
    except (ShardpipeError, ArithmeticError, ValueError) as error:
        raise _flag_error(f"in {text.strip()}: {str(error).rstrip('.')}") from None
    except (RecursionError, MemoryError):
        raise _flag_error("it is nested too deeply") from None


def _build_object(node: ast.expr, kinds: Sequence[type]) -> Any:
    name = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    kind = next((k for k in kinds if re.fullmatch(_MODULE + k.__name__, name, re.I)), None)
    if kind is None or not isinstance(node, ast.Call):
        raise ShardpipeError(f"{name} is not {_list_classes(kinds)}")
    values = list(map(_build_value, node.args))
    named: dict[str, Any] = {}
    for keyword in node.keywords:
        if keyword.arg is None or keyword.arg in named:
            raise ShardpipeError("each argument must be written out, and only once")
        is_crop = keyword.arg == "crop" and isinstance(keyword.value, ast.Call)
        value = keyword.value
        named[keyword.arg] = _build_object(value, CROP_CLASSES) if is_crop else _build_value(value)
    signature = inspect.signature(kind)
    try:
        signature.bind_partial(*values, **named)  # a misspelt name is worse than a missing one
        signature.bind(*values, **named)
    except TypeError as error:
        arguments = ", ".join(
            f"{p.name}=" if p.kind is p.KEYWORD_ONLY else p.name
            for p in signature.parameters.values()
        )
        raise ShardpipeError(f"{error}. The form is {kind.__name__}({arguments})") from None
    return kind(*values, **named)


def _build_value(node: ast.expr) -> Any:
    """Literals, and the fractions in which ratios and shares are often written."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_build_value, items))
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.BinOp(
            ast.Constant(int() | float() as above),
            ast.Div(),
            ast.Constant(int() | float() as below),
        ):
            return above / below
    raise ShardpipeError(
        f"{ast.unparse(node)} is not a number, a tuple, True, False, None or text in quotes. No "
        "code is run here. To keep a shell from removing quotes, put single ones around it all"
    )


def _list_classes(kinds: Sequence[type]) -> str:
    *others, last = (f"{kind.__name__}(...)" for kind in kinds)
    return f"{', '.join(others)} or {last}"


def _flag_error(message: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(printable(message))
