"""The training and validation orders under `Packs`, where a slot holds a pack in place of a row.

An epoch's sequence, a rescale and a timeline's change are as for buckets. Only the segment differs:

1. The sequence is cut into pools, which go to the slots in turn and are packed. A rank thus reads
   whole blocks, and a pack's samples come from all the blocks of its pool.
2. Each slot's packs are a pile, and the piles are evened out.
3. Within each span, every pile is sorted by its cost for attention, so that a step has packs of
   about the same cost. The span's steps are then shuffled.
4. The packs that make no whole step come last, with copies of others as fillers.

Only packing an epoch tells how many steps it has, so a segment keeps the pack of every visit.
"""

from fractions import Fraction
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from shardpipe.arrays import Flags, Ints, narrowest
from shardpipe.plan.draws import derive, draws, permutation
from shardpipe.plan.grid import MIN_SPAN_PIECES
from shardpipe.plan.packs import cut_pools, make_packs, pool_size
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.segment import BaseSegment, Memo, PlannedBatch
from shardpipe.plan.sequence import Sequence, Share
from shardpipe.plan.span import deal
from shardpipe.plan.store import NO_STORE, Store
from shardpipe.plan.train import SegmentInputs, TrainPlan

POOL_BLOCKS = 8  # that a pool should have, for its packs to draw on
SHORT_POOL_PACKS = 12  # in a short epoch, pools shrink to this for each slot to have its own
SPAN_STEPS = 32  # more would match the costs better, and keep a block in memory for longer


