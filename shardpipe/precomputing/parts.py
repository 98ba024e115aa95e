"""A part is a shard and its record, which says whose values it holds and where.

Single numbers are in the record itself, and a part with no other value has no shard.

The record is stored first, and counts once its shard is there, whole. So whenever a rank is killed,
the output holds what is done, and nothing else.
docs/reference/formats.md has the format.
"""

import json
import time
import uuid
from collections.abc import Container, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Flags, Ints
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.manifest.columns import Cells, UnstorableValue, cells_of
from shardpipe.manifest.format import RECORD_FORMAT, RECORDS
from shardpipe.manifest.held import Held, sizes_in
from shardpipe.precomputing.function import Identity
from shardpipe.precomputing.numbers import (
    hold,
    is_number,
    pack_rows,
    read_numbers,
    unpack_hashes,
    unpack_rows,
)
from shardpipe.precomputing.task import Computation
from shardpipe.precomputing.values import Computed, check_names, extensions_of
from shardpipe.selection.catalog import SIZES
from shardpipe.storage.tar import TAR_BLOCK
from shardpipe.storage.tar_writer import replace_dots
from shardpipe.waiting import ThreadPool
from shardpipe.writing.output import OutputFolder
from shardpipe.writing.shards import BUFFER_BYTES, ShardWriter

VERSION = 2
_READS_AT_ONCE = 16  # of records
SHARD_BYTES = 256_000_000  # held in memory until they are stored
SHARD_SECONDS = 45.0  # which leaves time to store a shard within a minute of its first sample
MEMBER_FACTS = ("offset", "size", "crc", "shape", "digest")


class Part(NamedTuple):
    """A record, as it is read back. Samples go by their numbers in the task, or -1."""

    tar: str | None  # None if it stored no sample, or only single numbers
    size: int
    numbers: Ints
    left_out: dict[int, str]  # the cause of each
    members: dict[str, Ints]  # by extension, a row for each: sample, then MEMBER_FACTS
    held: dict[str, Held]  # the bytes of those that are in the record, whose offset is 0
    shapes: list[tuple[int, ...]]
    columns: dict[str, Cells]
    function: Identity | None  # format 1 has none of these last four
    job: str | None
    attempt: int
    rank: int


class Parts:
    """Those in the output, as far as this rank has looked. `names` are those of their values.

    Attempts are counted by the manifests that they end in. Each tries again what was left out.
    """

    def __init__(self, output: OutputFolder, task: Computation, attempt: int) -> None:
        self._output, self._task, self.attempt = output, task, attempt
        self.read: dict[str, Part] = {}  # by the record's name
        self.stored: list[Part] = []  # those with samples, unless their tar is gone or cut
        self.cut: list[str] = []  # tars that are there, with another size than their record says
        self.names: list[str] = []

    def refresh(self, files: set[str]) -> None:
        records = sorted(n for n in files if n.startswith(f"{RECORDS}/") and n.endswith(".json"))
        records = [name for name in records if "/." not in name]  # such as macOS's ._x.json
        new = [name for name in records if name not in self.read]
        with ThreadPool(_READS_AT_ONCE, "records") as threads:
            for start in range(0, len(new), 8 * _READS_AT_ONCE):  # not all their text at once
                some = new[start : start + 8 * _READS_AT_ONCE]
                for name, text in zip(some, threads.map(self._output.read, some), strict=True):
                    self.read[name] = self._parse(name, text)
        parts = [self.read[name] for name in records]
        written = {part.tar: part.size for part in parts if part.tar and part.tar in files}
        sizes = self._output.sizes(written)
        self.cut = [tar for tar in written if sizes[tar] != written[tar]]
        self.stored = [
            part for part in parts if (sizes.get(part.tar) == part.size if part.tar else part.held)
        ]

    def has_values(self) -> Flags:
        """For each sample of the task."""
        flags = np.zeros(len(self._task.ids), np.bool_)
        for part in self.stored:
            flags[part.numbers[part.numbers >= 0]] = True
        return flags

    def of_attempt(self) -> list[Part]:
        return [part for part in self.read.values() if part.attempt == self.attempt]

    def left_out(self) -> dict[int, str]:
        """The samples that this attempt has left out, with the causes."""
        return {n: cause for part in self.of_attempt() for n, cause in part.left_out.items()}

    def done(self) -> Flags:
        flags = self.has_values()
        flags[list(self.left_out())] = True
        return flags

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

    def _parse(self, name: str, text: bytes) -> Part:
        place = printable(self._output.location(name))
        try:
            record = json.loads(text)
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
            return _parse_record(record, place, self._task)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ShardpipeError(
                f"The record {place} is damaged. Remove it and any tar of the same name, and "
                "those samples are computed again."
            ) from error


