"""The flags that stand for the `buckets` argument."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardpipe.cli.common import at_least, list_of
from shardpipe.errors import ShardpipeError
from shardpipe.plan.buckets import Buckets

RESOLUTION = "512"
BUCKET_FORMS = "512, tiers as 256,512, sizes as 640x384,512x512, sdxl or novelai"


def add_bucket_arguments(add: Callable[..., object]) -> None:
    add(
        "--buckets",
        help=f"{BUCKET_FORMS}; stored; or none (default: {RESOLUTION} if there are pictures)",
    )
    add("--no-upscale", action="store_true", help="leave out pictures that fill no bucket")
    add("--min-side", type=at_least(0), metavar="N", help="leave out pictures with a shorter side")
    add("--max-crop", type=float, metavar="SHARE", help="leave out pictures that would lose more")
    add("--frames", type=list_of(1), metavar="N,N", help="the frame counts of clips, as 1,17,33")
    add("--by", metavar="NAME", help="in place of --buckets: group by an array field or a column")
    add("--edges", type=_edges, metavar="N,N", help="with --by: the longest in each bucket")


def buckets_of(options: argparse.Namespace, has_pictures: bool) -> tuple[Any, str]:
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
    text = (options.buckets or (RESOLUTION if resizes else "none")).strip().lower()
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


def parse_batch_size(text: str) -> int | dict[Any, int]:
    """A number, or one for each tier: a resolution, an edge, or "256x17" for 17 frames."""
    if ":" not in text:
        return at_least(1)(text)
    pairs = (part.partition(":") for part in text.strip(", ").split(","))
    return {_tier(tier): at_least(1)(size) for tier, _, size in pairs}


def _tier(text: str) -> float | tuple[int, ...]:
    return (
        tuple(map(at_least(1), text.lower().split("x"))) if "x" in text.lower() else _number(text)
    )


def _edges(text: str) -> list[float]:
    return list(map(_number, text.strip("[] ,").split(",")))


def _number(text: str) -> float:
    for kind in int, float:
        with suppress(ValueError):
            return kind(text)
    raise argparse.ArgumentTypeError(f"must be a number, not {text!r}")
