"""The policy of read-ahead: which members are read together, and when each read starts.

A step is one batch of this rank. The shuffle spreads a shard's neighbouring samples over the steps
of a span, so a reader that looks a span ahead can fetch them in one request.

1. `horizon` says how many bytes to look ahead, which is also the most that is buffered.
2. `plan` joins the members within the horizon into reads. Each is due with its first member.
3. `paced` says how many reads start now, in the order in which they are due. They start as memory
   comes free, so the next span arrives while this one is trained on.
4. A run may stop at an epoch's end, so `worth_risking` holds back most reads of the next epoch.
   `opening` then picks what its first steps lack, to be read without the neighbours.
5. A run's first batch is read that way too, if `delays_start` says that it would wait for others.

A read that is due starts whatever 3 and 4 say. That keeps to the bound on memory, since no read
holds a member from beyond the horizon.

Every function here is pure, and knows nothing of stores, threads or manifests.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardpipe.arrays import Ints

# `cell` is a member's index among its job's extents, so with `step` it names the member. `part` is
# 0 for a whole member, and for a part of one it is its row's number plus 1.
_FACTS = "shard", "offset", "size", "crc", "step", "epoch", "cell", "part"
MEMBER = np.dtype([(name, np.int64) for name in _FACTS])
Members = NDArray[np.void]  # of `MEMBER`

FINAL_SHARE = 1 / 4  # of the horizon is planned at a time; the rest of it must cover a span
MEMORY_SHARE = 2 / 3  # of the bound; the rest is for the spool's gaps and the jobs' own objects
MIN_HORIZON_BYTES = 128 << 20  # where spans are short: enough to keep every fetcher busy
MIN_STEPS, MAX_STEPS = 8, 256  # that this minimum may come to

MAX_READ_BYTES = 4 << 20  # a little over a block; longer reads would delay a span's first batch
HEADER_BYTES = 4096  # the most that tar puts between two members, bar very long names
GAP_SHARE = 1 / 8  # of a member's size: so much beside it is cheaper to read than to ask around
PART_GAP_BYTES = 256 << 10  # the same between the parts that one row takes of a member

BURST_BYTES = 48 << 20  # started in one step; receiving more would keep the trainer waiting
HURRY_STEPS = 16  # bursts shrink once the first read that waits is due later than this

RISK_SHARE, MIN_RISK_BYTES = 0.18, 16 << 20  # read past an epoch's end: of the run, or in bytes
OPENING_STEPS = 5  # of the next epoch, which are fetched all the same


class Reads(NamedTuple):
    """Requests in the order in which they are due. Each is for neighbours in one shard."""

    members: Members  # read by read, and by offset within each
    edges: Ints  # [read + 1]: where each begins in `members`
    steps: Ints  # [read]: when it is due
    epochs: Ints  # [read]
    sizes: Ints  # [read]: the bytes of its members

    def split(self, count: int) -> "tuple[Reads, Reads]":
        members, edges, *columns = self
        cut = edges[count]
        return (
            Reads(members[:cut], edges[: count + 1], *(column[:count] for column in columns)),
            Reads(members[cut:], edges[count:] - cut, *(column[count:] for column in columns)),
        )

    def then(self, later: "Reads") -> "Reads":
        members = np.concatenate([self.members, later.members])
        starts = np.concatenate([self.edges[:-1], self.edges[-1] + later.edges[:-1]])
        return _in_due_order(members, starts)

    def without(self, unwanted: NDArray[np.bool_]) -> "Reads":
        """The same requests, less some members. A hole in the middle of one is read over."""
        owners = np.repeat(np.arange(len(self.steps)), np.diff(self.edges))[~unwanted]
        return _in_due_order(self.members[~unwanted], _starts(owners))

    def each(self) -> list[Members]:
        return np.split(self.members, self.edges[1:-1]) if len(self.steps) else []


def horizon(step_bytes: float, span: int, epoch: int, memory: int) -> int:
    """The bytes to look ahead. `span` and `epoch` are lengths in steps."""
    least = min(MIN_HORIZON_BYTES / step_bytes, MAX_STEPS, epoch)
    steps = max(span, least, MIN_STEPS) / (1 - FINAL_SHARE)
    return int(min(steps * step_bytes, MEMORY_SHARE * memory))


def plan(members: Members, first: int, stop: int, *, last: bool) -> tuple[Reads, Members, int]:
    """Plan the earliest of the steps from `first` to `stop`, or all if they are the `last`.

    Returns their reads, the members that those leave, and the first step that is still unplanned.
    A later read is not final, since it may have neighbours that are not yet in view.
    """
    until = stop if last else first + max(1, int(FINAL_SHARE * (stop - first)))
    in_view = members["step"] < stop
    reads = join(members[in_view])
    final, later = reads.split(int(reads.steps.searchsorted(until)))
    return final, np.concatenate([later.members, members[~in_view]]), until


def join(members: Members, max_gap: int = HEADER_BYTES, max_read: int = MAX_READ_BYTES) -> Reads:
    """Few and long reads that hold all the members, and little else.

    A gap of `max_gap` bytes is read over, or a wider one beside large members.
    Epochs are kept apart: each cuts the shards in other places, and what is taken for one would
    leave holes in the reads of the next. So are the parts of members that different rows take,
    since those may overlap.
    """
    if not len(members):
        return _in_due_order(members, np.zeros(0, np.int64))
    keys = [members["offset"], members["shard"], members["epoch"]]
    if has_parts := members["part"].any():
        keys.append(_takers(members))
    members = members[np.lexsort(keys)]
    offsets, sizes = members["offset"], members["size"]
    ends = offsets + np.maximum(sizes, 1)  # an empty member, too, must lie within its read

    # Two members on each side of a gap count, since a caption may lie between it and an image.
    nearby = sliding_window_view(np.pad(sizes, (2, 1)), 4).max(axis=1)
    breaks = np.ones(len(members), np.bool_)
    gaps = max_gap + GAP_SHARE * nearby[1:]
    if has_parts:
        gaps = np.where(members["part"][1:], np.maximum(gaps, PART_GAP_BYTES), gaps)
        gaps[np.diff(_takers(members)) != 0] = -np.inf
    breaks[1:] = offsets[1:] - ends[:-1] > gaps
    breaks[1:] |= (np.diff(members["shard"]) != 0) | (np.diff(members["epoch"]) != 0)

    # Each unbroken run is cut into equal parts, so that none is left short.
    run, firsts = np.cumsum(breaks) - 1, np.flatnonzero(breaks)
    lengths = np.maximum.reduceat(ends, firsts) - offsets[firsts]
    part_bytes = np.ceil(lengths / np.ceil(lengths / max_read))
    part = (offsets - offsets[firsts][run]) // part_bytes[run]
    breaks[1:] |= np.diff(part) != 0
    return _in_due_order(members, np.flatnonzero(breaks))


def paced(reads: Reads, step: int, step_bytes: float, room: int) -> int:
    """How many reads to start, with `step` next to be handed over and `room` bytes to spare.

    The first steps of a span touch all of its blocks, so a run's start has a limit for each step.
    It is at least two steps' worth, or reading could never pull ahead.
    """
    if not len(reads.steps):
        return 0
    hurry = HURRY_STEPS / max(HURRY_STEPS, int(reads.steps[0]) - step)
    burst = max(2 * step_bytes, hurry * BURST_BYTES)
    totals = np.cumsum(reads.sizes)
    wanted = max(totals.searchsorted(burst) + 1, reads.steps.searchsorted(step, "right"))
    return int(min(wanted, totals.searchsorted(room, "right")))


def worth_risking(reads: Reads, epoch: int, used: float, risked: int) -> int:
    """How many reads may start while the trainer is in `epoch`, which may be its last.

    `used` is what the run reads up to that epoch's end, and `risked` what it has read beyond it.
    """
    allowed = max(RISK_SHARE * used, MIN_RISK_BYTES) - risked
    beyond = np.cumsum(reads.sizes * (reads.epochs > epoch))
    return int(beyond.searchsorted(max(allowed, 0), "right"))


def delays_start(due: Ints, own_bytes: int) -> bool:
    """Whether reads of these sizes would keep a run's first batch waiting for others' bytes."""
    return int(due.sum()) - own_bytes > max(own_bytes, MAX_READ_BYTES)


def opening(reads: Reads, start: int, room: int, steps: int = OPENING_STEPS) -> tuple[Reads, Reads]:
    """Short reads for the first steps of the run or epoch that begins at `start`, and the rest."""
    due, sizes = reads.members["step"], reads.members["size"]
    totals = np.cumsum([sizes[due == start + step].sum() for step in range(steps)])
    taken = due < start + totals.searchsorted(room, "right")
    return join(reads.members[taken]), reads.without(taken)


def memory_wanted(reads: Reads, step_bytes: float, span: int, memory: int) -> int | None:
    """The bound at which the horizon would cover a span, if reads are short for lack of it."""
    enough = int(span * step_bytes / (1 - FINAL_SHARE) / MEMORY_SHARE)
    short = len(reads.sizes) and reads.sizes.mean() < MAX_READ_BYTES / 4
    short = short and not reads.members["part"].any()  # no room would make those longer
    return enough if short and span > 1 and 2 * memory < enough else None


def _takers(members: Members) -> Ints:
    """A number for the row that takes each part, and 0 for whole members."""
    return np.where(members["part"], members["step"] << 32 | members["part"], 0)


def _starts(labels: Ints) -> Ints:
    return np.flatnonzero(np.diff(labels, prepend=-1))


def _in_due_order(members: Members, starts: Ints) -> Reads:
    """The reads that begin at `starts`, sorted."""
    steps = np.minimum.reduceat(members["step"], starts)
    sizes = np.add.reduceat(members["size"], starts)
    order = np.argsort(steps, kind="stable")
    counts = np.diff(starts, append=len(members))[order]
    edges = np.concatenate([[0], np.cumsum(counts)])
    moved = members[np.repeat(starts[order] - edges[:-1], counts) + np.arange(len(members))]
    return Reads(moved, edges, steps[order], members["epoch"][starts[order]], sizes[order])
