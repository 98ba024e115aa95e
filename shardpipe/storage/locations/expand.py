"""Expands what users type into a list of shards."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.storage.address import (
    Address,
    Locations,
    as_path,
    has_suffix,
    is_remote,
    parse_address,
    redact,
    safe_repr,
)
from shardpipe.storage.filetypes import SHARD_SUFFIXES
from shardpipe.storage.locations.folders import find_in_store, find_on_disk
from shardpipe.storage.locations.json_lists import read_json_list
from shardpipe.storage.locations.splits import refuse_several_splits
from shardpipe.storage.sequential import open_sequential

MAX_SHARDS = 10_000_000
LIST_SUFFIXES = (".txt", ".list", ".lst", ".urls")
MAX_LIST_DEPTH = 3  # of lists that name lists

_WITH_SPLIT = re.compile(r"((?!pipe:).*\.json(?:\?.*)?)#([^#/]+)", re.I)  # _info.json#train


class _Allowed(str):
    """A location whose commands may run. Only code can make one, never a list or a manifest."""

    def __repr__(self) -> str:
        return f"allow_pipe({redact(self)!r})"


def allow_pipe(urls: Locations) -> list[str]:
    """Allow the `pipe:` commands among some locations to run in a shell.

    Without this, a command is refused, so that no file of someone else's can run one. Pass the
    result wherever shards are named.

    ```python
    commands = allow_pipe("pipe:ssh host cat train-{000..099}.tar")
    build_manifest(commands, "train.json")
    TrainStream("train.json", batch_size=32, remote=Remote(urls=commands))
    ```

    Args:
        urls: A location or a pattern, or a list of them. The commands in the lists of shards that
            they name are allowed too.

    Returns:
        The same locations as a list, marked as allowed.

    A manifest stores only a digest of each command, so its stream needs the commands again, as in
    the example. A command that fails, or is silent for `SHARDPIPE_PATIENCE` seconds, stops the run
    and is not retried. On the command line, `shardpipe index --allow-pipe` does the same.
    """
    return [entry if isinstance(entry, Address) else _Allowed(entry) for entry in _entries(urls)]


def expand(urls: Locations, any_split: bool = False) -> list[str]:
    """Absolute paths and `Address`es, in the order given; a folder or glob is sorted by name.

    A path that does not exist is kept, so that the caller can report all gaps together.
    """
    found = Expansion(urls, any_split=any_split)
    found.refuse_missing()
    if found.columns:
        raise ShardpipeError(
            f"The list of shards has parallel tars ({abridge(list(found.columns))}), which only "
            "TrainStream, ValStream and the source of `shardpipe index` can join. Name one set."
        )
    return found.shards


def expand_files(urls: Locations, suffixes: tuple[str, ...]) -> list[str]:
    """Like `expand`, for files that are no shards. A folder stands for those with some suffixes."""
    found: list[str] = []
    for name in (name for entry in _entries(urls) for name in _expand_pattern(entry, False)):
        if isinstance(name, Address):
            found += find_in_store(name, suffixes, alone=True).shards
        elif not os.path.isdir(name):
            found += find_on_disk(name).shards
        elif inside := [p for p in glob.glob(f"{glob.escape(name)}/*") if has_suffix(p, *suffixes)]:
            found += sorted(inside)
        else:
            raise ShardpipeError(printable(f"The folder {name} has no {', '.join(suffixes)} file."))
    return list(dict.fromkeys(found))


class Expansion:
    """The shards that some locations stand for, and the parallel tars that their lists name.

    `sign` gives each remote location its secret, before a list or a folder is read from it. With
    `any_split`, a folder or glob may hold several splits.
    """

    def __init__(
        self,
        urls: Locations,
        sign: Callable[[Address], Address] | None = None,
        any_split: bool = False,
    ) -> None:
        self.shards: list[str] = []
        self.missing: dict[str, str] = {}  # such as an unfinished download, and what it is
        self.columns: dict[str, list[str]] = {}
        self.lists: list[str] = []  # the JSON files that were read
        self._sign, self._any_split = sign, any_split
        entries = _entries(urls)
        for entry in entries:
            if isinstance(entry, Address):  # expanded before
                self.shards.append(self._add_secret(entry))
                continue
            allowed = isinstance(entry, _Allowed)
            names = list(_expand_pattern(entry, allowed))
            for name in names:
                if has_suffix(name, *LIST_SUFFIXES):
                    for listed in _read_text_list(self._add_secret(name), allowed):
                        self._add(listed, allowed)
                else:
                    self._add(name, allowed, alone=len(names) == len(entries) == 1)
        if not self.shards:
            raise ShardpipeError("The source is empty: it names no shard.")
        _refuse_repeats(self.shards)
        for named in self.missing.keys() & self.shards:
            del self.missing[named]

    def refuse_missing(self) -> None:
        if self.missing:
            listed = abridge([f"{name} ({what})" for name, what in self.missing.items()])
            raise ShardpipeError(
                f"Some of the data cannot be read: {listed}. Mend or remove that. To use only the "
                f"other {len(self.shards):,} shard(s), list them, or write a manifest with "
                "`shardpipe index --skip-bad` (skip_bad=True)."
            )

    def _find(self, path: str, alone: bool) -> list[str]:
        if isinstance(path, Address):
            shards, missing = find_in_store(path, SHARD_SUFFIXES, alone)
        else:
            shards, missing = find_on_disk(path)
        self.missing |= missing
        if len(shards) > 1 and not self._any_split:
            refuse_several_splits(path, shards)
        return shards

    def _add(self, name: str, allowed: bool, alone: bool = False, depth: int = 0) -> None:
        name, split = _without_split(name)
        is_list = has_suffix(name, ".json")  # as `data/*` is not, though it may match one
        for path in map(self._add_secret, self._find(self._add_secret(name), alone)):
            listed = read_json_list(path, split) if is_list else None
            if listed is None and split is not None:
                cause = f"cannot be read as a list of shards of timm, to find #{split} in it."
                raise ShardpipeError(printable(f"{path} {cause}"))
            if listed is None:
                self.shards.append(path)
                continue
            if depth == MAX_LIST_DEPTH:
                raise ShardpipeError(printable(f"{path}: lists name each other in a circle."))
            self.lists.append(path)
            for shard in self._beside(path, listed.shards, allowed):
                if has_suffix(shard, ".json"):
                    self._add(shard, allowed, depth=depth + 1)
                else:
                    self.shards.append(shard)
            for column, tars in listed.columns.items():
                self.columns.setdefault(column, []).extend(self._beside(path, tars, allowed))

    def _beside(self, listing: str, entries: list[str], allowed: bool) -> Iterator[str]:
        for name in (name for entry in entries for name in _expand_pattern(entry, allowed)):
            if isinstance(name, Address) or isinstance(listing, Address):
                yield self._add_secret(_anchor(name, listing))
            else:
                yield os.path.abspath(Path(listing).parent / name)

    def _add_secret(self, name: str) -> str:
        return self._sign(name) if self._sign and isinstance(name, Address) else name


def _refuse_repeats(shards: list[str]) -> None:
    seen = set()
    for shard in shards:
        if shard in seen:
            signed = isinstance(shard, Address) and shard.is_web and shard.secret
            raise ShardpipeError(
                f"{printable(shard)} is listed twice, so its samples would come twice an epoch."
                + (" A query that may be a signature does not tell shards apart." if signed else "")
            )
        seen.add(shard)


def _entries(urls: Locations) -> list[str]:
    if isinstance(urls, str | os.PathLike):
        urls = [urls]
    if not isinstance(urls, Iterable) or isinstance(urls, bytes | bytearray):
        raise ShardpipeError(
            f"Shards are given as a path, a pattern or a list, not {safe_repr(urls)}."
        )
    return [as_path("A shard", entry, "a path or a pattern") for entry in urls]


def _without_split(name: str) -> tuple[str, str | None]:
    if not (match := _WITH_SPLIT.fullmatch(name)) or os.path.exists(name):
        return name, None
    return Address.of(match[1], name.secret) if isinstance(name, Address) else match[1], match[2]


def _expand_pattern(text: str, allowed: bool) -> Iterator[str]:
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
            elif match := _WITH_SPLIT.fullmatch(name):  # `address` would drop it as a fragment
                listing = parse_address(match[1])
                yield Address.of(f"{listing}#{match[2]}", listing.secret)
            elif (url := parse_address(name, allowed)).scheme == "pipe" and not allowed:
                raise ShardpipeError(
                    f"{url} would run a shell command. If you trust it, pass "
                    "shardpipe.allow_pipe(urls), or --allow-pipe to `shardpipe index`."
                )
            else:
                yield url


def _read_text_list(path: str, allowed: bool) -> list[str]:
    """The locations in a text file with one path or pattern a line."""
    try:
        with open_sequential(path) as whole:
            lines = [line.strip() for line in whole.file.read().decode("utf-8-sig").splitlines()]
    except OSError as error:
        raise ShardpipeError(f"Cannot read the list of shards {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ShardpipeError(f"The list of shards {path} is not UTF-8. Save it as such.") from None
    if any("\0" in line for line in lines):
        raise ShardpipeError(f"The list of shards {path} is not UTF-8. Save it as such.")
    entries = [line for line in lines if line and not line.startswith("#")]
    entries = [entry.strip('"') if entry[0] == '"' else entry for entry in entries]
    return [_anchor(name, path) for entry in entries for name in _expand_pattern(entry, allowed)]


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
