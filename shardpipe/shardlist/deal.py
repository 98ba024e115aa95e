"""Who reads which shard, in a way that all workers agree on without talking.

The deal is a pure function of the seed, the pass and the number of iterators made so far.
"""

import heapq
import os
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count
from multiprocessing import current_process
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardpipe.arrays import Ints
from shardpipe.plan.draws import derive, draws, permutation
from shardpipe.stream.guard import SharedBytes

_RANKS = 256  # ranks started by one parent share the memory, so each has a row
# A row: the first unused epoch, the epoch of the newest iterator's workers, and who those are.
_NEXT, _EPOCH, _WORKERS = range(3)


def in_order(sizes: Ints, worker: int, workers: int) -> Ints:
    """A worker's shards in a single, unshuffled pass. `sizes` has the samples of each shard."""
    if _is_even(sizes, workers):
        return np.arange(worker, len(sizes), workers)
    return np.flatnonzero(_level(sizes, np.argsort(-sizes, kind="stable"), workers) == worker)


def passes(
    sizes: Ints, worker: int, workers: int, key: int, epoch: int, start: int
) -> Iterator[tuple[int, Ints]]:
    """The number of each pass in which a worker has shards, and those shards, without end."""
    shards, even = len(sizes), _is_even(sizes, workers)
    for number in count(start):
        # Dealing goes on where the last pass stopped, so the odd shards go round, and with fewer
        # shards than workers, several passes are read side by side.
        first = (worker - number * shards) % workers
        if first >= shards:
            continue
        pass_key = derive(key, epoch, number)
        rounds = number * min(shards, workers) // workers  # in which every worker has been served
        order = _shuffle(pass_key, shards, turn=key + epoch + rounds)
        if even:
            yield number, order[first::workers]
        else:
            yield number, order[_balance(sizes, workers, pass_key)[order] == worker]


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


def _is_even(sizes: Ints, workers: int) -> bool:
    """Whether dealing in turn is as level as any other way."""
    return len(sizes) <= workers or bool(sizes.min() == sizes.max())


def _shuffle(key: int, length: int, turn: int) -> Ints:
    """Shards 0 and 1 take turns to come first, so that chance cannot repeat the last order."""
    order = permutation(key, length)
    positions = np.flatnonzero(order < 2)
    if length > 1:
        order[positions] = turn % 2, 1 - turn % 2
    return order


def _balance(sizes: Ints, workers: int, key: int) -> Ints:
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


class IteratorCount:
    """Counts a DataLoader's iterators for each rank, in memory that its workers share.

    A count for each worker would not do: when a loop takes one batch and drops the iterator, some
    workers have started and some have not, and they would never agree again.
    """

    def __init__(self) -> None:
        self._shared = SharedBytes(_RANKS * 3 * 8)
        self._last: int | None = None  # set only in a worker's own copy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def begin(self, rank: int) -> int:
        """The number of the iterator that starts now: the same in each of its workers."""
        row = self._shared.array(np.int64).reshape(_RANKS, 3)[rank % _RANKS]
        worker = get_worker_info()
        if worker is None:
            epoch = int(row[_NEXT])
        elif self._last is None:
            epoch = self._last = _join_iterator(row, worker.id, worker.num_workers)
        else:
            epoch = self._last = self._last + 1
        row[_NEXT] = max(row[_NEXT], epoch + 1)
        return epoch


def _join_iterator(row: NDArray[np.int64], worker: int, workers: int) -> int:
    """The epoch of a new worker, and of the others that were started with it.

    A process numbers its children as it makes them, so one iterator's workers have numbers in a
    row. No lock is needed, since racing workers write the same values, and read them in the
    opposite order.
    """
    parent, first = os.getppid(), current_process()._identity[-1] - worker
    unused = int(row[_NEXT])
    newest_parent, newest_end = divmod(int(row[_WORKERS]), 1 << 32)
    if parent != newest_parent or first >= newest_end:
        row[_EPOCH] = unused
        row[_WORKERS] = (parent << 32) + first + workers
    return int(row[_EPOCH])