class PartWriter:
    """Collects one rank's samples, and stores them a part at a time."""

    def __init__(
        self, output: OutputFolder, task: Computation, parts: Parts, job: str, rank: int
    ) -> None:
        self._output, self._task, self._parts = output, task, parts
        self._author = {"job": job, "attempt": parts.attempt, "rank": rank}
        self._samples: dict[str, Computed] = {}  # by their keys in the tar
        self._left_out: dict[int, str] = {}
        self._bytes, self._since = 0, time.monotonic()

    def add(self, sample: Computed) -> None:
        if sample.cause:
            self._left_out[sample.number] = sample.cause
            return
        key = replace_dots(sample.key.removeprefix("./"))
        if key in self._samples:  # keys may repeat from shard to shard, but never within one
            self.flush()
        self._samples[key] = sample
        self._bytes += sum(len(data) + TAR_BLOCK for data in sample.members.values())

    def flush_if_due(self, batch_seconds: float) -> None:
        """After each batch. The next is taken to last as long as this one."""
        seconds = time.monotonic() - self._since + batch_seconds
        if self._bytes >= SHARD_BYTES or seconds >= SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        samples = dict(sorted(self._samples.items(), key=lambda pair: pair[1].number))
        left_out, self._samples, self._left_out, self._bytes = self._left_out, {}, {}, 0
        if samples or left_out:
            self._store(samples, left_out)
        self._since = time.monotonic()

    def report_in(self) -> None:
        """A record with no sample, from a rank that has nothing to do."""
        self._store({}, {})

    def _store(self, samples: Mapping[str, Computed], left_out: Mapping[int, str]) -> None:
        numbers, ids = [sample.number for sample in samples.values()], self._task.ids
        stem = f"{[*numbers, *left_out, 0][0]:010}-{uuid.uuid4().hex[:8]}"
        name, tar = f"{RECORDS}/{stem}.json", f"{stem}.tar"
        names, every = self._parts.names, list(samples.values())
        held_names = [name for name in names if is_number(name, every)]
        needs_tar = bool(samples) and held_names != names
        held = hold(every, held_names, with_sizes=bool(samples) and not needs_tar)
        record = {
            "format": RECORD_FORMAT,
            "version": VERSION,
            "settings": self._task.settings,
            "buckets": self._task.buckets,
            "function": self._task.function._asdict(),
            **self._author,
            "values": names,
            "ids": pack_rows(ids[numbers]),
            "left_out": pack_rows(ids[list(left_out)]),
            "causes": list(left_out.values()),
            "digests": pack_rows(self._task.digests[[*numbers, *left_out]]),
            "columns": {
                value: [sample.cells[value] for sample in every]
                for value in names
                if value not in held_names and all(value in sample.cells for sample in every)
            },
            "held": held,
        }
        with ExitStack() as stack:
            drafts = {name: stack.enter_context(self._output.draft(name))}
            if needs_tar:
                drafts[tar] = stack.enter_context(self._output.draft(tar))
                record["shard"] = {"name": tar, **_write_tar(drafts[tar], samples, held)}
            drafts[name].write_text(json.dumps(record, separators=(",", ":")))
            self._output.put(drafts)


