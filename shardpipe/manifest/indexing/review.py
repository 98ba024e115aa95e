"""Looks over the scans of all shards before a manifest is written.

Errors are reported together, or recorded if they may be skipped. Names whose dots may belong to the
key are refused, since splitting them wrongly would merge or part samples in silence.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, describe, log
from shardpipe.manifest.indexing.shard_scan import Fault, ShardScan

MAX_LISTED_FAULTS = 1000
MAX_FIELDS = 1000
_MAX_SERIES = 16  # numbered members of a sample, if there are few samples: not cat.0 to cat.999


class Choices(NamedTuple):
    """What whoever indexes has said of the cases that would otherwise be refused."""

    skip_bad: bool | Literal["samples"] = False  # "samples" skips no error of a whole shard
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
    samples, dots = 0, _DottedFields()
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
        raise choices.refusal(_list_faults(notes.left_out), way_out if samples else "")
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
    left_out = f"Left out of the manifest: {_list_faults(notes.left_out, 10)}"
    return notes._replace(warnings=(left_out,) if notes.left_out else ())


def _list_faults(faults: list[tuple[str, Fault]], most: int = MAX_LISTED_FAULTS) -> str:
    lines = [describe(url, *fault) for url, fault in faults[:most]]
    if len(faults) > most:
        lines.append(f"and {len(faults) - most:,} more, which --skip-bad records in the manifest")
    return "\n  ".join([f"{len(faults):,} fault(s):", *lines])


class _DottedFields:
    """Counts of the fields that have a dot in their name, over all shards.

    `0.jpg`, `1.jpg` and so on are one family of fields, `#.jpg`.
    """

    def __init__(self) -> None:
        self._fields: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by family
        self._holders: Counter[str] = Counter()  # samples with a member of the family
        self._accompanied: Counter[str] = Counter()  # those that have a plain member too
        self._chances: Counter[str] = Counter()  # samples of the shards that have the family
        self._examples: dict[str, tuple[str, str, str]] = {}  # shard, key, extension
        self._plain: set[str] = set()

    def add(self, url: str, scan: ShardScan) -> None:
        dotted = np.array(["." in name.removesuffix(".gz") for name in scan.fields], np.bool_)
        self._plain.update(name for name, dot in zip(scan.fields, dotted, strict=True) if not dot)
        odd = dotted[scan.members["field"]]
        plain_holders = set(scan.members["sample"][~odd].tolist()) if odd.any() else set()
        holders: defaultdict[str, set[int]] = defaultdict(set)
        families = [re.sub(r"^\d+\.", "#.", name) for name in scan.fields]
        for sample, field in scan.members[["sample", "field"]][odd].tolist():
            family, extension = families[field], scan.fields[field]
            holders[family].add(sample)
            self._fields[family][extension] += 1
            self._examples.setdefault(family, (url, scan.keys[sample], extension))
        for family, samples in holders.items():
            self._holders[family] += len(samples)
            self._accompanied[family] += len(samples & plain_holders)
            self._chances[family] += len(scan.keys)

    def doubt(self) -> str | None:
        """A member whose key may as well go on past its first dot, if there is one."""
        if (family := next((f for f in self._fields if not self._is_field(f)), None)) is None:
            return None
        url, key, extension = self._examples[family]
        return describe(url, key, f'split at the first dot, it would have a field "{extension}".')

    def _is_field(self, family: str) -> bool:
        holders, counts = self._holders[family], self._fields[family]
        # Splitting at the last dot would part `a.0.jpg` from its `a.json`.
        if 2 * self._accompanied[family] > holders and family.partition(".")[2] not in self._plain:
            return True
        if 2 * holders < self._chances[family]:
            return False
        if not family.startswith("#."):
            return bool(re.fullmatch(r"[a-z][\w.-]*", family))
        several = counts.total() > holders or self._accompanied[family] == holders
        recurring = 2 * max(counts.values()) > holders  # unlike the fractions of timestamps
        is_short = len(counts) <= max(_MAX_SERIES, 8 * holders)
        return several and recurring and (is_short or _are_frames(counts))


def _are_frames(extensions: Iterable[str]) -> bool:
    """Numbers that are padded with zeros to one width, and that have no gap."""
    numbers = sorted(extension.partition(".")[0] for extension in extensions)
    is_padded = numbers[0].startswith("0") and len(set(map(len, numbers))) == 1
    return is_padded and int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers)
