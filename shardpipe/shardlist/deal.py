"""Who reads which shard. These are pure functions, so all workers agree without talking."""

import heapq
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.plan.draws import derive, draws, permutation


def in_order(sizes: Ints, worker: int, workers: int) -> Ints:
    """A worker's shards in a single, unshuffled pass. `sizes` has the samples of each shard."""
    if _even(sizes, workers):
        return np.arange(worker, len(sizes), workers)
    return np.flatnonzero(_level(sizes, np.argsort(-sizes, kind="stable"), workers) == worker)


def passes(
    sizes: Ints, worker: int, workers: int, key: int, epoch: int, start: int
) -> Iterator[tuple[int, Ints]]:
    """The number of each pass in which a worker has shards, and those shards, without end."""
    shards, even = len(sizes), _even(sizes, workers)
    for number in count(start):
        # Dealing goes on where the last pass stopped, so the odd shards go round, and with fewer
        # shards than workers, several passes are read side by side.
        first = (worker - number * shards) % workers
        if first >= shards:
            continue
        pass_key = derive(key, epoch, number)
        rounds = number * min(shards, workers) // workers  # in which every worker has been served
        order = _shuffled(pass_key, shards, turn=key + epoch + rounds)
        if even:
            yield number, order[first::workers]
        else:
            yield number, order[_balanced(sizes, workers, pass_key)[order] == worker]


def apportion(shares: Sequence[int], shards: Sequence[int], workers: int) -> list[int]:
    """Workers for each group: one, then by Huntington-Hill, which keeps relative errors least.

    A group gets more workers than it has shards only when every other group is full.
    """
    seats = [1] * len(shares)

    def claim(group: int) -> tuple[bool, Fraction, int]:
        held = seats[group]
        return held >= shards[group], -Fraction(shares[group] ** 2, held * (held + 1)), group

    claims = sorted(map(claim, range(len(shares))))
    for _ in range(workers - len(shares)):
        group = claims[0][-1]
        seats[group] += 1
        heapq.heapreplace(claims, claim(group))
    return seats


def _even(sizes: Ints, workers: int) -> bool:
    """Whether dealing in turn is as level as any other way."""
    return len(sizes) <= workers or bool(sizes.min() == sizes.max())


def _shuffled(key: int, length: int, turn: int) -> Ints:
    """Shards 0 and 1 take turns to come first, so that chance cannot repeat the last order."""
    order = permutation(key, length)
    positions = np.flatnonzero(order < 2)
    if length > 1:
        order[positions] = turn % 2, 1 - turn % 2
    return order


def _balanced(sizes: Ints, workers: int, key: int) -> Ints:
    """Each shard's worker. Sizes are blurred by a quarter, or all passes would make one deal."""
    blur = draws(derive(key, "blur"), np.arange(len(sizes))) >> np.uint64(48)
    largest_first = np.argsort(-sizes * ((4 << 16) + blur.astype(np.int64)), kind="stable")
    return permutation(derive(key, "hands"), workers)[_level(sizes, largest_first, workers)]


def _level(sizes: Ints, order: Ints, workers: int) -> Ints:
    """Each shard's hand, when each in turn goes to the hand with the fewest samples."""
    hands = np.empty(len(sizes), np.int64)
    loads = [(0, hand) for hand in range(workers)]
    for shard, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, hand = loads[0]
        hands[shard] = hand
        heapq.heapreplace(loads, (load + size, hand))
    return hands
