"""Keeps or excludes samples by a list of keys."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.indexing.tables import read_file
from shardpipe.manifest.keys import KeyIndex, KeyList
from shardpipe.storage.address import address, is_remote
from shardpipe.storage.locations.expand import Location, as_path, shown

Keys = Location | Iterable[str]  # a text file with one to a line, or the keys themselves
Flags = NDArray[np.bool_]


class KeyFilter(NamedTuple):
    """The keys that a manifest or a view is to hold, as `keep` and `exclude` give them."""

    keep: set[str] | None
    exclude: set[str]
    missing_ok: bool = False

    def wants(self, index: KeyIndex) -> Flags:
        """[sample]: whether it stays."""
        return self._replace(missing_ok=True).choose(index)[0]

    def choose(self, index: KeyIndex) -> tuple[Flags, list[str]]:
        """The same, with warnings. A list that cannot be meant as it is spelt is refused."""
        warnings = []

        def mark(keys: set[str]) -> Flags:
            given, flags = sorted(keys), np.zeros(len(index), np.bool_)
            found, samples = index.find(given)
            flags[samples] = True
            unseen = [given[n] for n in np.setdiff1d(np.arange(len(given)), found).tolist()]
            if unseen and not self.missing_ok:
                warnings.append(_check_unseen(index, unseen, flags))
            return flags

        kept = ~mark(self.exclude)
        return kept if self.keep is None else kept & mark(self.keep), warnings


def _check_unseen(index: KeyIndex, unseen: list[str], found: Flags) -> str:
    """A list may be for a larger dataset. But a sample that is to go must not stay by a slip."""
    count = f"{len(unseen):,} listed key(s) match no sample"
    if alike := index.find_misspelt(unseen, found):
        fault = printable('{}, but "{}" resembles the key "{}".'.format(count, *alike))
    elif not found.any():
        fault = f"No listed key matches a sample: {abridge(unseen)}."
    else:
        return f"{count}: {abridge(unseen)}."
    raise ShardpipeError(
        f'{fault} A key is a member\'s path without its extension, such as "{index.example}". If '
        "the list is right, and names samples that are not here, pass missing_ok=True "
        "(--missing-ok)."
    )


def read_keys(argument: str, keys: Keys) -> set[str]:
    if isinstance(keys, Iterable) and not isinstance(keys, str | bytes | bytearray | os.PathLike):
        return set(map(_checked, keys))
    path = as_path(argument, keys, "a list of keys, or a text file with one to a line")
    path = address(path) if is_remote(path) else os.path.expanduser(path)
    try:
        text = read_file("list of keys", path).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ShardpipeError(
            printable(f"The list of keys {path} is not UTF-8. Save it as such, one key a line.")
        )
    # Files that were joined with `cat` have a byte order mark inside.
    return {line.strip() for line in re.split("[\r\n\ufeff]", text)} - {""}


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise ShardpipeError(f'Keys are strings, such as "000123", not {shown(key)}.')
    return key


def subset(scans: ShardScans, key_filter: KeyFilter) -> tuple[ShardScans, int, list[str]]:
    """The chosen samples, the number of the others, and warnings."""
    keys = KeyList(scan.keys for _, scan in scans())
    kept, warnings = key_filter.choose(KeyIndex(keys))
    if not kept.any():
        raise ShardpipeError(f"The lists of keys leave none of the {len(kept):,} samples.")
    by_shard = np.split(kept, keys.starts[1:-1])

    def remaining() -> Iterator[tuple[str, ShardScan]]:
        return (
            (url, scan.only(own.tolist()))
            for (url, scan), own in zip(scans(), by_shard, strict=True)
        )

    return remaining, len(kept) - int(np.count_nonzero(kept)), warnings
