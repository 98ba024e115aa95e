"""Deals a window's visits to rows and slots, keeping each near the slot whose piece it came in."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardpipe.plan.columns import deal, number_within
from shardpipe.plan.draws import Ints, derive, draws, permutation
from shardpipe.plan.population import CHUNK


class Lot(NamedTuple):
    """One bucket's whole batches in a window, not yet dealt."""

    indexes: Ints  # into the sequence
    homes: Ints  # the slot of each
    batch: int  # rows


Dealt = tuple[Ints, dict[int, Ints]]  # the bucket of each batch; each bucket's indexes, in order


def deal_together(lots: Iterable[tuple[int, Lot]], slots: int, key: int) -> Dealt:
    """Every batch spans all slots: cut each bucket into columns, and shuffle within those."""
    dealt, counts = {}, {}
    for bucket, (indexes, homes, batch) in lots:  # one at a time: a lot can take tens of MB
        columns = indexes[
            deal(homes if batch == slots else homes.astype(np.int64) * batch // slots, batch)
        ]
        for some in np.array_split(columns, 1 + columns.size // CHUNK):
            order = np.argsort(draws(derive(key, "columns"), some), axis=1)
            some[:] = np.take_along_axis(some, order, axis=1)
        dealt[bucket], counts[bucket] = columns.T.ravel(), len(indexes) // batch
    buckets = _listed(counts)
    return buckets[permutation(derive(key, "rows"), len(buckets))], dealt


def deal_to_lanes(lots: dict[int, Lot], lanes: int, key: int) -> Dealt:
    """Every batch belongs to one lane of neighbouring slots, and all lanes get equally many."""
    buckets = _listed({bucket: len(lot.indexes) // lot.batch for bucket, lot in lots.items()})
    if not lots:
        return buckets, {}
    by_home = {bucket: np.argsort(lot.homes, kind="stable") for bucket, lot in lots.items()}
    middles = [lot.homes[by_home[b][lot.batch // 2 :: lot.batch]] for b, lot in lots.items()]
    grid = np.argsort(np.concatenate(middles), kind="stable").reshape(lanes, -1)
    grid = np.take_along_axis(grid, np.argsort(draws(derive(key, "rows"), grid), axis=1), axis=1)
    order = grid.T.ravel()  # step by step, lane by lane
    numbers = np.argsort(order)

    dealt = {}
    for bucket, lot in lots.items():
        own, indexes = numbers[buckets == bucket], lot.indexes[by_home[bucket]]
        # Within each lane, as above: columns of neighbours, shuffled, and read across.
        lane = np.repeat(own % lanes, lot.batch)
        place, share = number_within(lane, lanes)
        column, row = np.divmod(place, share[lane] // lot.batch)
        mixed = indexes[np.lexsort((draws(derive(key, "columns"), indexes), column, lane))]
        batches = mixed[np.lexsort((row, lane))].reshape(-1, lot.batch)
        dealt[bucket] = batches[np.argsort(own)].ravel()
    return buckets[order], dealt


def in_turn(shares: Ints, rounds: Ints) -> Ints:
    """An order in which no source's later cycle precedes its earlier. Few visits move for it."""
    order = np.arange(len(rounds))
    places = np.argsort(shares, kind="stable")
    wrong = places[rounds[places] != rounds[np.lexsort((rounds, shares))]]
    order[wrong] = wrong[np.lexsort((rounds[wrong], shares[wrong]))]
    return order


def _listed(batches: dict[int, int]) -> Ints:
    return np.repeat(np.array(list(batches), np.int64), list(batches.values()))
