"""The `Packs` argument, and the packer: lengths go in, and lists that fit a budget come out.

1. The items are cut, in their order, into pools with the tokens for a whole number of packs.
2. A pool is packed from its long items to its short ones. Each goes to the emptiest pack, so that
   all packs get a like mix, and about the same cost for attention. Near a pack's end, an item goes
   where it leaves the least room. It does not join a twin, which is another visit to its sample.
3. The few items that fit nowhere are pooled and packed again.

Pools do not depend on each other, so one NumPy operation places an item in thousands of them.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardpipe.arguments import frozen
from shardpipe.arrays import Ints, narrowest, ranges, tally
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.plan.draws import draws

MAX_BUDGET = 1 << 30

# All of these are part of the stored order.
SLACK = 320  # a pool leaves one part in so many unused, or its last items would not fit
SNUG = 256  # a pack with less room than one part in so many is full
MIN_POOL_PACKS, MAX_POOL_PACKS = 64, 256  # fewer pack badly, and more are slow to search
MAX_POOL_ITEMS = 1 << 14  # so many pack well whatever their lengths, and each takes a turn
FEW_TWINS = 16  # so many are kept apart even if that takes more packs

_POOL_BITS, _LENGTH_BITS, _INDEX_BITS = 11, 20, 32  # of the key that items are sorted by
_ITEMS_AT_ONCE = 1 << 19


@frozen
class Packs:
    """Packs whole samples of any length into sequences of at most `budget` tokens.

    Pass it as `buckets=` to a stream.

        TrainStream(
            "chats.json",
            batch_size=1,
            buckets=Packs("tokens", 8192),
            crop=NativeSize(28, max_pixels=1_000_000),
            fields={"tokens": Field("tokens.npy", collate="concat"), "images": "*.jpg"},
        )

    A sample's length is that of `by`, plus the tokens of its images and videos under `NativeSize`.
    So `by` holds no placeholders for images. No sample is cut. One that is longer than the budget
    is left out, and a warning counts those.

    Args:
        by: An array field, whose length is that of its axis 0, or a column of whole numbers. With
            None, only images and videos count.
        budget: The most tokens in a pack.

    **Batches.** `batch_size` and `global_batch_size` count packs. A batch has a row for each
    sample, pack after pack, and the keys `pack`, `length`, `cu_seqlens` and `position_ids`.

    **Epochs.** Each epoch is packed afresh from the index, before its first batch. So all ranks
    take the same number of steps, and `len(loader)` is that of the present epoch. It may differ a
    little from the next. The last step is completed with packs of padding rows.

    **States.** A state resumes on any number of ranks and with any batch size, but only with the
    same budget, lengths and `NativeSize`.
    """

    by: str | None
    budget: int

    def __post_init__(self) -> None:
        if not (self.by is None or (isinstance(self.by, str) and self.by)):
            raise ShardpipeError(
                f"Packs takes the name of a field or a column, or None, not {self.by!r}."
            )
        if (budget := whole_number("budget", self.budget, least=1)) > MAX_BUDGET:
            raise ShardpipeError(f"budget is at most {MAX_BUDGET:,}, not {budget:,}.")
        object.__setattr__(self, "budget", budget)


class Pools(NamedTuple):
    """Stretches of a list of items, each of which is packed by itself."""

    edges: Ints  # [pool + 1]: the item at which each starts
    packs: Ints  # [pool]: how many it fills


class Packed(NamedTuple):
    """Packs, each with its items in their order."""

    items: Ints  # pack after pack
    edges: Ints  # [pack + 1]: where each starts in `items`

    @property
    def firsts(self) -> Ints:
        """[pack]: its first item."""
        return self.items[self.edges[:-1]]

    def take(self, packs: Ints) -> tuple[Ints, Ints]:
        """The items of some packs, and for each item the place of its pack among those."""
        starts = self.edges[packs]
        sizes = self.edges[packs + 1] - starts
        return self.items[ranges(starts, sizes)], np.repeat(np.arange(len(packs)), sizes)


def pool_size(lengths: Ints, budget: int, items: int = 0) -> int:
    """The packs in a pool, which should have so many `items` if it can."""
    tokens = int(lengths.sum(dtype=np.int64))
    wanted, most = (count * tokens // (len(lengths) * budget) for count in (items, MAX_POOL_ITEMS))
    return max(1, min(max(wanted, MIN_POOL_PACKS), MAX_POOL_PACKS, most))


def cut_pools(lengths: Ints, budget: int, parts: Ints, size: int, multiple: int = 1) -> Pools:
    """Cut each part into equal pools of `size` packs or more. `parts` are edges, like a pool's.

    A part with enough tokens gets a `multiple` of pools.
    """
    before = np.zeros(len(lengths) + 1, np.int64)  # [item + 1]: tokens
    np.cumsum(lengths, dtype=np.int64, out=before[1:])
    tokens = np.diff(before[parts])
    packs = -(-tokens // (budget - budget // SLACK))
    counts = np.maximum(packs // size, packs > 0)
    counts -= np.where(counts > multiple, counts % multiple, 0)

    part, number = np.repeat(np.arange(len(counts)), counts), ranges(0 * counts, counts)
    tokens, packs, counts = tokens[part], packs[part], counts[part]  # [pool]
    first, last = number * packs // counts, (number + 1) * packs // counts
    starts = before[parts[part]] + first * (tokens // packs) + first * (tokens % packs) // packs
    edges = before.searchsorted(starts)
    edges -= before[edges] - starts > lengths[edges - 1] // 2  # to the nearer end of an item
    return Pools(np.append(edges, len(lengths)), last - first)


def make_packs(
    lengths: Ints, budget: int, pools: Pools, parts: Ints, key: int, samples: Ints | None = None
) -> Packed:
    """Put every item in a pack. Lengths are from 1 to `budget`. No pack spans two `parts`.

    `samples` has that of each item, if there may be twins.
    """
    pack_of = _fill_pools(lengths, samples, budget, pools, key)
    count, left = int(pools.packs.sum()), np.flatnonzero(pack_of < 0)
    edges = pools.edges
    while len(left):
        own, own_edges = lengths[left], left.searchsorted(edges)
        # Where lengths fit badly, a pool needs more packs than its tokens come to.
        tokens = np.diff(np.append(0, own.cumsum(dtype=np.int64))[own_edges])
        pools = Pools(own_edges, tokens // budget)
        if not pools.packs.any():
            pools = cut_pools(own, budget, left.searchsorted(parts), pool_size(own, budget))
            edges = np.append(left, len(lengths))[pools.edges]
        found = _fill_pools(own, None if samples is None else samples[left], budget, pools, key)
        pack_of[left] = count + found
        count, left = count + int(pools.packs.sum()), left[found < 0]

    sizes = tally(pack_of, count)
    keys = pack_of.astype(np.int64) << _INDEX_BITS
    del pack_of
    dtype = narrowest(len(keys))
    return Packed(_order_by(keys).astype(dtype), np.append(0, sizes[sizes > 0]).cumsum(dtype=dtype))


def _fill_pools(lengths: Ints, samples: Ints | None, budget: int, pools: Pools, key: int) -> Ints:
    """The pack of each item, counted along the pools, or -1 if it fits in none of its pool's."""
    pack_of = np.empty(len(lengths), narrowest(2 * len(lengths)))
    firsts, count = np.cumsum(pools.packs) - pools.packs, len(pools.packs)
    stride = min(max(1, _ITEMS_AT_ONCE * count // len(lengths)), 1 << _POOL_BITS)
    for start, stop in pairwise([*range(0, count, stride), count]):
        edges = pools.edges[start : stop + 1]
        sizes, packs, own = np.diff(edges), pools.packs[start:stop], lengths[edges[0] : edges[-1]]
        order = _long_to_short(own, budget, sizes, draws(key, np.arange(edges[0], edges[-1])))
        twins = None if samples is None else _find_twins(samples[edges[0] + order], sizes, packs)
        found = _place_items(own[order], twins, budget, sizes, packs)
        pack_of[edges[0] + order] = np.where(
            found < 0, -1, found + firsts[start:stop].repeat(sizes)
        )
    return pack_of


def _long_to_short(lengths: Ints, budget: int, sizes: Ints, drawn: Ints) -> Ints:
    """An order for the items of each pool. Lengths are blurred by an eighth for it, or a dataset
    that is a single pool would get the same packs in every epoch."""
    top = 1 << _LENGTH_BITS - 1
    blurred = (
        lengths.astype(np.int64) * (top + (drawn >> np.uint64(48)).astype(np.int64))
    ) // budget
    pool = np.arange(len(sizes)).repeat(sizes)
    return _order_by(((pool + 1 << _LENGTH_BITS) - 1 - blurred) << _INDEX_BITS)


def _find_twins(samples: Ints, sizes: Ints, packs: Ints) -> Ints | None:
    """[item]: a number that it shares with the twins in its pool, or 0. None if all would be 0.

    Very many twins are not kept apart, since each would then take a pack that is nearly empty.
    """
    keys = (np.arange(len(sizes)).repeat(sizes) << _INDEX_BITS) + samples
    keys, group_of, visits = np.unique(keys, return_inverse=True, return_counts=True)
    apart = (visits > 1) & (visits <= np.maximum(packs, FEW_TWINS)[keys >> _INDEX_BITS])
    return (apart.cumsum() * apart)[group_of] if apart.any() else None


def _place_items(lengths: Ints, twins: Ints | None, budget: int, sizes: Ints, packs: Ints) -> Ints:
    """The pack of each item within its pool, or -1. Every turn places one item of each pool."""
    bits = int(packs.max()).bit_length()
    signed = narrowest(budget << bits + 1)
    unsigned = np.uint32 if signed is np.int32 else np.uint64
    lengths, found = np.left_shift(lengths, bits, dtype=signed), np.full(len(lengths), -1, signed)
    starts, sizes = np.cumsum(sizes) - sizes, sizes * (packs > 0)
    by_size = np.argsort(-sizes, kind="stable")  # so that the pools with items left come first
    starts, pools = starts[by_size], np.arange(len(sizes))
    # [pack, pool]: its room, with its number in the low bits, so that `min` and `max` find both
    numbers = np.arange(packs.max())[:, None]
    room = np.add(np.where(numbers < packs[by_size], budget << bits, 0), numbers, dtype=signed)
    full, low_bits = budget // SNUG + 1 << bits, (1 << bits) - 1
    busy = len(sizes) - np.bincount(sizes).cumsum()[:-1]  # [turn]: the pools with an item
    # [number of twins, pack]: whether it has one of them
    taken = np.zeros((0 if twins is None else twins.max() + 1, len(numbers)), np.bool_)
    for turn, count in enumerate(busy.tolist()):
        items = starts[:count] + turn
        length = lengths[items]
        after = room[:, :count] - length
        if twins is not None:
            after = np.where(taken[twins[items]].T, -length, after)
        tightest = after.view(unsigned).min(axis=0).view(signed)  # too little room wraps around
        emptiest = after.max(axis=0)
        pack = np.where((tightest < full) | (emptiest < length), tightest, emptiest) & low_bits
        fits = emptiest >= 0
        room[pack, pools[:count]] -= length * fits
        found[items] = np.where(fits, pack, -1)
        if twins is not None:
            placed = twins[items] * fits
            taken[placed, pack] = placed > 0
    return found


def _order_by(keys: Ints) -> Ints:
    """A stable `argsort`, several times faster, for keys with free low bits. It uses them up."""
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    keys &= (1 << _INDEX_BITS) - 1
    return keys
