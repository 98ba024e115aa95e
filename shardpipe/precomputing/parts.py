"""A part is a shard and its record, which says whose values it holds and where.

The record is stored first, and counts once its shard is there, whole. So whenever a rank is killed,
the tars in the output hold what is done, and nothing else. docs/precompute.md has the format.
"""

import io
import json
import tarfile
import time
import uuid
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.manifest.columns import Cells, Unfit, cells_of
from shardpipe.manifest.indexing.conditions import ScanOptions
from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import Fault
from shardpipe.manifest.keys import Hashes, among
from shardpipe.manifest.precomputed import RECORD_FORMAT, RECORDS
from shardpipe.manifest.read import Ints
from shardpipe.plan.subset import Flags
from shardpipe.precomputing.output import Output
from shardpipe.precomputing.task import Task
from shardpipe.precomputing.values import Computed, check_names

VERSION = 1
SHARD_BYTES = 256_000_000  # held in memory until they are stored
SHARD_SECONDS = 45.0  # which leaves time to store a shard within a minute of its first sample


class Part(NamedTuple):
    """A record, as it is read back."""

    tar: str | None  # None if every sample was left out
    size: int
    ids: Hashes
    left_out: Hashes
    members: dict[str, Ints]  # by extension, a row for each: sample, offset, size, CRC-32, shape
    shapes: list[tuple[int, ...]]
    columns: dict[str, Cells]


class Parts:
    """Those in the output, as far as this rank has looked. `names` are those of their values."""

    def __init__(self, output: Output, task: Task) -> None:
        self._output, self._task = output, task
        self._read: dict[str, Part] = {}
        self.stored: list[Part] = []
        self.cut: list[str] = []  # tars that are there, with another size than their record says
        self.names: list[str] = []

    def refresh(self, files: set[str]) -> None:
        records = sorted(n for n in files if n.startswith(f"{RECORDS}/") and n.endswith(".json"))
        records = [name for name in records if "/." not in name]  # such as macOS's ._x.json
        self._read |= {name: self._load(name) for name in records if name not in self._read}
        parts = [self._read[name] for name in records]
        written = {part.tar: part.size for part in parts if part.tar and part.tar in files}
        sizes = self._output.sizes(written)
        self.cut = [tar for tar in written if sizes[tar] != written[tar]]
        self.stored = [p for p in parts if p.tar is None or sizes.get(p.tar) == p.size]

    def done(self) -> Flags:
        """For each sample of the task: whether it is stored, or was left out."""
        if not self.stored:
            return np.zeros(len(self._task.ids), np.bool_)
        ids = [own for part in self.stored for own in (part.ids, part.left_out)]
        return among(self._task.ids, np.sort(np.concatenate(ids)))

    def are_of_other_samples(self, tars: Collection[str]) -> bool:
        """Whether these tars have records, and no sample of the task is in any of them."""
        ids = [part.ids for part in self._read.values() if part.tar in tars]
        return bool(ids) and not among(self._task.ids, np.sort(np.concatenate(ids))).any()

    def expect(self, names: list[str]) -> None:
        """Every batch of every run must have the same values."""
        if not self.names:
            check_names(names, self._task)
            self.names = names
        elif names != self.names:
            raise ShardpipeError(
                f"The values for {self._output} were {abridge(self.names, 30)}, and now are "
                f"{abridge(names, 30)}. Return the same names for every batch, with None where a "
                "row has no value. For another function, choose another output."
            )

    def _load(self, name: str) -> Part:
        place = printable(self._output.location(name))
        try:
            record = json.loads(self._output.read(name))
            if record["format"] != RECORD_FORMAT:
                raise ValueError("it is some other JSON")
            if record["version"] > VERSION:
                raise ShardpipeError(
                    f"{place} has format version {record['version']}, and this release reads "
                    f"versions up to {VERSION}. Upgrade shardpipe."
                )
            self._task.check(record["settings"], record.get("buckets"), self._output)
            if record["values"]:
                self.expect(record["values"])
            return _part(record, place)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ShardpipeError(
                f"The record {place} is damaged ({error!r:.100}). Remove it and the tar of the "
                "same name, and those samples are computed again."
            ) from None


