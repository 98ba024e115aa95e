"""`ShardList`: reads its source as named groups of shards, and yields those of this worker."""

import filecmp
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError, abridge, one_of, printable, warn, whole_number
from shardpipe.manifest.format import ListInstead
from shardpipe.manifest.indexing.overlap import describe_copies
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.source import refuse_manifests
from shardpipe.plan.draws import derive
from shardpipe.shardlist import deal
from shardpipe.shardlist.reading import DealtURL, with_secret
from shardpipe.storage.address import Locations, is_remote
from shardpipe.storage.locations.expand import expand
from shardpipe.stream.guard import callers_in
from shardpipe.stream.topology import TopologyFinder

MAX_BIAS = Fraction(1, 10)  # of a group's share, before a warning

_SPLITS = ("split_by_node", "split_by_worker")

ShardGroups = Locations | Mapping[str, Locations]
Item = dict[str, Any]


class ShardList(IterableDataset[Item]):
    """The source of a webdataset pipeline, which divides whole shards among all ranks' workers.

    It needs no index. It replaces `SimpleShardList` or `ResampledShards`, the shard shuffle,
    `split_by_node` and `split_by_worker`. Remove all of those, since a second split is refused.

    ```python
    data = wds.DataPipeline(
        ShardList("train-{000..511}.tar"), read_shards(), bucket_batches(512, batch_size=32)
    )
    loader = DataLoader(data, batch_size=None, num_workers=4)
    ```

    Over all workers of all ranks, a pass holds every shard once. Each pass has an order of its own,
    and so has each new iterator, with no call to `set_epoch`. The list never ends, so take the same
    number of batches on every rank. All ranks need the same source, seed and `num_workers`.

    Args:
        source: The shards: paths, URLs, folders, globs or brace patterns, or a manifest. It may
            also be a dict of such groups by aspect ratio, as in `{"16:9": ..., "1:1": ...}`. Wrap
            `pipe:` commands in `allow_pipe`.
        seed: The seed of the shard order.
        infinite: False gives one unshuffled pass, for evaluation. Ranks may then take different
            numbers of steps, or none, so a collective call inside the loop can hang.
        one_bucket_per_worker: Whether each worker reads only one of the dict's groups, so that a
            plain `wds.batched` can collate images that are already resized.
        start_pass: The pass to begin with, counted from 0. After a restart, pass the number of
            samples trained on, divided by the dataset's size and rounded up. Otherwise the run
            repeats the order that it began with.
        rank: This process's data-parallel rank. By default it is detected, as for `TrainStream`.
        world_size: The number of data-parallel ranks. Pass it together with `rank`.
        group: The data-parallel process group, in place of `rank` and `world_size`.

    **Items.** Each is `{"url": ..., "bucket": ...}`, where `bucket` is the name of the shard's
    group, or None. The URL includes any signature, so that webdataset can open it. `read_shards`
    and `bucket_batches` remove the signature from `__url__` and from their messages.

    **Iterators.** Ranks stay in agreement by counting the iterators that they have read from. So
    make the same iterators on every rank, and take at least one batch from each. For a second
    loader, or to look at a batch on only one rank, build a second `ShardList`.

    **Balance.** Workers get about equal numbers of shards, or of samples if every group is a
    manifest. With more workers than shards, workers repeat each other's samples, with a warning.

    With `one_bucket_per_worker`, every group needs at least one worker, counted over all ranks, and
    the rest are assigned in proportion to the groups' sizes. This can distort the mix: a group with
    2% of the data on 1 of 8 workers is seen 6.25 times too often. You get a warning if a group is
    off by more than 10%.

    **Manifests.** A manifest supplies only URLs and counts. So samples that `--skip-bad` left out
    are still read, and fail as they are decoded. A manifest with joined members or repeats, or one
    made with `--keep` or `--exclude`, is refused.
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
        groups = _read_groups(source)
        if one_bucket_per_worker and groups[0].name is None:
            raise ShardpipeError(
                "one_bucket_per_worker needs the shards by aspect ratio, such as "
                '{"16:9": "wide/{000..511}.tar", "1:1": "square.json"}. For shards of mixed '
                "ratios, use bucket_batches."
            )
        self._buckets = {url: group.name for group in groups for url in group.urls}
        self._groups = (
            groups if one_bucket_per_worker else [_merge_groups(groups)]
        )  # a team reads each
        self._epochs = deal.IteratorCount()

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
            _warn_of_sharing(self._groups, teams)
            _warn_of_bias(self._groups, teams)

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
                dealt = DealtURL.of(with_secret(url), url, visit, self._infinite)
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


class _Group(NamedTuple):
    """The shards under one name of a `ShardList`'s source."""

    name: str | None
    urls: list[str]
    sizes: Ints  # the samples of each shard, or all 1 if any group's are unknown


