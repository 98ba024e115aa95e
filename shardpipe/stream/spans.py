"""Members that coming jobs need, joined with their neighbours into long ranges."""

from bisect import bisect_left, insort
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


class Unfetched:
    """Needs by shard, in order of offset.

    Epochs are kept apart: each cuts the shards in other places, and what is taken for one would
    leave holes in the ranges of the next.
    """

    def __init__(self) -> None:
        self._shards: dict[tuple[int, str], list[Need]] = {}

    def add(self, need: Need) -> None:
        insort(self._shards.setdefault((need.epoch, need.shard.url), []), need, key=_offset)

    def take_around(self, need: Need) -> list[Need]:
        """Remove and return a need with all that can be read in the same request."""
        key = need.epoch, need.shard.url
        needs = self._shards[key]
        first = last = needs.index(need, bisect_left(needs, need.offset, key=_offset))
        least = need.offset + need.size - MAX_SPAN_BYTES
        while first and (left := needs[first - 1]).offset >= least and _near(left, needs[first]):
            first -= 1
        most = needs[first].offset + MAX_SPAN_BYTES
        for right in islice(needs, last + 1, None):
            if right.offset + right.size > most or not _near(needs[last], right):
                break
            last += 1
        taken = needs[first : last + 1]
        del needs[first : last + 1]
        if not needs:
            del self._shards[key]
        return taken


def _near(left: Need, right: Need) -> bool:
    gap = right.offset - left.offset - left.size
    return gap <= left.slack and gap <= right.slack
