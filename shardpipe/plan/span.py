"""The batches of one span: which of them fall due in it, and which visit gets which row.

A visit stays near the slot whose piece it came in, so that a rank reads long stretches.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardpipe.arrays import CHUNK, Ints, narrowest, number_within, tally
from shardpipe.plan.draws import derive, draws, permutation


def deal(homes: Ints, slots: int) -> Ints:
    """Indices into `homes` as [slot, depth], the same number for every slot.

    A slot keeps its own samples, earliest first, as far as it has room. The surplus fills the gaps
    of other slots: first within pairs of slots, then within fours, and so on. Whatever the batch
    size turns out to be, a rank's neighbouring slots have thus settled among themselves before any
    of them turns to another rank's stretch of the data.
    """
    depth = len(homes) // slots
    # NumPy sorts 16-bit keys by radix.
    order = np.argsort(homes.astype(np.min_scalar_type(slots - 1)), kind="stable")
    order = order.astype(narrowest(len(order)))
    own = tally(homes, slots)
    kept = np.minimum(own, depth)
    # In that order, each slot has a run of samples that stay, and then one of surplus.
    run_lengths = np.stack([kept, own - kept], axis=1).ravel()
    stays = np.repeat(np.tile([True, False], slots), run_lengths)
    filled = (np.arange(depth) < kept[:, None]).ravel()
    dealt = np.empty_like(order)
    dealt[filled] = order[stays]

    surplus, gaps = order[~stays], np.flatnonzero(~filled)
    reach = 1
    while len(gaps):
        reach *= 2
        givers, takers = homes[surplus] // reach, gaps // (depth * reach)
        given, supply = number_within(givers, slots)
        taken, demand = number_within(takers, slots)
        leaves, fills = given < demand[givers], taken < supply[takers]
        dealt[gaps[fills]] = surplus[leaves]
        surplus, gaps = surplus[~leaves], gaps[~fills]
    return dealt.reshape(slots, depth)


class BucketVisits(NamedTuple):
    """One bucket's whole batches in a span, not yet dealt."""

    indexes: Ints  # into the sequence
    homes: Ints  # the slot of each
    batch: int  # rows


Dealt = tuple[Ints, dict[int, Ints]]  # the bucket of each batch; each bucket's indexes, in order


