"""Members that coming jobs need, joined with their neighbours into long ranges."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from threading import Event

from shardpipe.storage.shard import Shard

MAX_SPAN_BYTES = 4 << 20  # a little over a block; longer ones would delay a window's first batch
HEADERS = 4096  # the most that tar puts between two members, bar very long names

_offset = attrgetter("offset")


@dataclass(slots=True, eq=False)
class Need:
    """One member, for one job. It is flat, since the garbage collector visits every object."""

    shard: Shard
    offset: int
    size: int
    crc: int
    slack: int  # unwanted bytes next to it that are cheaper to read than to ask around
    epoch: int
    ours: bool  # False if another DataLoader worker makes this job
    span: "Span | None" = None
    held: bool = False  # whether memory was set aside for it
    place: int | None = None  # in the spool
    data: bytes | None = None  # until it has a place


@dataclass(slots=True, eq=False)
class Span:
    """One request."""

    done: Event = field(default_factory=Event)
    error: Exception | None = None
    unserved: list[Need] | None = None  # after an outage only, as they refer back to this


class Unfetched:
    """Needs by shard, in order of offset.

    Epochs are kept apart: each cuts the shards in other places, and what is taken for one would
    leave holes in the ranges of the next.
    """

    def __init__(self) -> None:
        self._shards: dict[tuple[int, str], list[Need]] = {}

    def add(self, need: Need) -> None:
        insort(self._shards.setdefault((need.epoch, need.shard.url), []), need, key=_offset)

    def remove(self, need: Need) -> None:
        """Take a need out alone. A range that it was part of will be read over the hole."""
        needs, place = self._find(need)
        if 0 < place < len(needs) - 1:
            left, right = needs[place - 1], needs[place + 1]
            if _near(left, need) and _near(need, right):
                for side in left, right:
                    side.slack = max(side.slack, _gap(left, right))
        self._take(need, place, place)

    def take_around(self, need: Need) -> list[Need]:
        """Remove and return a need with all that can be read in the same request."""
        needs, first = self._find(need)
        last = first
        least = need.offset + need.size - MAX_SPAN_BYTES
        while first and (left := needs[first - 1]).offset >= least and _near(left, needs[first]):
            first -= 1
        most = needs[first].offset + MAX_SPAN_BYTES
        for right in islice(needs, last + 1, None):
            if right.offset + right.size > most or not _near(needs[last], right):
                break
            last += 1
        return self._take(need, first, last)

    def _find(self, need: Need) -> tuple[list[Need], int]:
        needs = self._shards[need.epoch, need.shard.url]
        return needs, needs.index(need, bisect_left(needs, need.offset, key=_offset))

    def _take(self, need: Need, first: int, last: int) -> list[Need]:
        needs = self._shards[key := (need.epoch, need.shard.url)]
        taken = needs[first : last + 1]
        del needs[first : last + 1]
        if not needs:
            del self._shards[key]
        return taken


def joined(needs: list[Need]) -> Iterator[list[Need]]:
    """These needs and no others, by request."""
    unfetched, taken = Unfetched(), set[Need]()
    for need in needs:
        unfetched.add(need)
    for need in needs:
        if need not in taken:
            taken.update(neighbours := unfetched.take_around(need))
            yield neighbours


def _gap(left: Need, right: Need) -> int:
    return right.offset - left.offset - left.size


def _near(left: Need, right: Need) -> bool:
    gap = _gap(left, right)
    return gap <= left.slack and gap <= right.slack
