"""What several commands share: kinds of argument, progress and output."""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from tqdm import tqdm

from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.names import kind_of
from shardpipe.manifest.read import Manifest
from shardpipe.plan.buckets import Buckets

RESOLUTION = 512


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]+\s*", text) or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} up, not {text!r}"
            )
        return int(text)

    return whole_number


def list_of(least: int) -> Callable[[str], list[int]]:
    return lambda text: sorted({at_least(least)(part) for part in text.strip(", ").split(",")})


def bucket_set(text: str) -> Buckets:
    """`512`, or `640x384,512x512`."""
    parts = [part.strip() for part in text.strip(", ").split(",")]
    try:
        if len(parts) == 1 and parts[0].isdecimal():
            return Buckets.for_resolution(int(parts[0]))
        return Buckets(parts)
    except ShardpipeError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", metavar="MANIFEST", help="from `shardpipe index` or `pack`")
    parser.add_argument(
        "--buckets",
        type=_grouping,
        default=argparse.SUPPRESS,
        help=f"512, 640x384,512x512, stored or none (default: {RESOLUTION} if there are pictures)",
    )
    parser.add_argument(
        "--field",
        type=_field,
        action="append",
        metavar="NAME=EXT",
        help="as in fields=, once for each: 'image=jpg;png' (default: all members)",
    )


def source_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Those of a stream's arguments that `add_source_arguments` declares."""
    if not options.manifest.lower().endswith(".json"):
        raise ShardpipeError(
            f"{printable(options.manifest)} is not a manifest, whose name ends in .json. "
            "`shardpipe index` writes one for tars, and `shardpipe pack` for a folder of pictures."
        )
    has_pictures = "picture" in map(kind_of, Manifest(options.manifest).fields)
    default = Buckets.for_resolution(RESOLUTION) if has_pictures else None
    return {
        "source": options.manifest,
        "buckets": getattr(options, "buckets", default),
        "fields": options.field and dict(options.field),
    }


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def show(result: dict[str, Any], as_json: bool, lines: Callable[[Any], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print(*map(printable, lines(result)), sep="\n")


def progress(total: int, unit: str) -> "tqdm[Any]":
    """A bar on a terminal, and silence in a log."""
    tqdm.monitor_interval = 0  # no thread, since a command may fork
    return tqdm(total=total, unit=f" {unit}", leave=False, disable=None)


def size(count: float) -> str:
    return re.sub(r"(?=[a-zA-Z])", " ", tqdm.format_sizeof(count, "B"), count=1)


def table(rows: Sequence[Sequence[object]], left: int = 1) -> list[str]:
    """Aligned columns: the first `left` of them to the left, and the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{{:{'<' if i < left else '>'}{width}}}" for i, width in enumerate(widths)]
    return [("  " + "  ".join(forms).format(*row)).rstrip() for row in cells]


def _grouping(text: str) -> Buckets | Literal["stored"] | None:
    return None if text.lower() == "none" else "stored" if text == "stored" else bucket_set(text)


def _field(text: str) -> tuple[str, str]:
    name, equals, extensions = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be NAME=EXT, as caption=txt, not {text!r}")
    return name.strip(), extensions
