"""Expands what users type into a list of shards."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from shardpipe.errors import ShardpipeError, printable

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]

MAX_SHARDS = 10_000_000
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.zst", ".tzst", ".tar.bz2")
LIST_SUFFIXES = (".txt", ".list", ".lst", ".urls")


def expand(urls: Locations) -> list[str]:
    """Absolute paths, in the order given; a folder or glob is sorted by name.

    A path that does not exist is kept, so that the caller can report all gaps together.
    """
    if isinstance(urls, str | os.PathLike):
        urls = [urls]
    if not isinstance(urls, Iterable):
        raise ShardpipeError(f"Shards are given as a path, a pattern or a list, not {urls!r}.")
    shards = []
    for entry in urls:
        if not isinstance(entry, str | os.PathLike):
            raise ShardpipeError(f"A shard is given as a path or a pattern, not {entry!r}.")
        for path in _spell_out(os.fspath(entry)):
            shards += _listed_in(path) if path.lower().endswith(LIST_SUFFIXES) else _found_at(path)
    if not shards:
        raise ShardpipeError("The source is empty: it names no shard.")
    seen = set()
    for shard in shards:
        if shard in seen:
            raise ShardpipeError(
                f"{printable(shard)} is listed twice, so its samples would come twice an epoch."
            )
        seen.add(shard)
    return shards


def _spell_out(text: str) -> Iterator[str]:
    """As webdataset does: split at `::`, fill `${X}` from `WDS_X`, then expand braces."""
    if os.path.exists(text):
        yield text
        return
    for pattern in filter(None, map(str.strip, text.split("::"))):
        try:
            filled = re.sub(r"\$\{(\w+)\}", lambda name: os.environ[f"WDS_{name[1]}"], pattern)
            names = list(islice(braceexpand(filled), MAX_SHARDS + 1))
        except KeyError as error:
            raise ShardpipeError(f"{pattern}: the variable {error} is not set.") from None
        except ValueError:
            raise ShardpipeError(f"{printable(pattern)}: the braces do not pair up.") from None
        if len(names) > MAX_SHARDS:
            raise ShardpipeError(f"{pattern} names more than {MAX_SHARDS:,} shards.")
        for name in names:
            if scheme := re.match(r"pipe:|(?!file:)[a-z][a-z0-9]*://", name):
                raise ShardpipeError(f"Only local files can be read, not {scheme[0]} locations.")
            yield os.path.expanduser(re.sub(r"^file:(//)?", "", name))


def _found_at(path: str) -> list[str]:
    if os.path.isdir(path):
        inside = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
        found = [name for name in inside if name.lower().endswith(SHARD_SUFFIXES)]
        if not (found := list(filter(os.path.isfile, found))):
            raise ShardpipeError(f"The folder {printable(path)} holds no tar file.")
    elif glob.has_magic(path) and not os.path.exists(path):
        if not (found := list(filter(os.path.isfile, glob.glob(path, recursive=True)))):
            raise ShardpipeError(f"No file matches {printable(path)}.")
    else:
        found = [path]
    return sorted(map(os.path.abspath, found))


def _listed_in(path: str) -> list[str]:
    """The shards of a text file with one path or pattern a line."""
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
    except OSError as error:
        raise ShardpipeError(f"Cannot read the list of shards {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ShardpipeError(f"The list of shards {path} is not UTF-8. Save it as such.") from None
    if any("\0" in line for line in lines):
        raise ShardpipeError(f"The list of shards {path} is not UTF-8. Save it as such.")
    entries = [line.strip('"') for line in lines if line and not line.startswith("#")]
    return [
        shard
        for entry in entries
        for name in _spell_out(entry)
        for shard in _found_at(_anchor(name, path))
    ]


def _anchor(name: str, listing: str) -> str:
    """A listed path may start from the list's folder, or from where `ls` or `find` wrote it."""
    beside, here = os.path.abspath(Path(listing).parent / name), os.path.abspath(name)
    if not (os.path.exists(here) or glob.glob(name, recursive=True)):
        return beside
    if os.path.exists(beside) and not os.path.samefile(beside, here):
        raise ShardpipeError(
            printable(f"{listing}: {name} could be {beside} or {here}. Write the full path.")
        )
    return here
