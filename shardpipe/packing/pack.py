"""Packs a collection: split, shuffle, check and resize on threads, write, index."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.table import BYTES, codec_for, indexed_as, is_clip, is_spatial
from shardpipe.dataset.split import shared_images
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import OWN_KEYS
from shardpipe.manifest.columns import Column, Piece, assemble, cells_of
from shardpipe.manifest.format import DAMAGED, NAME
from shardpipe.manifest.indexing.merge import write_manifest
from shardpipe.manifest.indexing.review import Notes
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.manifest.main_image import Presence, main_clip, main_image, one_member
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.write import rewrite
from shardpipe.packing.boxes import box_format
from shardpipe.packing.metadata import LABEL
from shardpipe.packing.output import MANIFESTS, staging_folder, write_records
from shardpipe.packing.resize import Resizer, has_deep_values
from shardpipe.packing.sample import Collection, LooseSample, Members, Notice, NoticeCounter
from shardpipe.packing.shards import write_shards
from shardpipe.plan.draws import derive
from shardpipe.selection.layout import FIT_RECORD
from shardpipe.storage.compression import unzip_member
from shardpipe.waiting import ThreadPool

AHEAD = 4  # samples under way for each thread

_BATCH_KEYS = {"txt": "caption", "cls": "label"}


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
        raise _bad_sample_error(collection.faults[0] + others)
    faults, splits = list(collection.faults), _split(collection, settings)
    written = {}
    labels: dict[str, int | None] = {}
    stats = _MemberStats(collection)
    notices = NoticeCounter(len(collection.samples))
    prepare = partial(_prepare, collection, settings.resizer)
    with staging_folder(output) as stage:
        for split, samples in splits.items():
            prepared = _prepare_all(samples, prepare, settings, faults, stats, notices, tick)
            with closing(prepared):
                labelled = _note_labels(prepared, labels)
                tars = write_shards(labelled, stage, split, settings.shard_size, collection.video)
                written[split] = list(tars)
            if not written[split]:
                raise ShardpipeError(" ".join([f"No sample is left for {split}.", *faults[:1]]))
        # So that `inspect` can still tell what the source had and the shards lack.
        notes = Notes(_count_names({**collection.ignored, DAMAGED: faults}), [])
        for split, shards in written.items():
            path, keys = stage / MANIFESTS[split], [key for _, own in shards for key in own.keys]
            write_manifest(path, shards.copy, notes, roles=stats.roles)
            manifest = Manifest(path)
            columns = shared_images(manifest) | _written_columns(collection, keys, labels)
            if columns or collection.entries:
                extras = manifest.extras._replace(columns=columns)
                rewrite(manifest, None, extras, path, **collection.entries)
        collection.roles = stats.roles
        write_records(stage, collection)
    return {
        "splits": {
            split: {"manifest": str(output / MANIFESTS[split]), **_totals(shards)}
            for split, shards in written.items()
        },
        "classes": collection.classes,
        "empty_classes": [
            name for n, name in enumerate(collection.classes) if b"%d" % n not in stats.labels
        ],
        "box_classes": collection.box_classes,
        "ignored": _count_names(collection.ignored),
        "left_out": faults,
        "advice": [*collection.advice, *notices.advice()],
        "read_with": stats.fields(),
    }


class _MemberStats:
    """The members that the written samples have, and their `roles` for the manifest."""

    def __init__(self, collection: Collection) -> None:
        self._yolo, self._video = collection.yolo, collection.video
        self.roles = dict(collection.roles)
        self.labels: set[bytes | None] = set()  # the values of `cls`
        self._samples: Counter[frozenset[str]] = Counter()  # by their extensions

    def add(self, members: Members) -> None:
        self.labels.add(members.get("cls"))
        self._samples[frozenset(members)] += 1
        for extension, data in members.items():
            kind = self._kind(extension)
            if not kind and (form := box_format(extension, data, self._yolo)):
                self.roles[extension] = {"kind": "boxes", "format": form}
            elif kind == "picture" and has_deep_values(extension, data):
                self.roles[extension] = {"kind": "depth"}

    def fields(self) -> str:
        """As Python code, for a program that has `import shardpipe as sp`."""
        presence = Presence.of_samples(self._samples)
        main = main_image(presence, but=self.roles)
        clips = main_clip(presence) if self._video else ()
        if clips and all(presence.count(e, clips) == presence.count(e, ()) for e in main):
            clips, main = clips + main, ()  # no sample has both, so pictures are short clips
        fields = {"video": f"sp.Video({json.dumps(';'.join(clips))})"} if clips else {}
        fields |= {"image": json.dumps(";".join(main))} if main else {}
        rest = set(presence.extensions) - {NAME, FIT_RECORD, *main, *clips}
        for name, group in self._group(presence, rest):
            name = "boxes" if self._kind(group[0]) == "boxes" else _BATCH_KEYS.get(name, name)
            while name in fields or name in OWN_KEYS:
                name += "_"
            fields[name] = self._field(group)
        return "fields={" + ", ".join(f"{json.dumps(k)}: {v}" for k, v in fields.items()) + "}"

    def _group(self, presence: Presence, rest: set[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Formats that take turns, as mask.png and mask.gif, are one field."""
        named = defaultdict(list)
        for extension in sorted(rest, key=lambda e: (e == "caption", e)):
            stem = extension.rpartition(".")[0]
            is_paired = is_spatial(extension) or self._kind(extension) in ("mask", "depth")
            if stem and (is_paired or (self._video and is_clip(extension))):
                named[stem].append(extension)
            else:
                named["txt" if extension == "caption" else extension].append(extension)
        for name, candidates in named.items():
            group = one_member(presence, candidates)
            yield name, tuple(each for each in candidates if each in group)
            yield from ((other, (other,)) for other in candidates if other not in group)

    def _field(self, group: tuple[str, ...]) -> str:
        text, kinds = json.dumps(";".join(group)), set(map(self._kind, group))
        if "boxes" in kinds:
            return f"sp.Boxes({text}, format={json.dumps(self.roles[group[0]].get('format'))})"
        if self._video and is_clip(group[0]):
            return f"sp.Video({text})"
        if kinds & {"mask", "depth"}:
            return f"sp.Mask({text})" if "mask" in kinds else f"sp.Mask({text}, fill=0)"
        if is_spatial(group[0]) or all(sample.intersection(group) for sample in self._samples):
            return text
        return f"sp.Field({text}, optional=True)"

    def _kind(self, extension: str) -> str | None:
        return self.roles.get(extension, {}).get("kind")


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


