"""Deals samples to the slots of the global batch, keeping as many as can be on their home slot."""

import numpy as np

from shardpipe.plan.draws import Ints, narrowest
from shardpipe.plan.population import tally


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
    stays = np.repeat(np.tile([True, False], slots), np.stack([kept, own - kept], axis=1).ravel())
    filled = (np.arange(depth) < kept[:, None]).ravel()
    columns = np.empty_like(order)
    columns[filled] = order[stays]

    surplus, gaps = order[~stays], np.flatnonzero(~filled)
    span = 1
    while len(gaps):
        span *= 2
        givers, takers = homes[surplus] // span, gaps // (depth * span)
        given, supply = number_within(givers, slots)
        taken, demand = number_within(takers, slots)
        leaves, fills = given < demand[givers], taken < supply[takers]
        columns[gaps[fills]] = surplus[leaves]
        surplus, gaps = surplus[~leaves], gaps[~fills]
    return columns.reshape(slots, depth)


def number_within(groups: Ints, group_count: int) -> tuple[Ints, Ints]:
    """For sorted group numbers: each item's place in its group, and each group's size."""
    sizes = np.bincount(groups, minlength=group_count)
    return np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups], sizes
