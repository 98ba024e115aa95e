"""The one form in which `pack` says what samples lack, and what --resize cut off."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, printable


class Noun(NamedTuple):
    """What messages call the files that become samples."""

    one: str
    many: str


PICTURES = Noun("picture", "pictures")
CLIPS = Noun("clip", "clips")
BOTH = Noun("picture or clip", "pictures or clips")


class Finding(NamedTuple):
    """Something that is noticed once a sample is read, and is counted over all of them."""

    what: str
    outcome: str  # or, if it stops the run, the way on
    stops_above: float | None = None  # a share of all samples, up to which it is chance


class Findings:
    """A count of what was noticed in the samples, of which there are `total`."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._counts: Counter[Finding] = Counter()
        self._first: dict[Finding, str] = {}

    def add(self, origin: str, found: list[Finding]) -> None:
        self._counts.update(found)
        for finding in found:
            self._first[finding] = min(origin, self._first.get(finding, origin))
            share = finding.stops_above
            if share is not None and self._counts[finding] > share * self._total:
                cause = f"{finding.what}, such as {origin}, stopped the run. {finding.outcome}"
                raise ShardpipeError(printable(f"{cause} Nothing was written."))

    def advice(self) -> Iterator[str]:
        for finding in sorted(self._counts, key=lambda finding: finding.what):
            if finding.stops_above is None:
                count, first = self._counts[finding], self._first[finding]
                yield _line(finding.what, count, first, finding.outcome)


def advise(what: str, places: Sequence[str], outcome: str) -> Iterator[str]:
    """A line about some files or rows, unless there are none."""
    if places:
        yield _line(what, len(places), places[0], outcome)


def _line(what: str, count: int, first: str, outcome: str) -> str:
    return printable(f"{what}: {count:,}, such as {first}. {outcome}")
