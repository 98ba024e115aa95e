"""A stored manifest, with its tables memory-mapped. docs/reference/formats.md has its format."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.arrays import CHUNK, Flags, Ints, lazy_array
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.format import (
    ANNOTATION_RECORD,
    COCO_BOXES,
    YOLO_BOXES,
    layout_crc,
    read_extras,
    read_head,
)
from shardpipe.manifest.held import SIZE_BYTES, Held
from shardpipe.manifest.location import download, origin_of, relative, tables_path
from shardpipe.manifest.stretches import StretchTable
from shardpipe.storage.address import Address, Location, is_remote, parse_address
from shardpipe.storage.cache.eviction import Pin
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.memory import map_file
from shardpipe.storage.options import Signer
from shardpipe.storage.shard import Extent, Extents, Shard
from shardpipe.storage.stretches import MIN_RANGED_BYTES
from shardpipe.storage.tar import TAR_BLOCK

MAX_CHECKED_BYTES = 1 << 28  # of tables, on every opening; `shardpipe verify` checks any size

FIELD_ARRAYS = "offset", "size", "crc", "digest", "shard", "shape", "sample"
HELD_FIELD_ARRAYS = "shape", "sample"  # those of a field that has no member in a tar

_PLAIN_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")  # relative, and with nothing to normalise

# What the members with an extension are: {"kind": "mask"}, or {"kind": "boxes", "format": "yolo"}.
Roles = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class FieldTable:
    """All members with one extension, one to a row."""

    offset: Ints
    size: Ints
    crc: Ints
    digest: Ints | None = None  # None before format 3, and 0 for a member that dates from then
    sample: Ints | None = None  # ascending; None if every sample has this field
    shard: Ints | None = None  # None if every member is in its sample's shard
    shape: Ints | None = None  # None if no member has one
    held: Held | None = None  # the bytes of those with offset 0, which are in no tar
    all_held: bool = False  # then only `sample` and `shape` are stored beside that

    @classmethod
    def of_held(
        cls, held: Held, sample: Ints | None = None, shape: Ints | None = None
    ) -> "FieldTable":
        count = len(held.varying)
        zeros = np.broadcast_to(np.uint8(0), count)
        crc = lazy_array(count, lambda rows: held.checksums(rows)[:, 0])
        digest = lazy_array(count, lambda rows: held.checksums(rows)[:, 1])
        return cls(
            zeros, lazy_array(count, held.sizes), crc, digest, sample, zeros, shape, held, True
        )

    def arrays(self) -> dict[str, Ints]:
        """Those that are stored with one value for each member."""
        names = HELD_FIELD_ARRAYS if self.all_held else FIELD_ARRAYS
        return {name: own for name in names if (own := getattr(self, name)) is not None}

    def are_held(self, rows: Ints | slice) -> Flags:
        return np.asarray((self.offset[rows] == 0) & (self.held is not None))

    def rows(self, samples: Ints) -> Ints:
        """The row of each sample, or -1 where it lacks this field."""
        if self.sample is None:
            return samples
        # In the column's own type: any other would make NumPy convert the whole column.
        rows = np.searchsorted(self.sample, samples.astype(self.sample.dtype))
        return np.where(self.sample.take(rows, mode="clip") == samples, rows, -1)


class Manifest:
    """The index of some shards: each sample's key, and the extent and shape of each member.

    `origin` is its address if it is in a store, and `path` is then a copy in the cache. `pin` keeps
    a manifest that is in the cache from being evicted. `head` is its JSON, if not yet written.
    """

    def __init__(
        self,
        path: Location,
        signer: Signer | None = None,
        cache: Cache | None = None,
        origin: Address | None = None,
        pin: Pin | None = None,
        head: dict[str, Any] | None = None,
    ) -> None:
        self._signer, self._pin = signer or Signer(), pin
        self.origin = origin or origin_of(path)
        if self.origin and not origin:
            path, self._pin = download(self.origin, self._signer, cache or Cache())
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        try:
            self.head = dict(head) if head else read_head(self.path, str(self))
            self._map_tables(self.head)
            self._list_shards(self.head.pop("shards"))  # 100,000 entries would keep 30 MB
        except (TypeError, ValueError, OverflowError) as error:
            raise self._damaged(str(error)) from None
        if len(self._tables) <= MAX_CHECKED_BYTES:
            self.check_tables()

    def __reduce__(self) -> tuple[Any, ...]:
        crc = self.head["tables"]["crc32"]
        return _reopen, (self.path, crc, self._signer, self.origin, self._pin)

    def with_signer(self, signer: Signer) -> "Manifest":
        """The same manifest, with other secrets for its shards."""
        return _reopen(self.path, self.head["tables"]["crc32"], signer, self.origin, self._pin)

    def __str__(self) -> str:
        return str(self.origin or self.path)

    def __len__(self) -> int:
        return len(self._key_ends)

    @cached_property
    def roles(self) -> Roles:
        """What `pack` has recorded of its members, by extension."""
        roles: Roles = self.head.get("roles", {})
        if self.head["version"] < 3 and not self.origin:
            roles = _read_roles_beside(self.path)
        return {extension: role for extension, role in roles.items() if extension in self.fields}

    def whole_head(self, place: Path | Address) -> dict[str, Any]:
        """The JSON as it was on opening, for a manifest at `place`. The file may have changed."""
        shards = []
        for number, (url, size, unpacked_size, digest, _) in enumerate(self.shards):
            samples = int(self.shard_samples[number])
            entry = {"url": relative(url, place), "samples": samples, "bytes": size}
            if self._joined[number]:
                entry["joined"] = True
            if digest:
                entry["compression"] = self._compressions[number]
                entry |= {"unpacked_bytes": unpacked_size, "digest": digest}
            shards.append(entry)
        locate = self._locator()
        faults = [f | {"shard": relative(locate(f["shard"]), place)} for f in self.head["left_out"]]
        return self.head | {"left_out": faults, "shards": shards}

    def keys(self, samples: Ints) -> list[str]:
        starts, ends = self._key_ends[samples - 1], self._key_ends[samples]
        starts[samples == 0] = 0
        # One gather and one decoding for all, with a NUL after each, which no name in a tar holds.
        lengths = (ends - starts).astype(np.int64) + 1
        stops = lengths.cumsum()
        wanted = np.repeat(ends.astype(np.int64) + 1 - stops, lengths) + np.arange(lengths.sum())
        text = self._key_text.take(wanted, mode="clip")
        text[stops - 1] = 0
        return str(text.data, "utf-8", "surrogateescape").split("\0")[:-1]

    def key(self, sample: int) -> str:
        start = self._key_ends.item(sample - 1) if sample else 0
        text = self._key_text[start : self._key_ends.item(sample)]
        return str(text.data, "utf-8", "surrogateescape")

    def key_bytes(self, start: int, stop: int) -> tuple[NDArray[np.uint8], Ints]:
        """The keys of a stretch of samples, end to end, and where each ends."""
        first = int(self._key_ends[start - 1]) if start else 0
        ends = self._key_ends[start:stop].astype(np.int64)
        return self._key_text[first : ends[-1]], ends - first

    def key_chunks(self, wanted: Flags) -> Iterator[tuple[NDArray[np.uint8], Ints]]:
        """The keys of some samples, a chunk at a time: end to end, and the length of each."""
        for start in range(0, len(self), CHUNK):
            text, ends = self.key_bytes(start, start + CHUNK)
            lengths, stays = np.diff(ends, prepend=0), wanted[start : start + CHUNK]
            yield text[np.repeat(stays, lengths)], lengths[stays]

    def name_of(self, sample: int) -> str:
        """A sample's shard and key, for a message."""
        return printable(f'sample "{self.key(sample)}" of {self.shard_of(sample).url}')

    def shard_of(self, sample: int) -> Shard:
        return self.shards[self._shard_ends.searchsorted(sample, "right")]

    def shard_numbers(self, samples: Ints) -> Ints:
        return self._shard_ends.searchsorted(samples, "right")

    def extents(self, extension: str, samples: Ints) -> list[Extent | None]:
        """Where each sample's member is, if it has one."""
        extensions, extents = self.members((extension,), samples)
        pairs = zip(extensions, map(Extent, *extents), strict=True)
        return [None if found is None else extent for found, extent in pairs]

    def members(self, extensions: Sequence[str], samples: Ints) -> tuple[list[str | None], Extents]:
        """The first of some extensions that each sample has, or None, and where that member is."""
        # Rows: which extension (counted from 1, and 0 for none), shard, offset, size, CRC, digest.
        columns = np.zeros((6, len(samples)), np.int64)
        columns[1] = self.shard_numbers(samples)
        held: dict[int, bytes] = {}  # by the place among `samples`
        for number, extension in enumerate(extensions, 1):
            field = self.fields[extension]
            rows = field.rows(samples)
            whole = field.sample is None and number == 1
            where = slice(None) if whole else (rows >= 0) & (columns[0] == 0)
            rows, columns[0, where] = rows[where], number
            if field.held:
                own = field.are_held(rows)
                places = np.arange(len(samples))[where][own].tolist()
                held.update(zip(places, field.held.contents(rows[own]), strict=True))
            stored = field.shard, field.offset, field.size, field.crc, field.digest
            for i, column in enumerate(() if field.all_held else stored, 1):
                if column is not None:
                    columns[i, where] = column[rows]
        columns[2] *= TAR_BLOCK
        extents = Extents(self._shard_array[columns[1]].tolist(), *columns[2:].tolist())
        for place, data in held.items():
            extents.shards[place], extents.sizes[place] = Shard("", 0, held=data), len(data)
        return np.array([None, *extensions], object)[columns[0]].tolist(), extents

    def member(self, extensions: Sequence[str], sample: int) -> tuple[str, Extent] | None:
        """`members` for a single sample, in a fraction of the time that arrays would take."""
        for extension in extensions:
            field = self.fields[extension]
            row = sample if field.sample is None else field.rows(np.array([sample])).item()
            if row >= 0 and field.held and not field.offset.item(row):
                (data,) = field.held.contents(np.array([row]))
                return extension, Extent(Shard("", 0, held=data), 0, len(data), 0)
            if row >= 0:
                shard = (
                    self.shard_of(sample) if field.shard is None else self.shards[field.shard[row]]
                )
                offset, size = field.offset.item(row) * TAR_BLOCK, field.size.item(row)
                digest = 0 if field.digest is None else field.digest.item(row)
                return extension, Extent(shard, offset, size, field.crc.item(row), digest)
        return None

    def stretches_of(self, kept: Flags) -> Iterator[tuple[int, bytes]]:
        """Those of some samples' large members, by digest, for a manifest that takes them over."""
        for field in self.fields.values() if len(self.stretches.digest) else ():
            if field.digest is not None and not field.all_held:
                stays = kept if field.sample is None else kept[field.sample]
                yield from self.stretches.entries(
                    field.digest[stays & (field.size > MIN_RANGED_BYTES)]
                )

    def shape(self, number: int) -> tuple[int, ...]:
        return tuple(self.shape_sides[number, : self._shape_ranks[number]].tolist())

    def shape_table(self) -> Ints:
        """Each shape as its rank, then its sides: with zeros for padding, (3, 0) is not (3,)."""
        return np.column_stack([self._shape_ranks, self.shape_sides])

    def check_tables(self) -> None:
        if f"{crc32(self._tables):08x}" != self.head["tables"]["crc32"]:
            raise self._damaged("its tables fail their checksum")
        if not (self._in_range() and self.stretches.is_sound()):
            raise self._damaged("its tables hold numbers that are out of range")

    def _in_range(self) -> bool:
        """The checksums guard against damage, but not against a faulty writer."""
        limits = [(self._shape_ranks, self.shape_sides.shape[1] + 1), (self.shape_sides, 1 << 32)]
        limits.append((self._key_ends, self._key_bytes + 1))
        ascending = [self._key_ends]
        for field in self.fields.values():
            bounds = {"offset": 1 << 50, "size": 1 << 40, "crc": 1 << 32, "sample": len(self)}
            bounds |= {
                "shard": len(self.shards),
                "shape": len(self._shape_ranks),
                "digest": 1 << 63,
            }
            limits += [(column, bounds[name]) for name, column in field.arrays().items()]
            ascending += [] if field.sample is None else [field.sample]
        columns, counts, *_ = self.extras
        limits += [(counts.group_of, len(counts.rates))] if counts else []
        limits += [(c.values, len(c.labels) + 1) for c in columns.values() if c.labels]
        return all(int(column.max(initial=0)) < limit for column, limit in limits) and all(
            (column[:-1] <= column[1:]).all() for column in ascending
        )

    def _map_tables(self, head: Mapping[str, Any]) -> None:
        if layout_crc(head) != head["layout_crc32"]:
            raise self._damaged("its JSON fails its checksum")
        crc = _check_hex(head["tables"]["crc32"])
        if self.path.is_symlink() and not tables_path(self.path, crc).exists():
            self.path = self.path.resolve()
        path = tables_path(self.path, crc)
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != head["tables"]["bytes"]:
                    raise self._damaged(f"{path.name} is not as long as it was written")
                self._tables = map_file(file.fileno())
        except OSError as error:
            raise ShardpipeError(
                f"Cannot read {path}: {error.strerror}. It holds the tables of {self.path.name}: "
                "copy, move and rename the two together."
            ) from None

        def column(description: str, types: str = "uint") -> NDArray[Any]:
            match = re.fullmatch(rf"((?:{types})(?:8|16|32|64))\[(\d+)\] at (\d+)", description)
            if not match:
                raise ValueError(f"bad column {description!r}")
            dtype = np.dtype(match[1]).newbyteorder("<")
            return np.frombuffer(self._tables, dtype, int(match[2]), int(match[3]))

        self.extras = read_extras(head, lambda description: column(description, "u?int|float"))
        self.dataset, self.block = _check_hex(head["dataset"]), head["block"]
        self._key_ends = column(head["keys"]["end"])
        self._key_text = column(head["keys"]["text"]).view(np.uint8)
        self._key_bytes = len(self._key_text)
        self._shape_ranks = column(head["shapes"]["rank"])
        self.shape_sides = column(head["shapes"]["sides"]).reshape(len(self._shape_ranks), -1)
        self.fields = {
            extension: _field_of({name: column(own) for name, own in field.items()}, len(self))
            for extension, field in head["fields"].items()
        }
        stretches = head.get("stretches", {})
        self.stretches = StretchTable(**{name: column(own) for name, own in stretches.items()})
        if not self.fields or self.shape_sides.shape[1] < 2:
            raise ValueError("it has no fields, or no shapes")
        for extension, field in self.fields.items():
            lengths = set(map(len, (field.offset, *field.arrays().values())))
            if lengths != {len(self if field.sample is None else field.sample) or 1}:
                raise ValueError(f'the columns of "{extension}" have wrong lengths')

    def _list_shards(self, entries: list[Mapping[str, Any]]) -> None:
        self.shards = self._locate(entries)
        self._shard_array = np.fromiter(self.shards, object, len(self.shards))
        self.shard_samples = np.array([entry["samples"] for entry in entries], np.int64)
        self._joined = np.array([bool(entry.get("joined")) for entry in entries])
        self.shard_used = (self.shard_samples > 0) | self._joined
        self._compressions = [(name := e.get("compression")) and sys.intern(name) for e in entries]
        self.compressed_shards = sum(map(bool, self._compressions))
        self._shard_ends = np.cumsum(self.shard_samples)
        if not sum(self.shard_samples.tolist()) == self.head["samples"] == len(self):
            raise ValueError("the counts of samples do not add up")

    def _locator(self) -> Callable[[str], str]:
        """A function from a `url` in the JSON to where that shard is."""
        folder = str(self.path.parent)
        real = os.path.realpath(folder)  # ".." leads out of where the folder really is
        inside = "" if self.origin else os.path.join(os.path.normpath(folder), "")

        def locate(url: str) -> str:
            if inside and _PLAIN_PATH.fullmatch(url):  # as nearly all of a million shards are
                return inside + url
            if not url or "\0" in url:
                raise ValueError(f"a shard cannot be at {url!r}")
            if is_remote(url):
                return self._signer(parse_address(url))
            if self.origin and not os.path.isabs(url):
                return self._signer(self.origin.beside(url))
            return os.path.normpath(os.path.join(real if url.startswith("..") else folder, url))

        return locate

    def _locate(self, entries: list[Mapping[str, Any]]) -> list[Shard]:
        locate = self._locator()
        # New numbers: Python returns no memory that an object of the parsed JSON still lies in.
        pairs = ((entry["bytes"], entry.get("unpacked_bytes", 0)) for entry in entries)
        sizes = np.fromiter(pairs, (np.int64, 2)).T.tolist()
        return [
            Shard(locate(entry["url"]), size, unpacked_size, _check_hex(entry.get("digest", "")))
            for entry, size, unpacked_size in zip(entries, *sizes, strict=True)
        ]

    def _damaged(self, cause: str) -> ShardpipeError:
        return ShardpipeError(
            printable(f"The manifest {self} is damaged: {cause}. Run `shardpipe index` again.")
        )


