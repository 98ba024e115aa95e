"""Keeps or excludes samples by a list of keys."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.storage.filetypes import HEAD_BYTES, file_type
from shardpipe.storage.locations.expand import Location, as_path, shown

Keys = Location | Iterable[str]  # a text file with one to a line, or the keys themselves


class KeyFilter(NamedTuple):
    """The keys that a manifest is to hold, as `keep` and `exclude` give them."""

    keep: set[str] | None
    exclude: set[str]

    def wants(self, key: str) -> bool:
        return (self.keep is None or key in self.keep) and key not in self.exclude


def read_keys(argument: str, keys: Keys) -> set[str]:
    if isinstance(keys, Iterable) and not isinstance(keys, str | bytes | bytearray | os.PathLike):
        return set(map(_checked, keys))
    path = as_path(argument, keys, "a list of keys, or a text file with one to a line")
    name = f"list of keys {printable(path)}"
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ShardpipeError(f"Cannot read the {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        what = file_type(data[:HEAD_BYTES])
        binary = f" but {what}" if what and what != "plain text" else ""
        raise ShardpipeError(f"The {name} is not UTF-8{binary}. Save it as such, one key a line.")
    return {line.strip() for line in re.split(r"[\r\n]", text)} - {""}


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise ShardpipeError(f'Keys are strings, such as "000123", not {shown(key)}.')
    return key


def subset(scans: ShardScans, key_filter: KeyFilter) -> tuple[ShardScans, int, list[str]]:
    """The chosen samples, the number of the others, and warnings."""

    def chosen(scan: ShardScan) -> list[bool]:
        return list(map(key_filter.wants, scan.keys))

    unseen, kept, total, example = (key_filter.keep or set()) | key_filter.exclude, 0, 0, ""
    for _, scan in scans():
        unseen.difference_update(scan.keys)
        kept, total = kept + sum(chosen(scan)), total + len(scan.keys)
        example = example or "".join(scan.keys[:1])
    hint = printable(f'A key is a member\'s name without its extension, such as "{example}".')
    if not kept:
        raise ShardpipeError(f"The lists of keys leave none of the {total:,} samples. {hint}")
    warning = f"{len(unseen):,} listed key(s) match no sample: {abridge(sorted(unseen))}. {hint}"

    def remaining() -> Iterator[tuple[str, ShardScan]]:
        return ((url, _only(scan, chosen(scan))) for url, scan in scans())

    return remaining, total - kept, [warning] if unseen else []


def _only(scan: ShardScan, chosen: list[bool]) -> ShardScan:
    if all(chosen):
        return scan
    members = scan.members[np.array(chosen)[scan.members["sample"]]]
    members["sample"] = (np.cumsum(chosen) - 1)[members["sample"]]
    fields, members["field"] = np.unique(members["field"], return_inverse=True)
    keys = [key for key, stays in zip(scan.keys, chosen, strict=True) if stays]
    return replace(scan, keys=keys, fields=[scan.fields[i] for i in fields], members=members)
