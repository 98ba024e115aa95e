"""Keeps a repeated sample's visits in different batches, by swapping a few rows."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardpipe.plan.draws import Ints


def kept_apart(samples: Ints, batch: int) -> Ints:
    """An order for one bucket's rows in a window, which come batch by batch. The last may be short.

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
    rows = _Rows(numbers, most, batch)
    while crowded:
        row = crowded.pop()
        if rows.is_crowded(row) and (other := next(rows.partners(row), None)) is not None:
            rows.swap(row, other)
            order[row], order[other] = order[other], order[row]
            crowded.append(row)  # now with the other's sample
    return order


class _Rows:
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
