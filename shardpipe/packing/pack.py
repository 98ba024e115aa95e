"""Packs a collection: split, shuffle, check and resize on threads, write, index."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.codecs.base import Context, Shape
from shardpipe.codecs.table import (
    BYTES,
    codec_for,
    has_frames,
    is_spatial,
    listed_codec,
    shape_of,
)
from shardpipe.dataset.split import mark_shared_images
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import OWN_KEYS
from shardpipe.manifest.columns import Column, Piece, assemble, cells_of
from shardpipe.manifest.format import DAMAGED, NAME
from shardpipe.manifest.indexing.merge import write_manifest
from shardpipe.manifest.indexing.review import Notes
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.manifest.main_image import Presence, main_clip, main_image, one_member
from shardpipe.packing.boxes import box_format
from shardpipe.packing.collection import Collection, LooseSample, Members, Notice, NoticeCounter
from shardpipe.packing.metadata import LABEL
from shardpipe.packing.output import MANIFESTS, staging_folder, write_records, write_shards
from shardpipe.packing.rasters import NPY, describe_array, is_meant_as_raster, is_raster
from shardpipe.packing.resize import Resizer, has_deep_values
from shardpipe.plan.draws import derive
from shardpipe.selection.layout import FIT_RECORD
from shardpipe.storage.compression import unzip_member
from shardpipe.waiting import ThreadPool

AHEAD = 4  # samples under way for each thread

_BATCH_KEYS = {"txt": "caption", "cls": "label"}

_Shards = list[tuple[str, ShardScan]]  # the name and the index of each
_Prepared = tuple[Members, list[Notice]]


@dataclass(frozen=True, kw_only=True)
class PackSettings:
    """The flags that say how to write the shards."""

    shard_size: int
    shuffle: bool
    seed: int
    val: int | float  # a count of images, or a share of them
    resizer: Resizer | None
    skip_bad: bool
    threads: int


def pack(
    collection: Collection, output: Path, settings: PackSettings, tick: Callable[[], object]
) -> dict[str, Any]:
    """Write the shards and manifests, and say what is in them. `tick` is called once a sample."""
    faults = collection.faults
    if faults and not settings.skip_bad:
        others = f" {len(faults) - 1:,} more like it." if len(faults) > 1 else ""
        raise _bad_sample_error(faults[0] + others)
    splits, packer = _split(collection, settings), _Packer(collection, settings, tick)
    with staging_folder(output) as stage:
        written = {name: packer.write_split(stage, name, own) for name, own in splits.items()}
        for name, shards in written.items():
            packer.write_index(stage / MANIFESTS[name], shards)
        collection.roles = packer.members.roles
        write_records(stage, collection)
    return {
        "splits": {
            name: {"manifest": str(output / MANIFESTS[name]), **_totals(shards)}
            for name, shards in written.items()
        },
        "classes": collection.classes,
        "empty_classes": packer.empty_classes(),
        "box_classes": collection.box_classes,
        "ignored": _count_names(collection.ignored),
        "left_out": packer.faults,
        "advice": [*collection.advice, *packer.notices.advice()],
        "read_with": packer.members.fields(),
    }


class _Packer:
    """Writes the samples of a collection, and keeps what it learns of them on the way."""

    def __init__(
        self, collection: Collection, settings: PackSettings, tick: Callable[[], object]
    ) -> None:
        self._collection, self._settings, self._tick = collection, settings, tick
        self.faults = list(collection.faults)  # a line for each sample that is left out
        self.members = _MemberStats(collection)
        self.notices = NoticeCounter(len(collection.samples))
        self._labels: dict[str, int] = {}  # by key, of the written samples that have one

    def write_split(self, folder: Path, name: str, samples: list[LooseSample]) -> _Shards:
        limit, video = self._settings.shard_size, self._collection.video
        with closing(self._prepare_all(samples)) as prepared:
            shards = list(write_shards(prepared, folder, name, limit, video))
        if not shards:
            raise ShardpipeError(" ".join([f"No sample is left for {name}.", *self.faults[:1]]))
        return shards

    def write_index(self, path: Path, shards: _Shards) -> None:
        """Once all splits are written, since each manifest has the roles and notes of all."""
        scans, roles = [scan for _, scan in shards], self.members.roles
        keys = [key for scan in scans for key in scan.keys]
        columns = mark_shared_images(scans, roles) | self._columns(keys)
        # So that `inspect` can still tell what the source had and the shards lack.
        notes = Notes(_count_names({**self._collection.ignored, DAMAGED: self.faults}), [])
        entries = self._collection.entries
        write_manifest(path, shards.copy, notes, columns=columns, roles=roles, **entries)

    def empty_classes(self) -> list[str]:
        used = set(self._labels.values())
        return [name for number, name in enumerate(self._collection.classes) if number not in used]

    def _prepare_all(
        self, samples: list[LooseSample]
    ) -> Generator[tuple[str, Members], None, None]:
        """The key and members of each sound sample, in order."""
        threads = self._settings.threads
        under_way: deque[tuple[LooseSample, Future[_Prepared]]] = deque()
        with ThreadPool(threads, "pack") as pool:
            for sample in samples:
                under_way.append((sample, pool.submit(self._prepare, sample)))
                if len(under_way) > AHEAD * threads:
                    yield from self._finish(*under_way.popleft())
            while under_way:
                yield from self._finish(*under_way.popleft())

    def _prepare(self, sample: LooseSample) -> _Prepared:
        """On a thread. A caption that would stop a run hours from now stops the packing instead."""
        codec_of = listed_codec if self._collection.video else codec_for
        members = sample.read()
        for extension, data in members.items():
            try:
                if (codec := codec_of(extension)) is not BYTES:
                    codec.check_quickly(unzip_member(extension, data))
            except ValueError as error:
                if not is_meant_as_raster(extension, data, self._collection.presence):
                    raise ValueError(f"its .{extension}: {error}") from None
        found: list[Notice] = []
        resize = self._settings.resizer
        return resize(members, found) if resize else members, found

    def _finish(
        self, sample: LooseSample, future: Future[_Prepared]
    ) -> Iterator[tuple[str, Members]]:
        """Wait for a sample, and count it. A bad one yields nothing, or stops the run."""
        self._tick()
        if isinstance(error := future.exception(), ValueError):
            self.faults.append(describe(sample.origin, None, f"{error}."))
            if not self._settings.skip_bad:
                raise _bad_sample_error(self.faults[-1])
            return
        members, found = future.result()
        self.members.add(members)
        self.notices.add(sample.origin, found)
        if LABEL in members:
            self._labels[sample.key] = codec_for(LABEL).decode(members[LABEL], Context())
        yield sample.key, members

    def _columns(self, keys: list[str]) -> dict[str, Column]:
        """Those of the samples that were written, in their order."""
        numbers = {sample.key: number for number, sample in enumerate(self._collection.samples)}
        rows = np.array([numbers[key] for key in keys])
        found = {
            name: cells._replace(values=cells.values[rows], present=cells.present[rows])
            for name, cells in self._collection.columns.items()
        }
        if any(key in self._labels for key in keys):
            labels = list(map(self._labels.get, keys))
            found.setdefault(LABEL, cells_of(LABEL, labels, keys.__getitem__))
        return {
            name: assemble(name, len(keys), [Piece(slice(None), cells, keys.__getitem__)])
            for name, cells in found.items()
        }


class _MemberStats:
    """The members that the written samples have, and their `roles` for the manifest."""

    def __init__(self, collection: Collection) -> None:
        self._yolo, self._video = collection.yolo, collection.video
        self.roles = dict(collection.roles)
        self._samples: Counter[frozenset[str]] = Counter()  # by their extensions
        self._arrays: dict[str, Shape] = {}  # a shape of each npy, and () for a TIFF of many bands

    def add(self, members: Members) -> None:
        self._samples[frozenset(members)] += 1
        for extension, data in members.items():
            kind = self._kind(extension)
            if not kind and (form := box_format(extension, data, self._yolo)):
                self.roles[extension] = {"kind": "boxes", "format": form}
            elif is_raster(extension, data):
                self._arrays[extension] = ()
            elif extension.endswith(NPY) and extension not in self._arrays:
                self._arrays[extension] = shape_of(extension, data)
            elif kind == "picture" and has_deep_values(extension, data):
                self.roles[extension] = {"kind": "depth"}

    def fields(self) -> str:
        """As Python code, for a program that has `import shardpipe as sp`."""
        presence = Presence.of_samples(self._samples)
        main = main_image(presence, but=self.roles)
        clips = main_clip(presence) if self._video else ()
        if clips and all(presence.count(e, clips) == presence.count(e, ()) for e in main):
            clips, main = clips + main, ()  # no sample has both, so images are short videos
        fields = {"video": f"sp.Video({json.dumps(';'.join(clips))})"} if clips else {}
        is_array = not (main or clips) and len(self._arrays.get(NPY, ())) > 1
        if is_array and presence.count(NPY, ()) == self._samples.total():
            main = (NPY,)
        fields |= {"image": self._as_array(main) or json.dumps(";".join(main))} if main else {}
        rest = set(presence.extensions) - {NAME, FIT_RECORD, *main, *clips}
        for name, group in self._group(presence, rest):
            name = "boxes" if self._kind(group[0]) == "boxes" else _BATCH_KEYS.get(name, name)
            while name in fields or name in OWN_KEYS:
                name += "_"
            is_array = is_spatial(group[0]) or (main == (NPY,) and self._kind(group[0]) == "mask")
            fields[name] = (is_array and self._as_array(group)) or self._field(group)
        return "fields={" + ", ".join(f"{json.dumps(k)}: {v}" for k, v in fields.items()) + "}"

    def _group(self, presence: Presence, rest: set[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Formats that take turns, as mask.png and mask.gif, are one field."""
        named = defaultdict(list)
        for extension in sorted(rest, key=lambda e: (e == "caption", e)):
            stem = extension.rpartition(".")[0]
            is_paired = is_spatial(extension) or self._kind(extension) in ("mask", "depth")
            if stem and (is_paired or (self._video and has_frames(extension))):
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
        if self._video and has_frames(group[0]):
            return f"sp.Video({text})"
        if kinds & {"mask", "depth"}:
            return f"sp.Mask({text})" if "mask" in kinds else f"sp.Mask({text}, fill=0)"
        if is_spatial(group[0]) or all(sample.intersection(group) for sample in self._samples):
            return text
        return f"sp.Field({text}, optional=True)"

    def _as_array(self, group: tuple[str, ...]) -> str | None:
        shapes = [self._arrays[extension] for extension in group if extension in self._arrays]
        return describe_array(group, shapes[0], self._kind(group[0]) == "mask") if shapes else None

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


def _count_names(names: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    return {why: {"count": len(some), "first": min(some)} for why, some in names.items() if some}


def _totals(shards: _Shards) -> dict[str, Any]:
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
