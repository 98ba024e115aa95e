"""Keeps or excludes samples by a list of keys."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.part import Part, Parts
from shardpipe.storage.urls import Location

Keys = Location | Iterable[str]  # a text file with one to a line, or the keys themselves


def read_keys(keys: Keys) -> set[str]:
    if not isinstance(keys, str | os.PathLike):
        found = set(keys)
        if odd := [key for key in found if not isinstance(key, str)]:
            raise ShardpipeError(f'Keys are strings, such as "000123", not {odd[0]!r}.')
        return found
    name = f"list of keys {printable(os.fspath(keys))}"
    try:
        text = Path(keys).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise ShardpipeError(f"Cannot read the {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ShardpipeError(f"The {name} is not UTF-8. Save it as such.")
    return {line.strip() for line in text.split("\n")} - {""}


def subset(parts: Parts, keep: set[str] | None, exclude: set[str]) -> tuple[Parts, int]:
    """The chosen samples, and the number of the others."""

    def chosen(part: Part) -> list[bool]:
        return [(keep is None or key in keep) and key not in exclude for key in part.keys]

    unseen, kept, total, example = (keep or set()) | exclude, 0, 0, ""
    for _, part in parts():
        unseen.difference_update(part.keys)
        kept, total = kept + sum(chosen(part)), total + len(part.keys)
        example = example or "".join(part.keys[:1])
    hint = printable(f'A key is a member\'s name without its extension, such as "{example}".')
    if not kept:
        raise ShardpipeError(f"The lists of keys leave none of the {total:,} samples. {hint}")
    if unseen:
        warnings.warn(
            f"{len(unseen):,} listed key(s) match no sample: {abridge(sorted(unseen))}. {hint}",
            stacklevel=3,
        )

    def remaining() -> Iterator[tuple[str, Part]]:
        return ((url, _only(part, chosen(part))) for url, part in parts())

    return remaining, total - kept


def _only(part: Part, chosen: list[bool]) -> Part:
    if all(chosen):
        return part
    members = part.members[np.array(chosen)[part.members["sample"]]]
    members["sample"] = (np.cumsum(chosen) - 1)[members["sample"]]
    fields, members["field"] = np.unique(members["field"], return_inverse=True)
    keys = [key for key, stays in zip(part.keys, chosen, strict=True) if stays]
    return replace(part, keys=keys, fields=[part.fields[i] for i in fields], members=members)