class PartWriter:
    """Collects one rank's samples, and stores them a part at a time."""

    def __init__(self, output: Output, task: Task, parts: Parts) -> None:
        self._output, self._task, self._parts = output, task, parts
        self._samples: dict[str, Computed] = {}  # by their keys in the tar
        self._left_out: list[int] = []
        self._bytes, self._since = 0, time.monotonic()

    def add(self, sample: Computed) -> None:
        if not sample.members:
            self._left_out.append(sample.number)
            return
        folder, slash, name = sample.key.removeprefix("./").rpartition("/")
        key = folder + slash + name.replace(".", "_")  # WebDataset ends a key at the first dot
        if key in self._samples:  # keys may repeat from shard to shard, but never within one
            self.flush()
        self._samples[key] = sample
        self._bytes += sum(len(data) + tarfile.BLOCKSIZE for data in sample.members.values())

    def flush_if_due(self, batch_seconds: float) -> None:
        """After each batch. The next is taken to last as long as this one."""
        seconds = time.monotonic() - self._since + batch_seconds
        if self._bytes >= SHARD_BYTES or seconds >= SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        samples = dict(sorted(self._samples.items(), key=lambda pair: pair[1].number))
        left_out, self._samples, self._left_out, self._bytes = self._left_out, {}, [], 0
        if samples or left_out:
            self._store(samples, left_out)
        self._since = time.monotonic()

    def _store(self, samples: Mapping[str, Computed], left_out: list[int]) -> None:
        numbers, ids = [sample.number for sample in samples.values()], self._task.ids
        stem = f"{(numbers or left_out)[0]:010}-{uuid.uuid4().hex[:8]}"
        name, tar = f"{RECORDS}/{stem}.json", f"{stem}.tar"
        record = {
            "format": RECORD_FORMAT,
            "version": VERSION,
            "settings": self._task.settings,
            "buckets": self._task.buckets,
            "values": self._parts.names,
            "ids": ids[numbers].tolist(),
            "left_out": ids[left_out].tolist(),
            "columns": {
                value: [sample.cells[value] for sample in samples.values()]
                for value in self._parts.names
                if all(value in sample.cells for sample in samples.values())
            },
        }
        with ExitStack() as stack:
            drafts = {name: stack.enter_context(self._output.draft(name))}
            if samples:
                drafts[tar] = stack.enter_context(self._output.draft(tar))
                record["shard"] = {"name": tar, **_write_tar(drafts[tar], samples)}
            drafts[name].write_text(json.dumps(record, separators=(",", ":")))
            self._output.put(drafts)


def _write_tar(path: Path, samples: Mapping[str, Computed]) -> dict[str, Any]:
    """Returns its index, which is made now, while the page cache still holds the tar."""
    with tarfile.open(path, "w") as tar:
        for key, sample in samples.items():
            for extension, data in sample.members.items():
                entry = tarfile.TarInfo(f"{key}.{extension}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
    index = scan(str(path), ScanOptions())
    if index.faults or index.keys != list(samples):
        fault = index.faults[0] if index.faults else Fault(None, "a key is no name for a tar")
        raise ShardpipeError(describe("The values cannot be stored", fault.key, f"{fault.cause}."))
    rows = index.members[["sample", "offset", "size", "crc", "shape"]]
    members = {e: rows[index.members["field"] == i].tolist() for i, e in enumerate(index.fields)}
    return {"bytes": index.size, "shapes": index.shapes, "members": members}


def _part(record: Mapping[str, Any], place: str) -> Part:
    shard = record.get("shard", {"name": None, "bytes": 0, "shapes": [], "members": {}})
    ids, left_out = (np.array(record[name], np.uint64) for name in ("ids", "left_out"))
    shapes = list(map(tuple, shard["shapes"]))
    members = {e: np.array(rows, np.int64).reshape(-1, 5) for e, rows in shard["members"].items()}
    for rows in members.values():
        if rows.min() < 0 or rows[:, 0].max() >= len(ids) or rows[:, 4].max() >= len(shapes):
            raise ValueError("a number is out of range")
    columns = {}
    for name, values in record["columns"].items():
        if len(values) != len(ids):
            raise ValueError("a column has a wrong length")
        with suppress(Unfit):
            columns[name] = cells_of(name, values, lambda _: place)
    return Part(shard["name"], shard["bytes"], ids, left_out, dict(members), shapes, columns)
