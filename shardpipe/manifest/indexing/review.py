"""Looks over the scans of all shards before a manifest is written."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from shardpipe.errors import ShardpipeError, abridge, describe
from shardpipe.formats.names import Split
from shardpipe.manifest.indexing.dots import Dots
from shardpipe.manifest.indexing.shard_scan import Fault, ShardScan

MAX_LISTED_FAULTS = 1000
MAX_FIELDS = 1000

SkipBad = bool | Literal["samples"]  # "samples" passes over no fault of a whole shard


class Wording(NamedTuple):
    """How a refusal opens, and the way past faults that is open to whoever asked."""

    opening: str
    way_out: str


TO_INDEXER = Wording(
    "Nothing was written.", "Pass --skip-bad (skip_bad=True) to index what is sound."
)
TO_STREAM = Wording(
    "The tars cannot be indexed.",
    "To use what is sound, write a manifest with `shardpipe index --skip-bad`, and pass that.",
)


class Notes(NamedTuple):
    """What the tars hold and the manifest does not."""

    ignored: dict[str, dict[str, Any]]  # why: {"count", "first"}
    left_out: list[tuple[str, Fault]]  # with the shard's URL
    warnings: tuple[str, ...] = ()  # for whoever indexes, and not stored


def review(
    scans: Iterable[tuple[str, ShardScan]], skip_bad: SkipBad, split: Split, wording: Wording
) -> Notes:
    """Raise with all faults at once, unless they may be skipped."""
    notes, samples, dots = Notes({}, []), 0, Dots()
    fields: dict[str, None] = {}
    for url, scan in scans:
        samples += len(scan.keys)
        notes.left_out.extend((url, fault) for fault in scan.faults)
        for why, (count, first) in scan.ignored.items():
            notes.ignored.setdefault(why, {"count": 0, "first": first})["count"] += count
        if len(fields) <= MAX_FIELDS:
            fields |= dict.fromkeys(scan.fields)
            dots.add(url, scan)

    if skip_bad == "samples":
        skip_bad = all(fault.key is not None for _, fault in notes.left_out)
    if notes.left_out and not (skip_bad and samples):
        way_out = f"\n{wording.way_out}" if samples else ""
        raise ShardpipeError(f"{wording.opening} {_listed(notes.left_out)}{way_out}")
    if not samples:
        ignored = abridge([f"{note['count']:,} {why}" for why, note in notes.ignored.items()])
        raise ShardpipeError(f"The source is empty: its shards hold {ignored or 'no file'}.")
    advice = dots.advice() if split == "first" else None
    if len(fields) > MAX_FIELDS:
        raise ShardpipeError(
            f"{wording.opening} The samples have more than the limit of {MAX_FIELDS:,} "
            f"different fields. {advice or f'Among them: {abridge(list(fields), 5)}.'}"
        )
    left_out = f"Left out of the manifest: {_listed(notes.left_out, 10)}" if notes.left_out else ""
    return notes._replace(warnings=tuple(filter(None, (left_out, advice))))


def _listed(faults: list[tuple[str, Fault]], most: int = MAX_LISTED_FAULTS) -> str:
    lines = [describe(url, *fault) for url, fault in faults[:most]]
    if len(faults) > most:
        lines.append(f"and {len(faults) - most:,} more, which --skip-bad records in the manifest")
    return "\n  ".join([f"{len(faults):,} fault(s):", *lines])