def open_if_sound(place: Location, cache: Cache | None = None) -> Manifest | None:
    """None if there is no manifest there, or a damaged one."""
    with suppress(ShardpipeError):
        return Manifest(place, cache=cache)
    return None


def _field_of(arrays: dict[str, Any], samples: int) -> FieldTable:
    if "template" not in arrays:
        return FieldTable(**arrays)
    template, places, varying = (arrays.pop(n, None) for n in ("template", "places", "varying"))
    count = len(arrays["sample"]) if "sample" in arrays else samples
    held = Held(template.view(np.uint8), places, np.reshape(varying, (count, len(places))))
    if len(template) <= max(SIZE_BYTES, places.max(initial=0)):
        raise ValueError("a template is too short")
    if "offset" in arrays:
        return FieldTable(**arrays, held=held)
    return FieldTable.of_held(held, **arrays)


def _reopen(
    path: Path, crc: str, signer: Signer, origin: Address | None, pin: Pin | None = None
) -> Manifest:
    manifest = Manifest(path, signer, origin=origin, pin=pin)
    if manifest.head["tables"]["crc32"] != crc:
        raise ShardpipeError(f"{path} was replaced while in use. Make a new stream from it.")
    return manifest


def _read_roles_beside(manifest: Path) -> Roles:
    """Before format 3, `pack` kept them in a file of their own."""
    try:
        masks = json.loads(manifest.with_name(ANNOTATION_RECORD).read_bytes())["masks"]
        boxes = {YOLO_BOXES: "yolo", COCO_BOXES: "xywh"}
        return {extension: {"kind": "mask"} for extension in masks} | {
            extension: {"kind": "boxes", "format": form} for extension, form in boxes.items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError):
        record = printable(str(manifest.with_name(ANNOTATION_RECORD)))
        raise ShardpipeError(f"{record} is not as `pack` wrote it. Restore or remove it.") from None


def _check_hex(text: str) -> str:
    """Digests become file names, so a manifest must not be able to put a path in one."""
    if text and not re.fullmatch("[0-9a-f]*", text):
        raise ValueError(f"bad digest {text!r}")
    return text