class PackedSegment(BaseSegment):
    """The pack in every slot of every step."""

    def __init__(
        self,
        population: Population,
        shares: tuple[Share, ...],
        sequence: Sequence,
        step_size: StepSize,
        key: int,
        once_each: bool,
    ) -> None:
        self.sequence, self._size = sequence, step_size.sizes[0]
        self._slots = slots = self._size * step_size.lanes
        lengths = np.concatenate(
            [_room_for(population, s) for s in sequence.samples(len(population))]
        )
        budget, whole = population.budget, np.array([0, len(lengths)])
        largest = max(shares, key=lambda share: share.quota)
        block = 1 if largest.scattered else largest.block
        size = pool_size(lengths, budget, block * max(POOL_BLOCKS, MIN_SPAN_PIECES // slots))
        own = int(lengths.sum(dtype=np.int64)) // (budget * slots)  # a slot's packs, at least
        size = min(size, max(own, SHORT_POOL_PACKS))
        pools = cut_pools(lengths, budget, whole, size, slots)
        samples = None if once_each else _samples_in(sequence, len(population))
        packed = make_packs(lengths, budget, pools, whole, derive(key, "packs"), samples)
        self._packed = packed
        del samples

        pool = pools.edges.searchsorted(packed.firsts, "right") - 1
        squares = np.square(lengths[packed.items], dtype=np.int64)
        costs = np.add.reduceat(squares, packed.edges[:-1]) // budget
        del lengths, squares
        abreast = min(len(pools.packs), slots)  # with fewer pools than slots, each serves several
        self._table, self._real = _lay_out(
            pool, pool % abreast * slots // abreast, costs, slots, key
        )
        self.steps = len(self._table) // slots
        pool_steps = -(-int(pools.packs.max()) * abreast // slots)
        self._span_steps = min(self.steps, pool_steps + SPAN_STEPS) if block > 1 else 1

    def batch(self, number: int, part: int = 0, parts: int = 1) -> PlannedBatch:
        places = self._places(number, part, parts)
        indexes, packs = self._packed.take(self._table[places])
        return PlannedBatch(0, self.sequence.at(indexes), self._real[places][packs])

    def packs(self, number: int, part: int = 0, parts: int = 1) -> Ints:
        """For each row of that `batch`, its pack, counted from 0."""
        return self._packed.take(self._table[self._places(number, part, parts)])[1]

    def span_steps(self) -> int:
        return self._span_steps

    def rest(self, steps: Fraction) -> Sequence:
        (items, edges), handed = self._packed, int(steps * self._slots)
        is_left = np.ones(len(edges) - 1, np.bool_)
        is_left[self._table[:handed][self._real[:handed]]] = False
        unseen = np.empty(len(items), np.bool_)
        unseen[items] = is_left.repeat(np.diff(edges))
        return self.sequence.only(unseen)

    def _places(self, number: int, part: int, parts: int) -> slice:
        size = self._size // parts
        start = number * self._size + part * size
        return slice(start, start + size)


def _lay_out(pools: Ints, homes: Ints, costs: Ints, slots: int, key: int) -> tuple[Ints, Flags]:
    """The pack in each slot of each step, and whether it is no filler. Arrays are by pack."""
    shuffled = permutation(derive(key, "rows"), len(pools))
    order = shuffled[np.argsort(pools[shuffled], kind="stable")]
    steps, rest = divmod(len(order), slots)
    spared = (2 * np.arange(rest) + 1) * len(order) // max(1, 2 * rest)  # from all over the epoch
    last, order = order[spared], np.delete(order, spared)

    table: Ints = np.empty((0, slots), np.int64)
    if steps:
        piles = order[deal(homes[order], slots)]  # [slot, step]
        spans = np.arange(steps) * -(-steps // SPAN_STEPS) // steps << 32
        piles = np.take_along_axis(piles, np.argsort(spans + costs[piles], kind="stable"), axis=1)
        drawn = draws(derive(key, "steps"), np.arange(steps)) >> np.uint64(32)
        table = piles.T[np.argsort(spans + drawn.astype(np.int64), kind="stable")]
    if not rest:
        return table.ravel(), np.ones(table.size, np.bool_)
    # As with buckets, fillers are spread over the slots, and the last slot never has one.
    used = np.arange(slots + 1) * rest // slots
    real, last = used[1:] > used[:-1], last[used[:-1]]
    last = np.where(real, last, table[-1]) if steps else last
    return np.append(table, last), np.append(np.ones(table.size, np.bool_), real)


class PackedPlan(TrainPlan):
    """The training order of a population that has a budget."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.even_epochs = False
        # Apart, or a question about the whole epoch's length would have its rescales packed again.
        self._rescaled: Memo[Position, BaseSegment] = Memo()

    def steps(self, position: Position) -> int:
        return self._lengths.get(position.segment_start()) or self.segment(position).steps

    def segment(self, position: Position) -> PackedSegment:
        memo = self._rescaled if position.earlier else self._segments
        segment = memo.get(position.segment_start(), self._new_segment)
        assert isinstance(segment, PackedSegment)
        return segment

    def whole_step(self, position: Position, step: int) -> list[PlannedBatch]:
        segment, lanes = self.segment(position), self.step_size.lanes
        return [segment.batch(number) for number in range(step * lanes, (step + 1) * lanes)]

    def _segment(
        self, inputs: SegmentInputs, epoch: int, number: int, step_size: StepSize
    ) -> PackedSegment:
        key = derive("packed", self.seed, epoch, number)
        return PackedSegment(
            self.population, self.shares, inputs.sequence, step_size, key, self.epochs.once_each
        )


class _Pass:
    """The packs of all ranks in a validation pass. Each has a stretch of equally many tokens."""

    def __init__(self, population: Population, world_size: int) -> None:
        self.population = population  # so that its id stays its own
        lengths, budget = _room_for(population, slice(None)), population.budget
        ends = lengths.cumsum(dtype=np.int64)
        shares = [rank * int(ends[-1]) // world_size for rank in range(world_size + 1)]
        parts = ends.searchsorted(shares, "right")
        del ends
        pools = cut_pools(lengths, budget, parts, pool_size(lengths, budget))
        self.packed = make_packs(lengths, budget, pools, parts, derive("validation"))
        self.pool_packs, firsts = int(pools.packs.max()), self.packed.firsts
        self.order = np.argsort(firsts)  # of the packs: by their first samples
        self.edges = firsts[self.order].searchsorted(parts)  # [rank + 1]: into `order`


# By population and world size. `inspect` makes the plan of every rank, and they share one pass.
_passes: WeakValueDictionary[tuple[int, int], _Pass] = WeakValueDictionary()


class PackedValPlan:
    """One rank's pass, like `ValPlan`. Its last batch may have fewer packs."""

    def __init__(
        self,
        population: Population,
        *,
        batch_sizes: tuple[int, ...],
        rank: int,
        world_size: int,
        store: Store = NO_STORE,
    ) -> None:
        key = id(population), world_size
        whole = _passes.get(key) or store.get(
            "pass", world_size, lambda: _Pass(population, world_size), given=[population]
        )
        self._whole = _passes[key] = whole
        (self._size,) = batch_sizes
        self._start, self._stop = whole.edges[rank : rank + 2].tolist()
        self.steps = -(-int(np.diff(whole.edges).max()) // self._size)
        self._own_steps = -(-(self._stop - self._start) // self._size)

    def span_steps(self) -> int:
        """Neighbours are anywhere among the packs of their pool."""
        return min(-(-self._whole.pool_packs // self._size), self.steps)

    def step(self, step: int) -> PlannedBatch:
        """One batch of this rank. A filler step repeats the last."""
        samples, _ = self._take(step)
        return PlannedBatch(0, samples, np.full(len(samples), step < self._own_steps))

    def packs(self, step: int) -> Ints:
        """For each row of that batch, its pack, counted from 0."""
        return self._take(step)[1]

    def _take(self, step: int) -> tuple[Ints, Ints]:
        order = self._whole.order
        if not self._own_steps:  # it borrows a filler
            return self._whole.packed.take(order.take([self._start], mode="clip"))
        start = self._start + min(step, self._own_steps - 1) * self._size
        return self._whole.packed.take(order[start : min(start + self._size, self._stop)])


def _samples_in(sequence: Sequence, total: int) -> Ints:
    return np.concatenate([some.astype(narrowest(total)) for some in sequence.samples(total)])


def _room_for(population: Population, samples: Ints | slice) -> Ints:
    """Their lengths, with 1 for an empty one, or a pack could have any number of those."""
    return np.maximum(population.lengths(samples), 1)