def _read_groups(source: ShardGroups) -> list[_Group]:
    found: list[tuple[str | None, list[str], list[int]]]
    if not isinstance(source, Mapping):
        found = [(None, *_list_shards(source))]
    elif source:
        found = [(name, *_list_group(name, urls)) for name, urls in source.items()]
    else:
        raise ShardpipeError("The source is empty: it names no shard.")

    listed = Counter(url for _, urls, _ in found for url in urls)
    if twice := next((url for url, times in listed.items() if times > 1), None):
        names = " and ".join(repr(name) for name, urls, _ in found if twice in urls)
        raise ShardpipeError(printable(f"{twice} is listed under {names}. Keep it in one group."))
    _refuse_copies([url for _, urls, counts in found if not counts for url in urls])
    counted = all(counts for _, _, counts in found)
    return [
        _Group(name, urls, np.array(counts if counted else [1] * len(urls), np.int64))
        for name, urls, counts in found
    ]


def _merge_groups(groups: list[_Group]) -> _Group:
    urls = [url for group in groups for url in group.urls]
    return _Group(None, urls, np.concatenate([group.sizes for group in groups]))


def _refuse_copies(urls: list[str]) -> None:
    """Only local files of one size are opened, and only those that begin alike are compared."""
    by_size: defaultdict[int, list[str]] = defaultdict(list)
    for url in filterfalse(is_remote, urls):
        with suppress(OSError):  # reading it will say so
            by_size[os.path.getsize(url)].append(url)
    firsts: dict[tuple[int, bytes], str] = {}
    for size, alike in by_size.items():
        for url in alike if size and len(alike) > 1 else ():
            with suppress(OSError), open(url, "rb") as file:
                original = firsts.setdefault((size, file.read(1024)), url)
                if original != url and filecmp.cmp(original, url, shallow=False):
                    raise ShardpipeError(describe_copies([f"{url} repeats {original}"]))


def _list_group(name: str, source: Locations) -> tuple[list[str], list[int]]:
    try:
        return _list_shards(source)
    except ShardpipeError as error:
        raise ShardpipeError(f"Group {name!r}: {error}") from None


def _list_shards(source: Locations) -> tuple[list[str], list[int]]:
    """URLs, and from a manifest their counts of samples."""
    if isinstance(source, str | os.PathLike) and is_manifest(source):
        with suppress(ListInstead):
            return _list_manifest(Manifest(source))
    urls = expand(source)
    refuse_manifests(urls)
    return urls, []


def _list_manifest(manifest: Manifest) -> tuple[list[str], list[int]]:
    if manifest.extras.windows:
        raise ShardpipeError(f"The samples of {manifest} are windows, which need a TrainStream.")
    if joined := [name for name, field in manifest.fields.items() if field.shard is not None]:
        raise ShardpipeError(
            f"{manifest} takes {abridge(joined)} from other tars than a sample's own, and whole "
            "shards would come without those. Use TrainStream, or name the tars themselves."
        )
    if manifest.extras.counts:
        raise ShardpipeError(f"{manifest} has repeats, which need a TrainStream.")
    if excluded := manifest.head.get("excluded"):
        raise ShardpipeError(
            f"{manifest} leaves out {excluded:,} sample(s) by key, which whole shards would bring "
            "back. Use TrainStream, or name the tars themselves."
        )
    used = np.flatnonzero(manifest.shard_samples).tolist()
    return [manifest.shards[i].url for i in used], manifest.shard_samples[used].tolist()


def _refuse_second_split() -> None:
    """The stages that read from us are the frames above us."""
    for frame in callers_in("webdataset"):
        if (stage := frame.f_code.co_name) in _SPLITS:
            raise ShardpipeError(
                f"A ShardList is already split between ranks and workers, and wds.{stage} would "
                "drop shards by splitting it again. Remove that stage."
            )


def _warn_of_sharing(groups: list[_Group], teams: list[int]) -> None:
    shared = [
        f"{team:,} workers for {len(urls):,} shard{'s' * (len(urls) > 1)}"
        + ("" if name is None else f" of {name!r}")
        for (name, urls, _), team in zip(groups, teams, strict=True)
        if len(urls) < team
    ]
    if shared:
        warn(
            f"Shards are shared: with {abridge(shared)}, several workers read the same samples at "
            "the same time. Use fewer workers or more shards, or TrainStream, which splits a shard."
        )


def _warn_of_bias(groups: list[_Group], teams: list[int]) -> None:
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
    if biased:
        warn(
            f"one_bucket_per_worker distorts the mix: {'; '.join(biased)}. Use more workers, or "
            "bucket_batches, which keeps the mix."
        )
