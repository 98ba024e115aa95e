"""Buckets by length: their edges, and how many samples move up to make whole batches."""

from collections.abc import Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError

MAX_EDGES = 1024

Edges = tuple[float, ...]  # ascending; an `int` where the user gave one


def read_edges(edges: Any) -> Edges:
    """In order, and each once: rounding a geometric series gives its first few twice."""
    form = "edges is a list of numbers from 0 up, such as [64, 128, 512]"
    edges = edges.tolist() if hasattr(edges, "tolist") else edges  # an array or a tensor
    if isinstance(edges, str | bytes) or not isinstance(edges, Iterable):
        raise ShardpipeError(f"{form}, not {edges!r}.")
    given = list(islice(edges, MAX_EDGES + 1))
    if not given:
        raise ShardpipeError(f"{form}, and is empty. Leave it out to group by the stored shape.")
    if len(given) > MAX_EDGES:
        raise ShardpipeError(f"There may be at most {MAX_EDGES:,} edges. A few dozen are enough.")
    for edge in given:
        if isinstance(edge, bool) or not isinstance(edge, Real) or not 0 <= float(edge) < 1 << 53:
            raise ShardpipeError(f"{form}, and has {edge!r}.")
    return tuple(sorted({int(e) if isinstance(e, Integral) else float(e) for e in given}))


def bucket_numbers(edges: Edges, lengths: NDArray[Any]) -> Ints:
    """The first edge that each length does not pass, or `len(edges)` if it passes all."""
    # In a column's own precision, or a float32 of 0.1 would be past the edge 0.1.
    dtype = lengths.dtype if lengths.dtype.kind == "f" else np.float64
    return np.searchsorted(np.array(edges, dtype), lengths)


def moved_up(sizes: Ints, batch: Ints, edges: Edges) -> Ints:
    """The buckets' sizes once remainders have moved to longer buckets, wherever that pays.

    A bucket either passes its remainder on to the next, or keeps it and tops it up with fillers.
    Every row costs its bucket's edge, and the choices are those that cost least in all. They cut
    the buckets into runs, of which only the last bucket keeps a remainder.
    """
    # [first]: for a run from that bucket to here, the cost of all so far and what is passed on
    cost, carried = np.zeros(0), np.zeros(0, np.int64)
    least, firsts = 0.0, []  # for a run that ends here: that cost, and where it best begins
    for size, rows, edge in zip(sizes.tolist(), batch.tolist(), edges, strict=True):
        batches, carried = np.divmod(np.append(carried, 0) + size, rows)
        cost = np.append(cost, least) + batches * float(rows * edge)
        ending = cost + (carried > 0) * float(rows * edge)
        firsts.append(int(np.argmin(ending)))
        least = ending[firsts[-1]]

    moved, last = sizes.copy(), len(sizes) - 1
    while last >= 0:
        for bucket in range(firsts[last], last):
            remainder = moved[bucket] % batch[bucket]
            moved[bucket] -= remainder
            moved[bucket + 1] += remainder
        last = firsts[last] - 1
    return moved
