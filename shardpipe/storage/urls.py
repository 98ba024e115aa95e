"""Expands what users type into a list of shards."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from shardpipe.errors import ShardpipeError, printable
from shardpipe.storage.address import Address, address, is_remote, redact
from shardpipe.storage.listing import found_in_store
from shardpipe.storage.whole import open_whole

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]

MAX_SHARDS = 10_000_000
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.zst", ".tzst", ".tar.bz2")
LIST_SUFFIXES = (".txt", ".list", ".lst", ".urls")

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)


class _Allowed(str):
    """Only code can make one, so no list or manifest can have a command run."""

    def __repr__(self) -> str:
        return f"allow_pipe({redact(self)!r})"


def allow_pipe(urls: Locations) -> list[str]:
    """Let the `pipe:` commands among these locations, or in the lists they name, run in a shell."""
    return [entry if isinstance(entry, Address) else _Allowed(entry) for entry in _entries(urls)]


def expand(urls: Locations) -> list[str]:
    """Absolute paths and `Address`es, in the order given; a folder or glob is sorted by name.

    A path that does not exist is kept, so that the caller can report all gaps together.
    """
    entries = _entries(urls)
    shards: list[str] = []
    for entry in entries:
        if isinstance(entry, Address):  # expanded before
            shards.append(entry)
            continue
        allowed = isinstance(entry, _Allowed)
        names = list(_spell_out(entry, allowed))
        for name in names:
            if has_suffix(name, *LIST_SUFFIXES):
                shards += _listed_in(name, allowed)
            else:
                shards += _found_at(name, alone=len(names) == len(entries) == 1)
    if not shards:
        raise ShardpipeError("The source is empty: it names no shard.")
    seen = set()
    for shard in shards:
        if shard in seen:
            signed = isinstance(shard, Address) and shard.is_web and shard.secret
            raise ShardpipeError(
                f"{printable(shard)} is listed twice, so its samples would come twice an epoch."
                + (" A query that may be a signature does not tell shards apart." if signed else "")
            )
        seen.add(shard)
    return shards


def has_suffix(location: str, *suffixes: str) -> bool:
    """Whether the file's name ends so, whatever query follows it."""
    if is_remote(location):
        location = re.sub(r"^pipe:.*|\?.*", "", location, flags=re.S | re.I)
    return location.lower().endswith(suffixes)


def _entries(urls: Locations) -> list[str]:
    if isinstance(urls, str | os.PathLike):
        urls = [urls]
    if not isinstance(urls, Iterable):
        raise ShardpipeError(f"Shards are given as a path, a pattern or a list, not {urls!r}.")
    entries = []
    for entry in urls:
        if isinstance(entry, str | os.PathLike):
            entries.append(os.fspath(entry))
        else:
            found = redact(repr(entry))
            raise ShardpipeError(f"A shard is given as a path or a pattern, not {found}.")
    return entries


def _spell_out(text: str, allowed: bool) -> Iterator[str]:
    """As webdataset does: split at `::`, fill `${X}` from `WDS_X`, then expand braces."""
    if os.path.exists(text):
        yield text
        return
    for pattern in filter(
        None, map(str.strip, re.split(r"::(?![0-9a-fA-F:]*\])", text))
    ):  # [::1] is a host
        try:
            filled = re.sub(r"\$\{(\w+)\}", lambda name: os.environ[f"WDS_{name[1]}"], pattern)
            names = list(islice(braceexpand(filled), MAX_SHARDS + 1))
        except KeyError as error:
            raise ShardpipeError(f"{redact(pattern)}: the variable {error} is not set.") from None
        except ValueError:
            raise ShardpipeError(f"{redact(pattern)}: the braces do not pair up.") from None
        if len(names) > MAX_SHARDS:
            raise ShardpipeError(f"{redact(pattern)} names more than {MAX_SHARDS:,} shards.")
        for name in names:
            if not is_remote(name):
                yield os.path.expanduser(re.sub(r"^file:(//)?", "", name))
            elif (place := address(name, allowed)).scheme == "pipe" and not allowed:
                raise ShardpipeError(
                    f"{place} would run a shell command. If you trust it, pass "
                    "shardpipe.allow_pipe(urls), or --allow-pipe to `shardpipe index`."
                )
            else:
                yield place


def _found_at(path: str, alone: bool = False) -> list[str]:
    if isinstance(path, Address):
        found = found_in_store(path, SHARD_SUFFIXES, alone)
    else:
        found = _found_on_disk(path)
    if len(found) > 1:
        common = os.path.commonprefix(found).rfind("/")  # noqa: RUF071 (these may be URLs)
        held_out = [name for name in found if _HELD_OUT.search(name, common)]
        if 0 < len(held_out) < len(found):
            warnings.warn(
                printable(
                    f"{path} seems to hold more than one split: {len(held_out):,} of its "
                    f"{len(found):,} shards are named like {held_out[0][common + 1 :]}. All are "
                    "used. To keep them apart, give a pattern or a manifest for each."
                ),
                stacklevel=1,
            )
    return found


def _found_on_disk(path: str) -> list[str]:
    if os.path.isdir(path):
        inside = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
        found = [name for name in inside if name.lower().endswith(SHARD_SUFFIXES)]
        if not (found := list(filter(os.path.isfile, found))):
            raise ShardpipeError(
                f"The folder {printable(path)} holds no tar file. `shardpipe pack` writes shards "
                "from loose pictures."
            )
    elif glob.has_magic(path) and not os.path.exists(path):
        if not (found := list(filter(os.path.isfile, glob.glob(path, recursive=True)))):
            raise ShardpipeError(f"No file matches {printable(path)}.")
    else:
        found = [path]
    return sorted(map(os.path.abspath, found))


def _listed_in(path: str, allowed: bool) -> list[str]:
    """The shards of a text file with one path or pattern a line."""
    try:
        with open_whole(path) as whole:
            lines = [line.strip() for line in whole.file.read().decode("utf-8-sig").splitlines()]
    except OSError as error:
        raise ShardpipeError(f"Cannot read the list of shards {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ShardpipeError(f"The list of shards {path} is not UTF-8. Save it as such.") from None
    if any("\0" in line for line in lines):
        raise ShardpipeError(f"The list of shards {path} is not UTF-8. Save it as such.")
    entries = [line for line in lines if line and not line.startswith("#")]
    entries = [entry.strip('"') if entry[0] == '"' else entry for entry in entries]
    return [
        shard
        for entry in entries
        for name in _spell_out(entry, allowed)
        for shard in _found_at(_anchor(name, path))
    ]


def _anchor(name: str, listing: str) -> str:
    """A listed path may start from the list's folder, or from where `ls` or `find` wrote it."""
    if isinstance(name, Address):
        return name
    if isinstance(listing, Address):
        return listing.beside(name)
    beside, here = os.path.abspath(Path(listing).parent / name), os.path.abspath(name)
    if not (os.path.exists(here) or glob.glob(name, recursive=True)):
        return beside
    if os.path.exists(beside) and not os.path.samefile(beside, here):
        raise ShardpipeError(
            printable(f"{listing}: {name} could be {beside} or {here}. Write the full path.")
        )
    return here
