"""Deals a window's visits to rows and slots, keeping each near the slot whose piece it came in."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardpipe.plan.counting import CHUNK, number_within
from shardpipe.plan.draws import Ints, derive, draws, permutation
from shardpipe.plan.slots import deal


class Lot(NamedTuple):
    """One bucket's whole batches in a window, not yet dealt."""

    indexes: Ints  # into the sequence
    homes: Ints  # the slot of each
    batch: int  # rows


Dealt = tuple[Ints, dict[int, Ints]]  # the bucket of each batch; each bucket's indexes, in order


def deal_together(lots: Iterable[tuple[int, Lot]], slots: int, key: int) -> Dealt:
    """Every batch spans all slots: deal each bucket into a pile for each row, and shuffle those."""
    dealt, counts, pile_key = {}, {}, _pile_key(key)
    for bucket, (indexes, homes, batch) in lots:  # one at a time: a lot can take tens of MB
        rows = homes if batch == slots else homes.astype(np.int64) * batch // slots
        piles = indexes[deal(rows, batch)]  # [row, batch]
        for some in np.array_split(piles, 1 + piles.size // CHUNK):
            order = np.argsort(draws(pile_key, some), axis=1)
            some[:] = np.take_along_axis(some, order, axis=1)
        dealt[bucket], counts[bucket] = piles.T.ravel(), len(indexes) // batch
    buckets = _listed(counts)
    return buckets[permutation(derive(key, "rows"), len(buckets))], dealt


def deal_to_lanes(lots: dict[int, Lot], lanes: int, key: int) -> Dealt:
    """Every batch belongs to one lane of neighbouring slots, and all lanes get equally many."""
    buckets = _listed({bucket: len(lot.indexes) // lot.batch for bucket, lot in lots.items()})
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


def in_turn(sources: Ints, cycles: Ints) -> Ints:
    """An order in which no source's later cycle precedes its earlier. Few visits move for it."""
    order = np.arange(len(cycles))
    as_dealt, as_wanted = np.argsort(sources, kind="stable"), np.lexsort((cycles, sources))
    wrong = as_dealt[cycles[as_dealt] != cycles[as_wanted]]
    order[wrong] = wrong[np.lexsort((cycles[wrong], sources[wrong]))]
    return order


def _pile_key(key: int) -> int:
    return derive(key, "columns")  # the word is part of the stored order


def _listed(batches: dict[int, int]) -> Ints:
    return np.repeat(np.array(list(batches), np.int64), list(batches.values()))
