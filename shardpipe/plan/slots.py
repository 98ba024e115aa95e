"""Deals samples to the slots of the global batch, keeping as many as can be on their home slot."""

import numpy as np

from shardpipe.plan.counting import number_within, tally
from shardpipe.plan.draws import Ints, narrowest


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
    span = 1
    while len(gaps):
        span *= 2
        givers, takers = homes[surplus] // span, gaps // (depth * span)
        given, supply = number_within(givers, slots)
        taken, demand = number_within(takers, slots)
        leaves, fills = given < demand[givers], taken < supply[takers]
        dealt[gaps[fills]] = surplus[leaves]
        surplus, gaps = surplus[~leaves], gaps[~fills]
    return dealt.reshape(slots, depth)
