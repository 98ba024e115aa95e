"""Packs a collection: split, shuffle, check and resize on threads, write, index."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from shardpipe.codecs.table import BYTES, indexed_as
from shardpipe.dataset.split import shared_images
from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.format import DAMAGED
from shardpipe.manifest.indexing.merge import write_manifest
from shardpipe.manifest.indexing.review import Notes
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.write import rewrite
from shardpipe.packing.advice import Finding, Findings
from shardpipe.packing.fields import Inventory
from shardpipe.packing.output import MANIFESTS, staged, write_records
from shardpipe.packing.recorded import columns_for, label_of
from shardpipe.packing.resize import Resizer
from shardpipe.packing.sample import Collection, LooseSample, Members
from shardpipe.packing.shards import write_shards
from shardpipe.plan.draws import derive
from shardpipe.storage.compression import unzip_member
from shardpipe.waiting import ThreadPool

AHEAD = 4  # samples under way for each thread


@dataclass(frozen=True, kw_only=True)
class PackSettings:
    """The flags that say how to write the shards."""

    shard_size: int
    shuffle: bool
    seed: int
    val: int | float  # a count of pictures, or a share of them
    resizer: Resizer | None
    skip_bad: bool
    threads: int


def pack(
    collection: Collection, output: Path, settings: PackSettings, tick: Callable[[], object]
) -> dict[str, Any]:
    """Write the shards and manifests, and say what is in them. `tick` is called once a sample."""
    if collection.faults and not settings.skip_bad:
        others = (
            f" {len(collection.faults) - 1:,} more like it." if len(collection.faults) > 1 else ""
        )
        raise _refusal(collection.faults[0] + others)
    faults, splits = list(collection.faults), _split(collection, settings)
    written = {}
    labels: dict[str, int | None] = {}
    inventory = Inventory(collection)
    findings = Findings(len(collection.samples))
    prepare = partial(_prepare, collection, settings.resizer)
    with staged(output) as stage:
        for split, samples in splits.items():
            prepared = _prepared(samples, prepare, settings, faults, inventory, findings, tick)
            with closing(prepared):
                labelled = _noting_labels(prepared, labels)
                tars = write_shards(labelled, stage, split, settings.shard_size, collection.video)
                written[split] = list(tars)
            if not written[split]:
                raise ShardpipeError(" ".join([f"No sample is left for {split}.", *faults[:1]]))
        # So that `inspect` can still tell what the source had and the shards lack.
        notes = Notes(_counted({**collection.ignored, DAMAGED: faults}), [])
        for split, shards in written.items():
            path, keys = stage / MANIFESTS[split], [key for _, own in shards for key in own.keys]
            write_manifest(path, shards.copy, notes, roles=inventory.roles)
            manifest = Manifest(path)
            columns = shared_images(manifest) | columns_for(collection, keys, labels)
            if columns or collection.entries:
                extras = manifest.extras._replace(columns=columns)
                rewrite(manifest, None, extras, path, **collection.entries)
        collection.roles = inventory.roles
        write_records(stage, collection)
    return {
        "splits": {
            split: {"manifest": str(output / MANIFESTS[split]), **_totals(shards)}
            for split, shards in written.items()
        },
        "classes": collection.classes,
        "empty_classes": [
            name for n, name in enumerate(collection.classes) if b"%d" % n not in inventory.labels
        ],
        "box_classes": collection.box_classes,
        "ignored": _counted(collection.ignored),
        "left_out": faults,
        "advice": [*collection.advice, *findings.advice()],
        "read_with": inventory.fields(),
    }


def _split(collection: Collection, settings: PackSettings) -> dict[str, list[LooseSample]]:
    """Both orders are hashes of names, so that new files leave the old ones where they were."""
    samples, seed = collection.samples, settings.seed
    held = [False] * len(samples)
    if settings.val and samples:
        originals = collection.find_originals()
        origins = sorted(set(originals), key=lambda name: derive("val", seed, name))
        count = settings.val if settings.val >= 1 else max(1, round(settings.val * len(origins)))
        if count >= len(origins):
            raise ShardpipeError(
                f"--val asks for {count:,} of {len(origins):,} {collection.noun.one}(s), which "
                "leaves no others."
            )
        chosen = set(origins[: int(count)])
        held = [original in chosen for original in originals]
    train = [sample for sample, is_held in zip(samples, held, strict=True) if not is_held]
    if settings.shuffle:
        train.sort(key=lambda sample: derive("shuffle", seed, sample.key))
    val = list(compress(samples, held))
    return {"train": train, "val": val} if val else {"train": train}


def _prepared(
    samples: list[LooseSample],
    prepare: Callable[[LooseSample], tuple[Members, list[Finding]]],
    settings: PackSettings,
    faults: list[str],
    inventory: Inventory,
    findings: Findings,
    tick: Callable[[], object],
) -> Generator[tuple[str, Members], None, None]:
    """The key and members of each sound sample, in order.

    It is added to `inventory`, and what looks wrong in it to `findings`. The other samples are
    added to `faults`.
    """
    under_way: deque[tuple[LooseSample, Future[tuple[Members, list[Finding]]]]] = deque()

    def finish_oldest() -> Iterator[tuple[str, Members]]:
        sample, future = under_way.popleft()
        tick()
        if not isinstance(error := future.exception(), ValueError):
            members, found = future.result()
            inventory.add(members)
            findings.add(sample.origin, found)
            yield sample.key, members
            return
        faults.append(describe(sample.origin, None, f"{error}."))
        if not settings.skip_bad:
            raise _refusal(faults[-1])

    with ThreadPool(settings.threads, "pack") as pool:
        for sample in samples:
            under_way.append((sample, pool.submit(prepare, sample)))
            if len(under_way) > AHEAD * settings.threads:
                yield from finish_oldest()
        while under_way:
            yield from finish_oldest()


def _noting_labels(
    samples: Iterable[tuple[str, Members]], labels: dict[str, int | None]
) -> Iterator[tuple[str, Members]]:
    for key, members in samples:
        labels[key] = label_of(members)
        yield key, members


def _prepare(
    collection: Collection, resizer: Resizer | None, sample: LooseSample
) -> tuple[Members, list[Finding]]:
    """A caption that would stop a run hours from now stops the packing instead."""
    found: list[Finding] = []
    members = sample.read()
    for extension, data in members.items():
        try:
            if (codec := indexed_as(extension, collection.video)) is not BYTES:
                codec.check_quickly(unzip_member(extension, data))
        except ValueError as error:
            raise ValueError(f"its .{extension}: {error}") from None
    return resizer(members, found) if resizer else members, found


def _counted(names: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    return {why: {"count": len(some), "first": min(some)} for why, some in names.items() if some}


def _totals(shards: list[tuple[str, ShardScan]]) -> dict[str, Any]:
    parts = [part for _, part in shards]
    fields = Counter(part.fields[i] for part in parts for i in part.members["field"].tolist())
    return {
        "samples": sum(len(part.keys) for part in parts),
        "shards": len(parts),
        "bytes": sum(part.size for part in parts),
        "fields": dict(fields.most_common()),
    }


def _refusal(fault: str) -> ShardpipeError:
    return ShardpipeError(f"{fault} Nothing was written. Pass --skip-bad to pack what is sound.")
