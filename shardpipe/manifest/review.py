"""Looks over the scans of all shards before a manifest is written."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, describe
from shardpipe.manifest.names import Split
from shardpipe.manifest.part import Fault, Part

MAX_LISTED_FAULTS = 1000
MAX_FIELDS = 1000


class Notes(NamedTuple):
    """What the tars hold and the manifest does not."""

    ignored: dict[str, dict[str, Any]]  # why: {"count", "first"}
    left_out: list[tuple[str, Fault]]  # with the shard's URL


def review(parts: Iterable[tuple[str, Part]], skip_bad: bool, split: Split) -> Notes:
    """Raise with all faults at once, unless they may be skipped."""
    notes, samples = Notes({}, []), 0
    counts: Counter[str] = Counter()
    chances: Counter[str] = Counter()  # the samples of the shards that have an extension at all
    examples: dict[str, tuple[str, str]] = {}  # extension: (shard, key)
    for url, part in parts:
        samples += len(part.keys)
        notes.left_out.extend((url, fault) for fault in part.faults)
        for why, (count, first) in part.ignored.items():
            notes.ignored.setdefault(why, {"count": 0, "first": first})["count"] += count
        fields = np.unique(part.members["field"], return_index=True, return_counts=True)
        for number, first, count in zip(*(column.tolist() for column in fields), strict=True):
            extension = part.fields[number]
            if extension in counts or len(counts) <= MAX_FIELDS:
                counts[extension] += count
                chances[extension] += len(part.keys)
                examples.setdefault(extension, (url, part.keys[part.members["sample"][first]]))

    if notes.left_out and not (skip_bad and samples):
        way_out = "\nPass --skip-bad (skip_bad=True) to index what is sound." if samples else ""
        raise ShardpipeError(f"Nothing was written. {_listed(notes.left_out)}{way_out}")
    if not samples:
        ignored = abridge([f"{note['count']:,} {why}" for why, note in notes.ignored.items()])
        raise ShardpipeError(f"The source is empty: its shards hold {ignored or 'no file'}.")
    dots = _stray_dots(counts, chances, examples) if split == "first" else None
    if len(counts) > MAX_FIELDS:
        raise ShardpipeError(
            f"Nothing was written. The samples have more than the limit of {MAX_FIELDS:,} "
            f"different fields. {dots or f'Among them: {abridge(list(counts), 5)}.'}"
        )
    if notes.left_out:
        warnings.warn(f"Left out of the manifest: {_listed(notes.left_out, 10)}", stacklevel=3)
    if dots:
        warnings.warn(dots, stacklevel=3)
    return notes


def _stray_dots(
    counts: Counter[str], chances: Counter[str], examples: dict[str, tuple[str, str]]
) -> str | None:
    """On most samples, `depth.png` is a field. `0.jpg`, or a rare one, is the end of a name."""
    dotted = (extension for extension in counts if "." in extension.removesuffix(".gz"))
    odd = [e for e in dotted if 2 * counts[e] < chances[e] or not re.fullmatch(r"[a-z][\w.-]*", e)]
    if not odd:
        return None
    cause = (
        f'a name is split at its first dot, so this sample has a field "{odd[0]}". If the dot '
        'belongs to the name, index with --split last (split="last").'
    )
    return describe(*examples[odd[0]], cause)


def _listed(faults: list[tuple[str, Fault]], most: int = MAX_LISTED_FAULTS) -> str:
    lines = [describe(url, *fault) for url, fault in faults[:most]]
    if len(faults) > most:
        lines.append(f"and {len(faults) - most:,} more, which --skip-bad records in the manifest")
    return "\n  ".join([f"{len(faults):,} fault(s):", *lines])
