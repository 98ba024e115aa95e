"""Deals whole shards to the workers of all ranks."""

import inspect
import traceback
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from shardpipe.errors import ShardpipeError, abridge, one_of, warn, whole_number
from shardpipe.plan.draws import derive
from shardpipe.shardlist import deal
from shardpipe.shardlist.epochs import Epochs
from shardpipe.shardlist.groups import Group, ShardGroups, merged, read_groups
from shardpipe.shardlist.url import DealtURL, in_full
from shardpipe.stream.topology import TopologyFinder

MAX_BIAS = Fraction(1, 10)  # of a group's share, before a warning

_SPLITS = ("split_by_node", "split_by_worker")

Item = dict[str, Any]


class ShardList(IterableDataset[Item]):
    """The source of a webdataset pipeline: this worker's shards, as `{"url": ..., "bucket": ...}`.

    It takes the place of `SimpleShardList`, the shard shuffle, `split_by_node` and
    `split_by_worker`, and needs no index:

        data = wds.DataPipeline(
            ShardList("train-{000..511}.tar"), read_shards(), bucket_batches(512, batch_size=32)
        )
        loader = DataLoader(data, batch_size=None, num_workers=4)

    Over all workers of all ranks, a pass holds every shard once. Each pass has an order of its
    own, and so has each new iterator, with no `set_epoch`. The stream never ends, so take the same
    number of batches on every rank. All ranks need the same source, seed and `num_workers`, and
    must make the same iterators: to look at a batch on one rank alone, build a second ShardList.

    Args:
        source: Paths, URLs, folders, globs or brace patterns; a manifest; or a dict of either by
            aspect ratio, such as `{"16:9": ..., "1:1": ...}`, whose keys are the items'
            `"bucket"`. A manifest's sample counts balance the deal.
        seed: The seed of the order, the same on all ranks.
        infinite: False gives one pass, unshuffled, for evaluation. Ranks may then take unequal
            numbers of steps.
        one_bucket_per_worker: Give each worker the shards of only one of the dict's groups.
        start_pass: The pass to begin with, counted from 0. After a restart, pass the number of
            passes that were begun.
        rank, world_size: This process among those that share the data. Default: as
            torch.distributed or the launcher says.
        group: The data-parallel process group, if that is not all ranks.
    """

    def __init__(
        self,
        source: ShardGroups,
        *,
        seed: int = 0,
        infinite: bool = True,
        one_bucket_per_worker: bool = False,
        start_pass: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
    ) -> None:
        one_of("infinite", infinite, True, False)
        one_of("one_bucket_per_worker", one_bucket_per_worker, True, False)
        self._seed = whole_number("seed", seed)
        self._start = whole_number("start_pass", start_pass, least=0)
        self._infinite = infinite
        if self._start and not infinite:
            raise ShardpipeError("With infinite=False there is only one pass: drop start_pass.")
        self._ranks = TopologyFinder(rank, world_size, group)
        groups = read_groups(source)
        if one_bucket_per_worker and groups[0].name is None:
            raise ShardpipeError(
                "one_bucket_per_worker needs the shards by aspect ratio, such as "
                '{"16:9": "wide/{000..511}.tar", "1:1": "square.json"}. For shards of mixed '
                "ratios, use bucket_batches."
            )
        self._buckets = {url: group.name for group in groups for url in group.urls}
        self._groups = groups if one_bucket_per_worker else [merged(groups)]  # a team reads each
        self._epochs = Epochs()

    def __repr__(self) -> str:
        return f"<ShardList of {len(self._buckets):,} shards>"

    def __iter__(self) -> Iterator[Item]:
        rank, world_size = self._ranks.topology()
        if self._infinite:
            facts = {"seed": self._seed, "start_pass": self._start, "shards": len(self._buckets)}
            self._ranks.check_agreement("shards", facts)
        info = get_worker_info()
        # Ranks count fastest, so that odd shards and small groups spread over them.
        worker = (info.id if info else 0) * world_size + rank
        teams = self._teams((info.num_workers if info else 1) * world_size, world_size)
        if self._infinite and worker == rank:  # once on each rank
            for line in filter(None, (_sharing(self._groups, teams), _bias(self._groups, teams))):
                warn(line)

        team = int(np.searchsorted(np.cumsum(teams), worker, "right"))
        epoch = self._epochs.begin(rank) if self._infinite else 0
        return self._items(team, worker - sum(teams[:team]), teams[team], epoch)

    def _items(self, team: int, worker: int, workers: int, epoch: int) -> Iterator[Item]:
        _refuse_second_split()
        _, urls, sizes = self._groups[team]
        key = derive("shards", self._seed, team)
        hands = (
            deal.passes(sizes, worker, workers, key, epoch, self._start)
            if self._infinite
            else [(0, deal.in_order(sizes, worker, workers))]
        )
        for number, hand in hands:
            visit = derive(key, epoch, number, worker)
            for url in (urls[shard] for shard in hand.tolist()):
                dealt = DealtURL.of(in_full(url), url, visit, self._infinite)
                yield {"url": dealt, "bucket": self._buckets[url]}

    def _teams(self, workers: int, world_size: int) -> list[int]:
        """How many workers read each group."""
        groups = self._groups
        if len(groups) == 1:
            return [workers]
        if workers < len(groups):
            raise ShardpipeError(
                f"one_bucket_per_worker needs a worker for each of the {len(groups)} buckets "
                f"({abridge([str(group.name) for group in groups])}), and all ranks together have "
                f"{workers}. Pass num_workers={-(-len(groups) // world_size)} or more, or use "
                "bucket_batches, which batches any number of ratios in one worker."
            )
        shares = [int(group.sizes.sum()) for group in groups]
        return deal.apportion(shares, [len(group.urls) for group in groups], workers)


def _refuse_second_split() -> None:
    """The stages that read from us are the frames above us."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        stage = frame.f_code.co_name
        if stage in _SPLITS and frame.f_globals.get("__name__", "").startswith("webdataset."):
            raise ShardpipeError(
                f"A ShardList is already split between ranks and workers, and wds.{stage} would "
                "drop shards by splitting it again. Remove that stage."
            )


def _sharing(groups: list[Group], teams: list[int]) -> str | None:
    shared = [
        f"{team:,} workers for {len(urls):,} shard{'s' * (len(urls) > 1)}"
        + ("" if name is None else f" of {name!r}")
        for (name, urls, _), team in zip(groups, teams, strict=True)
        if len(urls) < team
    ]
    if not shared:
        return None
    return (
        f"Shards are shared: with {abridge(shared)}, several workers read the same samples at the "
        "same time. Use fewer workers or more shards, or TrainStream, which splits a shard."
    )


def _bias(groups: list[Group], teams: list[int]) -> str | None:
    total, workers = sum(int(group.sizes.sum()) for group in groups), sum(teams)
    biased = []
    for (name, _, sizes), team in zip(groups, teams, strict=True):
        share = Fraction(int(sizes.sum()), total)
        factor = Fraction(team, workers) / share
        if abs(factor - 1) > MAX_BIAS:
            biased.append(
                f"{name!r} is {float(share):.1%} of the data on {team} of {workers} workers, so "
                f"it is seen {float(factor):.2f} times as often as it should be"
            )
    if not biased:
        return None
    return (
        f"one_bucket_per_worker distorts the mix: {'; '.join(biased)}. Use more workers, or "
        "bucket_batches, which keeps the mix."
    )
