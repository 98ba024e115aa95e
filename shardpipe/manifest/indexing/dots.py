"""Tells a field with a dot in it, such as `depth.png`, from a name that was split too early."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from shardpipe.errors import describe
from shardpipe.manifest.indexing.shard_scan import ShardScan

MAX_SERIES = 16  # numbered members of a sample, if there are few samples: not cat.0 to cat.999


class Dots:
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
        is_short = len(counts) <= max(MAX_SERIES, 8 * holders)
        return several and recurring and (is_short or _are_frames(counts))


def _are_frames(extensions: Iterable[str]) -> bool:
    """Numbers that are padded with zeros to one width, and that have no gap."""
    numbers = sorted(extension.partition(".")[0] for extension in extensions)
    is_padded = numbers[0].startswith("0") and len(set(map(len, numbers))) == 1
    return is_padded and int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers)