def _prepare_all(
    samples: list[LooseSample],
    prepare: Callable[[LooseSample], tuple[Members, list[Notice]]],
    settings: PackSettings,
    faults: list[str],
    stats: _MemberStats,
    notices: NoticeCounter,
    tick: Callable[[], object],
) -> Generator[tuple[str, Members], None, None]:
    """The key and members of each sound sample, in order.

    It is added to `stats`, and what looks wrong in it to `notices`. The other samples are
    added to `faults`.
    """
    under_way: deque[tuple[LooseSample, Future[tuple[Members, list[Notice]]]]] = deque()

    def finish_oldest() -> Iterator[tuple[str, Members]]:
        sample, future = under_way.popleft()
        tick()
        if not isinstance(error := future.exception(), ValueError):
            members, found = future.result()
            stats.add(members)
            notices.add(sample.origin, found)
            yield sample.key, members
            return
        faults.append(describe(sample.origin, None, f"{error}."))
        if not settings.skip_bad:
            raise _bad_sample_error(faults[-1])

    with ThreadPool(settings.threads, "pack") as pool:
        for sample in samples:
            under_way.append((sample, pool.submit(prepare, sample)))
            if len(under_way) > AHEAD * settings.threads:
                yield from finish_oldest()
        while under_way:
            yield from finish_oldest()


def _note_labels(
    samples: Iterable[tuple[str, Members]], labels: dict[str, int | None]
) -> Iterator[tuple[str, Members]]:
    for key, members in samples:
        labels[key] = _read_label(members)
        yield key, members


def _prepare(
    collection: Collection, resizer: Resizer | None, sample: LooseSample
) -> tuple[Members, list[Notice]]:
    """A caption that would stop a run hours from now stops the packing instead."""
    found: list[Notice] = []
    members = sample.read()
    for extension, data in members.items():
        try:
            if (codec := indexed_as(extension, collection.video)) is not BYTES:
                codec.check_quickly(unzip_member(extension, data))
        except ValueError as error:
            raise ValueError(f"its .{extension}: {error}") from None
    return resizer(members, found) if resizer else members, found


def _count_names(names: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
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


def _bad_sample_error(fault: str) -> ShardpipeError:
    return ShardpipeError(f"{fault} Nothing was written. Pass --skip-bad to pack what is sound.")


def _read_label(members: Members) -> int | None:
    if LABEL not in members:
        return None
    label: int = codec_for(LABEL).decode(members[LABEL], Context())
    return label


def _written_columns(
    collection: Collection, keys: list[str], labels: dict[str, int | None]
) -> dict[str, Column]:
    """Those of the samples that were written, in their order."""
    numbers = {sample.key: number for number, sample in enumerate(collection.samples)}
    rows = np.array([numbers[key] for key in keys])
    found = {
        name: cells._replace(values=cells.values[rows], present=cells.present[rows])
        for name, cells in collection.columns.items()
    }
    if any(labels[key] is not None for key in keys):
        found.setdefault(LABEL, cells_of(LABEL, [labels[key] for key in keys], keys.__getitem__))
    return {
        name: assemble(name, len(keys), [Piece(slice(None), cells, keys.__getitem__)])
        for name, cells in found.items()
    }
