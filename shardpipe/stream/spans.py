"""Members that coming jobs need, joined with their neighbours into long ranges."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from threading import Event

from shardpipe.storage.shard import Extent

MAX_SPAN_BYTES = 4 << 20  # a little over a block; longer ones would delay a window's first batch
HEADERS = 4096  # the most that tar puts between two members, bar very long names

_offset = attrgetter("extent.offset")


@dataclass(slots=True, eq=False)
class Need:
    """One member, for one job."""

    extent: Extent
    slack: int  # unwanted bytes next to it that are cheaper to read than to ask around
    epoch: int
    ours: bool  # False if another DataLoader worker makes this job
    span: "Span | None" = None
    held: bool = False  # whether memory was set aside for it
    data: bytes | None = None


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
        insort(self._shards.setdefault((need.epoch, need.extent.shard.url), []), need, key=_offset)

    def take_around(self, need: Need) -> list[Need]:
        """Remove and return a need with all that can be read in the same request."""
        key = need.epoch, need.extent.shard.url
        needs = self._shards[key]
        first = last = needs.index(need, bisect_left(needs, need.extent.offset, key=_offset))

        def joins(left: int, right: int, size: int) -> bool:
            gap = needs[right].extent.offset - needs[left].extent.end
            return gap <= min(needs[left].slack, needs[right].slack) and size <= MAX_SPAN_BYTES

        while first and joins(first - 1, first, need.extent.end - needs[first - 1].extent.offset):
            first -= 1
        start = needs[first].extent.offset
        while last + 1 < len(needs) and joins(last, last + 1, needs[last + 1].extent.end - start):
            last += 1
        taken = needs[first : last + 1]
        del needs[first : last + 1]
        if not needs:
            del self._shards[key]
        return taken
