"""Looks over the scans of all shards before a manifest is written."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from shardpipe.errors import ShardpipeError, abridge, describe, log
from shardpipe.manifest.indexing.dots import Dots
from shardpipe.manifest.indexing.shard_scan import Fault, ShardScan

MAX_LISTED_FAULTS = 1000
MAX_FIELDS = 1000

SkipBad = bool | Literal["samples"]  # "samples" passes over no fault of a whole shard


class Choices(NamedTuple):
    """What whoever indexes has said of the cases that would otherwise be refused."""

    skip_bad: SkipBad = False
    split_is_given: bool = False
    allow_overlap: bool = False
    by_stream: bool = False  # which has none of the flags that settle these

    def refusal(self, cause: str, way_out: str = "") -> ShardpipeError:
        """`way_out` speaks of the flags of `shardpipe index`."""
        if not self.by_stream:
            return ShardpipeError(f"Nothing was written. {cause}{way_out}")
        way_out += way_out and " Then pass that manifest in place of the tars."
        return ShardpipeError(f"The tars cannot be indexed. {cause}{way_out}")


class Notes(NamedTuple):
    """What the tars hold and the manifest does not."""

    ignored: dict[str, dict[str, Any]]  # why: {"count", "first"}
    left_out: list[tuple[str, Fault]]  # with the shard's URL
    warnings: tuple[str, ...] = ()  # for whoever indexes, and not stored


def review(
    scans: Iterable[tuple[str, ShardScan]], missing: dict[str, str], choices: Choices
) -> Notes:
    """Raise with all faults at once, unless they may be skipped. `missing` are no tars at all."""
    notes = Notes({}, [(url, Fault(None, f"it is {what}")) for url, what in missing.items()])
    samples, dots = 0, Dots()
    fields: dict[str, None] = {}
    undecodable: list[tuple[str, Fault]] = []
    for url, scan in scans:
        samples += len(scan.keys)
        notes.left_out.extend((url, fault) for fault in scan.faults)
        undecodable.extend((url, fault) for fault in scan.undecodable)
        for why, (count, first) in scan.ignored.items():
            notes.ignored.setdefault(why, {"count": 0, "first": first})["count"] += count
        if len(fields) <= MAX_FIELDS:
            fields |= dict.fromkeys(scan.fields)
            dots.add(url, scan)

    skips = choices.skip_bad
    if skips == "samples":
        skips = all(fault.key is not None for _, fault in notes.left_out)
    if notes.left_out and not (skips and samples):
        way_out = "\nTo use what is sound, run `shardpipe index --skip-bad` (skip_bad=True)."
        raise choices.refusal(_listed(notes.left_out), way_out if samples else "")
    if not samples:
        ignored = abridge([f"{note['count']:,} {why}" for why, note in notes.ignored.items()])
        raise ShardpipeError(f"The source is empty: its shards hold {ignored or 'no file'}.")
    if len(fields) > MAX_FIELDS:
        raise choices.refusal(
            f"The samples have more than the limit of {MAX_FIELDS:,} different fields, among them "
            f"{abridge(list(fields), 5)}.",
            ' If the dots belong to the keys, run `shardpipe index --split last` (split="last").',
        )
    if not choices.split_is_given and (doubt := dots.doubt()):
        raise choices.refusal(
            doubt,
            ' Run `shardpipe index` with --split last (split="last") if that dot belongs to the '
            "key, or with --split first if it starts the field.",
        )
    if undecodable:
        log.info(
            f"{len(undecodable):,} member(s) are sound, but a fault to a field that has no decoder "
            f"of its own. The first is {describe(undecodable[0][0], *undecodable[0][1])}."
        )
    left_out = f"Left out of the manifest: {_listed(notes.left_out, 10)}"
    return notes._replace(warnings=(left_out,) if notes.left_out else ())


def _listed(faults: list[tuple[str, Fault]], most: int = MAX_LISTED_FAULTS) -> str:
    lines = [describe(url, *fault) for url, fault in faults[:most]]
    if len(faults) > most:
        lines.append(f"and {len(faults) - most:,} more, which --skip-bad records in the manifest")
    return "\n  ".join([f"{len(faults):,} fault(s):", *lines])