def _write_tar(path: Path, samples: Mapping[str, Computed], but: Container[str]) -> dict[str, Any]:
    """Returns its index, as a record keeps it."""
    with path.open("wb", BUFFER_BYTES) as file:
        shard = ShardWriter(file)
        for key, sample in samples.items():
            try:
                shard.add(key, {e: data for e, data in sample.members.items() if e not in but})
            except ValueError as error:
                raise ShardpipeError(
                    describe("The values cannot be stored", key, f"{error}.")
                ) from None
        index = shard.finish()
    rows = index.members[["sample", *MEMBER_FACTS]]
    members = {e: rows[index.members["field"] == i].tolist() for i, e in enumerate(index.fields)}
    return {"bytes": index.size, "shapes": index.shapes, "members": members}


def _number_of(shape: tuple[int, ...], shapes: list[tuple[int, ...]]) -> int:
    """It is added if it is new."""
    if shape not in shapes:
        shapes.append(shape)
    return shapes.index(shape)


def _parse_record(record: Mapping[str, Any], place: str, task: Computation) -> Part:
    shard = record.get("shard", {"name": None, "bytes": 0, "shapes": [], "members": {}})
    shapes = list(map(tuple, shard["shapes"]))
    if record["version"] > 1:
        ids, left_out, digests = (unpack_hashes(record[n]) for n in ("ids", "left_out", "digests"))
    else:
        ids, left_out = (np.array(record[name], np.uint64) for name in ("ids", "left_out"))
        digests = None
    numbers = task.find(np.concatenate([ids, left_out]), digests)
    causes = zip(numbers[len(ids) :].tolist(), record.get("causes", ()), strict=False)
    members = {}
    for extension, listed in shard["members"].items():
        table = np.array(listed, np.int64).reshape(len(listed), -1)
        if table.shape[1] != (5 if digests is None else 6):
            raise ValueError("a row has a wrong length")
        members[extension] = np.pad(table, [(0, 0), (0, 1 + len(MEMBER_FACTS) - table.shape[1])])
    for rows in members.values():
        if rows.min() < 0 or rows[:, 0].max() >= len(ids) or rows[:, 4].max() >= len(shapes):
            raise ValueError("a number is out of range")
    held, listed_columns, columns = {}, dict(record["columns"]), {}
    value_in = {extensions_of(name)[0]: name for name in record["values"]}
    for extension, text in record.get("held", {}).items():
        padded = unpack_rows(text, len(ids))
        samples, shape = np.flatnonzero(sizes_in(padded)), np.zeros(len(ids), np.int64)
        if extension == SIZES:
            shape[:] = _number_of((), shapes)
        else:
            values = np.full(len(ids), None, object)
            for alike, own_shape, own_values in read_numbers(padded):
                shape[alike], values[alike] = _number_of(own_shape, shapes), own_values
            listed_columns[value_in[extension]] = values.tolist()
        own = held[extension] = Held.of(padded[samples])
        crc, digest = own.checksums(slice(None)).T
        facts = samples, np.zeros_like(samples), own.sizes(slice(None)), crc, shape[samples], digest
        members[extension] = np.stack(facts, axis=1, dtype=np.int64, casting="unsafe")
    for name, values in listed_columns.items():
        if len(values) != len(ids):
            raise ValueError("a column has a wrong length")
        with suppress(UnstorableValue):
            columns[name] = cells_of(name, values, lambda _: place)
    return Part(
        shard["name"],
        shard["bytes"],
        numbers[: len(ids)],
        {number: cause for number, cause in causes if number >= 0},
        dict(members),
        held,
        shapes,
        columns,
        Identity(**record["function"]) if "function" in record else None,
        record.get("job"),
        record.get("attempt", 0),
        record.get("rank", 0),
    )
