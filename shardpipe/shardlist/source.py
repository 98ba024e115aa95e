"""Deals whole shards to the workers of all ranks."""

import filecmp
import inspect
import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import filterfalse
from multiprocessing import RawArray, current_process
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError, abridge, one_of, printable, warn, whole_number
from shardpipe.manifest.format import ListInstead
from shardpipe.manifest.indexing.build import refuse_manifests
from shardpipe.manifest.indexing.overlap import describe_copies
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.read import Manifest
from shardpipe.plan.draws import derive
from shardpipe.shardlist import deal
from shardpipe.shardlist.reading import DealtURL, in_full
from shardpipe.storage.address import is_remote
from shardpipe.storage.locations.expand import Locations, expand
from shardpipe.stream.topology import TopologyFinder

_RANKS = 256  # ranks started by one parent share the memory, so each has a row
# A row: the first unused epoch, the epoch of the newest iterator's workers, and who those are.
_NEXT, _EPOCH, _WORKERS = range(3)


class IteratorCount:
    """One count for each rank, in memory that its workers share.

    A count for each worker would not do: when a loop takes one batch and drops the iterator, some
    workers have started and some have not, and they would never agree again.
    """

    def __init__(self) -> None:
        self._shared = RawArray("q", _RANKS * 3)
        self._last: int | None = None  # set only in a worker's own copy

    def __getstate__(self) -> dict[str, Any]:
        return {"shared": self._shared if get_spawning_popen() else list(self._shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self._shared = RawArray("q", shared) if isinstance(shared, list) else shared
        self._last = None

    def begin(self, rank: int) -> int:
        """The number of the iterator that starts now: the same in each of its workers."""
        row = np.frombuffer(memoryview(self._shared), np.int64).reshape(_RANKS, 3)[rank % _RANKS]
        worker = get_worker_info()
        if worker is None:
            epoch = int(row[_NEXT])
        elif self._last is None:
            epoch = self._last = _join(row, worker.id, worker.num_workers)
        else:
            epoch = self._last = self._last + 1
        row[_NEXT] = max(row[_NEXT], epoch + 1)
        return epoch


def _join(row: NDArray[np.int64], worker: int, workers: int) -> int:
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


ShardGroups = Locations | Mapping[str, Locations]


class Group(NamedTuple):
    """The shards under one name of a `ShardList`'s source."""

    name: str | None
    urls: list[str]
    sizes: Ints  # the samples of each shard, or all 1 if any group's are unknown


def read_groups(source: ShardGroups) -> list[Group]:
    found: list[tuple[str | None, list[str], list[int]]]
    if not isinstance(source, Mapping):
        found = [(None, *_shards(source))]
    elif source:
        found = [(name, *_named_shards(name, urls)) for name, urls in source.items()]
    else:
        raise ShardpipeError("The source is empty: it names no shard.")

    listed = Counter(url for _, urls, _ in found for url in urls)
    if twice := next((url for url, times in listed.items() if times > 1), None):
        names = " and ".join(repr(name) for name, urls, _ in found if twice in urls)
        raise ShardpipeError(printable(f"{twice} is listed under {names}. Keep it in one group."))
    _refuse_copies([url for _, urls, counts in found if not counts for url in urls])
    counted = all(counts for _, _, counts in found)
    return [
        Group(name, urls, np.array(counts if counted else [1] * len(urls), np.int64))
        for name, urls, counts in found
    ]


def merged(groups: list[Group]) -> Group:
    urls = [url for group in groups for url in group.urls]
    return Group(None, urls, np.concatenate([group.sizes for group in groups]))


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


def _named_shards(name: str, source: Locations) -> tuple[list[str], list[int]]:
    try:
        return _shards(source)
    except ShardpipeError as error:
        raise ShardpipeError(f"Group {name!r}: {error}") from None


def _shards(source: Locations) -> tuple[list[str], list[int]]:
    """URLs, and from a manifest their counts of samples."""
    if isinstance(source, str | os.PathLike) and is_manifest(source):
        with suppress(ListInstead):
            return _counted_shards(Manifest(source))
    urls = expand(source)
    refuse_manifests(urls)
    return urls, []


def _counted_shards(manifest: Manifest) -> tuple[list[str], list[int]]:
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


MAX_BIAS = Fraction(1, 10)  # of a group's share, before a warning

_SPLITS = ("split_by_node", "split_by_worker")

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
        groups = read_groups(source)
        if one_bucket_per_worker and groups[0].name is None:
            raise ShardpipeError(
                "one_bucket_per_worker needs the shards by aspect ratio, such as "
                '{"16:9": "wide/{000..511}.tar", "1:1": "square.json"}. For shards of mixed '
                "ratios, use bucket_batches."
            )
        self._buckets = {url: group.name for group in groups for url in group.urls}
        self._groups = groups if one_bucket_per_worker else [merged(groups)]  # a team reads each
        self._epochs = IteratorCount()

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