def deal_together(lots: Iterable[tuple[int, BucketVisits]], slots: int, key: int) -> Dealt:
    """Every batch fills all slots: deal each bucket into a pile for each row, and shuffle those."""
    dealt, counts, pile_key = {}, {}, _pile_key(key)
    for bucket, (indexes, homes, batch) in lots:  # one at a time: a lot can take tens of MB
        rows = homes if batch == slots else homes.astype(np.int64) * batch // slots
        piles = indexes[deal(rows, batch)]  # [row, batch]
        for some in np.array_split(piles, 1 + piles.size // CHUNK):
            order = np.argsort(draws(pile_key, some), axis=1)
            some[:] = np.take_along_axis(some, order, axis=1)
        dealt[bucket], counts[bucket] = piles.T.ravel(), len(indexes) // batch
    buckets = _bucket_of_each_batch(counts)
    return buckets[permutation(derive(key, "rows"), len(buckets))], dealt


def deal_to_lanes(lots: dict[int, BucketVisits], lanes: int, key: int) -> Dealt:
    """Every batch belongs to one lane of neighbouring slots, and all lanes get equally many."""
    buckets = _bucket_of_each_batch(
        {bucket: len(lot.indexes) // lot.batch for bucket, lot in lots.items()}
    )
    if not lots:
        return buckets, {}
    # Line up all batches by the home of their middle row, and give each lane a stretch of them.
    by_home = {bucket: np.argsort(lot.homes, kind="stable") for bucket, lot in lots.items()}
    middles = [lot.homes[by_home[b][lot.batch // 2 :: lot.batch]] for b, lot in lots.items()]
    by_lane = np.argsort(np.concatenate(middles), kind="stable").reshape(lanes, -1)
    shuffled = np.argsort(draws(derive(key, "rows"), by_lane), axis=1)
    order = np.take_along_axis(by_lane, shuffled, axis=1).T.ravel()  # step by step, lane by lane
    numbers = np.split(np.argsort(order), np.cumsum(list(map(len, middles)))[:-1])

    dealt, pile_key = {}, _pile_key(key)
    for (bucket, lot), own in zip(lots.items(), numbers, strict=True):
        indexes = lot.indexes[by_home[bucket]]
        # Within each lane, as above: piles of neighbours, shuffled, and read across.
        lane = np.repeat(own % lanes, lot.batch)
        within, lane_sizes = number_within(lane, lanes)
        pile, depth = np.divmod(within, lane_sizes[lane] // lot.batch)
        mixed = indexes[np.lexsort((draws(pile_key, indexes), pile, lane))]
        batches = mixed[np.lexsort((depth, lane))].reshape(-1, lot.batch)
        dealt[bucket] = batches[np.argsort(own)].ravel()
    return buckets[order], dealt


def order_by_cycle(sources: Ints, cycles: Ints) -> Ints:
    """An order in which no source's later cycle precedes its earlier. Few visits move for it."""
    order = np.arange(len(cycles))
    as_dealt, as_wanted = np.argsort(sources, kind="stable"), np.lexsort((cycles, sources))
    wrong = as_dealt[cycles[as_dealt] != cycles[as_wanted]]
    order[wrong] = wrong[np.lexsort((cycles[wrong], sources[wrong]))]
    return order


def _pile_key(key: int) -> int:
    return derive(key, "columns")  # the word is part of the stored order


def _bucket_of_each_batch(batches: dict[int, int]) -> Ints:
    return np.repeat(np.array(list(batches), np.int64), list(batches.values()))


class Timetable:
    """The whole batches of every span. `spans` gives each one's buckets, in order, and its visits.

    A span lists only the buckets that have a batch in it, so the table is no larger than the
    number of batches, however many buckets there are.
    """

    def __init__(
        self, sizes: Ints, batch: Ints, lanes: int, key: int, spans: Iterable[tuple[Ints, Ints]]
    ) -> None:
        # A random head start lets a batch fall due before all its visits have, or rare buckets
        # would come last.
        head_starts = draws(derive(key, "phases"), np.arange(len(sizes))) % batch.astype(np.uint64)
        arrived = head_starts.astype(np.int64)  # [bucket]: visits
        held_back: Ints = np.empty(0, np.int64)  # buckets with a batch that is overdue
        dtype, entries, numbers = narrowest(int(sizes.sum()) + len(sizes)), [], [0]
        self.taken = np.zeros_like(sizes)  # [bucket]: the visits that the spans take
        for buckets, counts in spans:
            arrived[buckets] += counts
            if len(held_back):
                buckets = np.union1d(buckets, held_back)
            rows, first = batch[buckets], self.taken[buckets]
            due = (np.minimum(arrived[buckets], sizes[buckets]) - first) // rows
            batches = due if lanes == 1 else _in_whole_steps(due, lanes)
            held_back = buckets[batches < due]
            self.taken[buckets] = last = first + batches * rows
            entries.append(np.stack([buckets, first, last], axis=1).astype(dtype)[batches > 0])
            numbers.append(numbers[-1] + int(batches.sum()))
        self._entries = np.concatenate(entries)  # the rows that `due_in` gives, span after span
        self._edges = np.cumsum([0, *map(len, entries)])  # [span + 1]: into those
        self._numbers = np.array(numbers[:-1])  # [span]: of its first batch

    def locate(self, batch: int) -> tuple[int, int]:
        """A batch's span, and its number there. The last span has the remainders too."""
        span = int(self._numbers.searchsorted(batch, "right")) - 1
        return span, batch - self._numbers.item(span)

    def due_in(self, span: int) -> list[list[int]]:
        """[bucket, first, last] for each bucket of which a span takes visits."""
        return list(self._entries[self._edges[span] : self._edges[span + 1]].tolist())

    def taken_before(self, span: int) -> Ints:
        """[bucket]: the visits that the earlier spans take."""
        taken = np.zeros_like(self.taken)
        buckets, _, last = self._entries[: self._edges[span]].astype(np.int64).T
        np.maximum.at(taken, buckets, last)
        return taken


def _in_whole_steps(due: Ints, lanes: int) -> Ints:
    """Round the sum of the buckets' batches down to whole steps. Each gives up a little."""
    ends = np.cumsum(due)
    total = int(ends[-1])
    return np.diff(ends * (total - total % lanes) // max(total, 1), prepend=0)


def separate_repeats(samples: Ints, batch: int) -> Ints:
    """An order for one bucket's rows in a span, which come batch by batch. The last may be short.

    No batch then has a sample more often than its visits call for: once, if there are as many
    batches as visits. A row trades places with the same row of another batch where it can, so
    that it stays on its rank.
    """
    order, batches = np.arange(len(samples)), -(-len(samples) // batch)
    _, numbers, visits = np.unique(samples, return_inverse=True, return_counts=True)
    if batches == 1 or visits.max() == 1:
        return order
    most = -(-visits // batches)  # [sample]: in one batch
    _, pair_of, together = np.unique(
        numbers * batches + order // batch, return_inverse=True, return_counts=True
    )
    crowded = np.flatnonzero(together[pair_of] > most[numbers]).tolist()
    rows = _BatchCounts(numbers, most, batch)
    while crowded:
        row = crowded.pop()
        if rows.is_crowded(row) and (other := next(rows.partners(row), None)) is not None:
            rows.swap(row, other)
            order[row], order[other] = order[other], order[row]
            crowded.append(row)  # now with the other's sample
    return order


class _BatchCounts:
    """The sample of each row, and how often each is in a batch."""

    def __init__(self, samples: Ints, most: Ints, batch: int) -> None:
        self._samples, self._most, self._batch = samples, most, batch
        self._batches = -(-len(samples) // batch)
        self._whole = len(samples) // batch  # batches
        self._counts: dict[int, Counter[int]] = {}  # by batch, once it has been looked at

    def is_crowded(self, row: int) -> bool:
        sample = int(self._samples[row])
        return bool(self._in(row // self._batch)[sample] > self._most[sample])

    def partners(self, row: int) -> Iterator[int]:
        """Rows to trade with. Each trade makes the batches more even, so trading has an end."""
        own, slot = divmod(row, self._batch)
        sample, ours = int(self._samples[row]), self._in(own)
        for turn in range(1, self._batches):
            other = (own + turn) % self._batches
            if self._in(other)[sample] < self._most[sample]:
                theirs = self._in(other)
                yield from (r for r, s in self._from(other, slot) if theirs[s] > ours[s])
        # Only the short batch has room, and we have all of its samples: take one that can move on.
        if own < self._whole < self._batches and self._in(self._whole)[sample] < self._most[sample]:
            yield from (r for r, s in self._from(self._whole, slot) if self._has_room(s, own))

    def swap(self, first: int, second: int) -> None:
        given, taken = int(self._samples[first]), int(self._samples[second])
        for row, old, new in (first, given, taken), (second, taken, given):
            counts = self._in(row // self._batch)
            counts[old] -= 1
            counts[new] += 1
            self._samples[row] = new

    def _has_room(self, sample: int, own: int) -> bool:
        others = (number for number in range(self._whole) if number != own)
        return any(self._in(number)[sample] < self._most[sample] for number in others)

    def _from(self, number: int, slot: int) -> Iterator[tuple[int, int]]:
        """The rows of a batch and their samples, from a slot on."""
        start = number * self._batch
        length = min(self._batch, len(self._samples) - start)
        rows = (start + (slot + turn) % length for turn in range(length))
        return ((row, int(self._samples[row])) for row in rows)

    def _in(self, number: int) -> Counter[int]:
        if number not in self._counts:
            start = number * self._batch
            self._counts[number] = Counter(self._samples[start : start + self._batch].tolist())
        return self._counts[number]
