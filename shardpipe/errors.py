"""The error and the warning that users see, and the pieces their messages are made of."""

import inspect
import logging
import re
import warnings
from collections.abc import Sequence
from numbers import Integral

log = logging.getLogger("shardpipe")  # for what happens in a run: a retry, a long wait, a skip

BAD_CHECKSUM = (  # of a member, in a run and in `verify` alike
    "its CRC-32 is not the one in the index, so the shard has changed or is damaged "
    "(restore it; run `shardpipe index` again only if the change was meant)"
)


class ShardpipeError(Exception):
    """The error for whatever a user's data, arguments or storage can cause.

    Its message names the argument, or the shard and sample, and says what to do. It has no other
    attributes, because a DataLoader rebuilds a worker's error from the message alone.
    """


class ShardpipeWarning(UserWarning):
    """Something costs time or quality, or samples are left out. What comes is still right."""


def warn(message: str) -> None:
    """Give a `ShardpipeWarning`, from the line of the user's code that led to it."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("shardpipe."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ShardpipeWarning, stacklevel=level)


def printable(text: str) -> str:
    """Escape control characters, so that a name found in a tar cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(shard: str, key: str | None, cause: str) -> str:
    """One line that names a fault by shard, sample and cause."""
    return printable(f"{shard}: {cause}" if key is None else f'{shard}: sample "{key}": {cause}')


def abridge(names: Sequence[str], most: int = 10) -> str:
    """The first few names, and a count of the others."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + rest


def whole_number(name: str, value: object, least: int | None = None) -> int:
    """Check an argument that must be an integer, and return it as a plain `int`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ShardpipeError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise ShardpipeError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def byte_count(name: str, value: object) -> int:
    """Check an argument that is a number of bytes, or a text such as "500MB"."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    text = value.lower() if isinstance(value, str) else ""
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*)\s*([kmgt])(i?)b?\s*", text)
    if not match or not float(match[1]):
        raise ShardpipeError(f"{name} must be a size such as 500MB or 1GiB, not {value!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def one_of(name: str, value: object, *choices: object) -> None:
    """Check an argument that has a few fixed values."""
    # An array's `in` would raise an error of its own.
    if getattr(value, "ndim", 0) or value not in choices:
        raise ShardpipeError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
