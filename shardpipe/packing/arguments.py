"""The values of `pack`'s arguments, as a program or a command line gives them.

All messages of this package name flags. For a caller in Python, they are reworded here.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from shardpipe.errors import ShardpipeError
from shardpipe.plan.buckets import Buckets
from shardpipe.storage.address import as_path, safe_repr

# A flag and the word after it, or else a whole command, which stays as it is.
_FLAG = re.compile(
    r"`shardpipe [^`]*`|(?<![^\s(`])--([a-z][a-z-]*)"
    r"(?: ('[^']*'|[^\s,:;`-][^\s,:;`]*?)(?=\.?(?:$|[\s,:;`])))?"
)
# After a flag, these go on with the sentence. Any other word is the flag's value.
_PROSE = re.compile(
    r"an?|and|are|as|asks|cannot|each|finds|for|gives|if|is|leaves|matches|must|names|needs|or"
    r"|says|stores|takes|that|the|to|with|would"
)


def parse_count_or_share(flag: str, value: object) -> int | float:
    number = value
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", value)):
        is_count = match[1].isdecimal() and not match[2]
        number = int(match[1]) if is_count else float(match[1]) / (100 if match[2] else 1)
    if isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= 0:
        return int(number)
    if isinstance(number, Real) and 0 <= float(number) < 1:
        return float(number)
    raise _bad_value(flag, "a count, or a share as 0.02 or 2%", value)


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


def parse_names(flag: str, value: object) -> list[str]:
    """One name, or several."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise _bad_value(flag, "a name or a list of names", value)
    return list(map(str, names))


def parse_text(flag: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise _bad_value(flag, "text", value)
    return None if value is None else os.fsdecode(value)


def parse_path(flag: str, value: object) -> Path | None:
    return None if value is None else Path(as_path(flag, value)).expanduser()


def name_arguments(message: str, defaults: Mapping[str, object], given: Collection[str]) -> str:
    """With `skip_bad=True` for `--skip-bad`, and `mask="seg"` for `--mask seg`.

    `defaults` are those of the arguments, and `given` the texts that the caller has passed.
    """

    def reword(match: re.Match[str]) -> str:
        name, word = (match[1] or "").replace("-", "_"), match[2]
        if name not in defaults:
            return match[0]
        rest = f" {word}" if word else ""
        if isinstance(defaults[name], bool):
            return f"{name}=True{rest}"
        if word and (word in given or not _PROSE.fullmatch(word)):
            return f'{name}="' + word.strip("'") + '"'
        return f"{name}={rest}"

    return _FLAG.sub(reword, message)


def _bad_value(flag: str, wanted: str, value: object) -> ShardpipeError:
    return ShardpipeError(f"{flag} must be {wanted}, not {safe_repr(value)}.")
