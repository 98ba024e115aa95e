"""Makes a shard's index from the bytes of its members, as they are read or as they are written."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.picture.common import Unsupported
from shardpipe.codecs.table import indexed_as, indexed_shape
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.indexing.member_columns import ColumnSource, values_in
from shardpipe.manifest.indexing.shard_scan import MEMBER, Fault, ScanOptions, ShardScan
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.shard import checksums
from shardpipe.storage.stretches import (
    LARGE_BYTES,
    MAX_LARGE_BYTES,
    MIN_RANGED_BYTES,
    Content,
    Stretches,
    measure_stretches,
)
from shardpipe.storage.tar import TAR_BLOCK

_LONG_SECONDS = 60

_Extent = tuple[int, int, int, int]  # offset, size, CRC-32 and digest


class Measured(NamedTuple):
    """Where a member's bytes are and what a probe found in them, or else its fault."""

    offset: int = 0
    size: int = 0
    crc: int = 0
    digest: int = 0
    shape: tuple[int, ...] = ()
    fault: str | None = None
    undecodable: str | None = None  # why, if it is sound all the same


class ShardIndexer:
    """Fills `result`: `measure` each member, `add` each sound sample, and `finish`."""

    def __init__(self, options: ScanOptions) -> None:
        self.result = ShardScan()
        self.probed_as = cache(partial(_probe_of, options))
        self._paths = cache(partial(_paths_in, options))
        self._video = options.video
        self._fields: dict[str, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        self._rows: list[tuple[int, ...]] = []

    def measure(self, offset: int, extension: str, data: bytes) -> Measured:
        """A member that is in memory whole."""
        size = len(data)
        if is_large(size):
            if cause := self.explain_size(size, extension):
                return Measured(fault=cause)
            parts = measure_stretches([data], size, indexed_as(extension).stretch_bytes)
            return self.measure_large(offset, size, [extension], data, *parts)[0]
        extent = offset, size, *checksums([data])
        if not self.probed_as(extension):
            return Measured(*extent)
        member = self._probe(extent, extension, data)
        if size > MIN_RANGED_BYTES and self._is_long_recording(extension, member.shape):
            with suppress(ValueError):
                _, outline = indexed_as(extension).outline(data)
                stretches, _ = measure_stretches([data], size)
                self.result.stretches[member.digest] = stretches._replace(outline=outline).dump()
        return member

    def measure_large(
        self,
        offset: int,
        size: int,
        extensions: list[str],
        data: Content,
        stretches: Stretches,
        digest: int,
    ) -> list[Measured]:
        """A member of any size, under each of some names. `data` is read only if one is probed."""
        extent = offset, size, int(stretches.crcs[-1]), digest
        found = [self._outline(extent, extension, data) for extension in extensions]
        if size > LARGE_BYTES:
            outline = max((outline for _, outline in found), key=len)
            known = self.result.stretches.get(digest, b"")
            stored = stretches._replace(outline=outline).dump()
            self.result.stretches[digest] = stored if outline or not known else known
        return [member for member, _ in found]

    def explain_size(self, size: int, extension: str) -> str | None:
        limit = MAX_LARGE_BYTES if self._is_outlined(extension) else MAX_MEMBER_BYTES
        return f"{size:,} bytes is past the limit of {limit:,}" if size > limit else None

    def add(self, key: str, members: Mapping[str, Measured]) -> None:
        fields, shapes, sample = self._fields, self._shapes, len(self.result.keys)
        self.result.keys.append(key)
        for extension, (offset, size, crc, digest, shape, _, why) in members.items():
            if why:
                self.result.undecodable.append(Fault(key, f".{extension}: {why}"))
            field = fields.setdefault(extension, len(fields))
            number = shapes.setdefault(shape if self.probed_as(extension) else (), len(shapes))
            self._rows.append((sample, field, 0, offset // TAR_BLOCK, size, crc, digest, number))

    def finish(self) -> ShardScan:
        result = self.result
        result.fields, result.shapes = list(self._fields), list(self._shapes)
        result.members = np.array(self._rows, MEMBER)
        used = set(result.members["digest"].tolist() if result.stretches else ())
        result.stretches = {d: own for d, own in result.stretches.items() if d in used}
        return result

    def _is_long_recording(self, extension: str, shape: tuple[int, ...]) -> bool:
        """However small one is, to list all its packets would cost more than a window of it."""
        is_recording = indexed_as(extension).has_sound and self._is_outlined(extension) and shape
        return bool(is_recording and shape[0] > _LONG_SECONDS * shape[1])

    def _is_outlined(self, extension: str) -> bool:
        is_plain = not (extension.endswith(".gz") or self._paths(extension))
        return is_plain and indexed_as(extension).has_outline

    def _outline(self, extent: _Extent, extension: str, data: Content) -> tuple[Measured, bytes]:
        if not self.probed_as(extension):
            return Measured(*extent), b""
        fits = len(data) <= MAX_MEMBER_BYTES
        if len(data) > LARGE_BYTES and self._is_outlined(extension):
            try:
                shape, outline = indexed_as(extension).outline(data)
            except (ValueError, ShardpipeError) as error:
                if not fits:  # any other is judged as a small member is
                    return Measured(fault=str(error)), b""
            else:
                if outline or fits:
                    return Measured(*extent, shape), outline
                return Measured(fault=_describe_unranged(len(data))), b""
        return self._probe(extent, extension, data[:]), b""

    def _probe(self, extent: _Extent, extension: str, data: bytes) -> Measured:
        if paths := self._paths(extension):
            for path, value in zip(paths, values_in(data, extension, paths), strict=True):
                found = self.result.values.setdefault(str(ColumnSource(extension, path)), [])
                found.append((extent[0], value))
            return Measured(*extent)
        try:
            return Measured(*extent, indexed_shape(extension, data, self._video))
        except Unsupported as error:
            return Measured(*extent, error.shape, undecodable=str(error))
        except ValueError as error:
            return Measured(*extent, fault=str(error))


def is_large(size: int) -> bool:
    """Whether a member goes to `measure_large`."""
    return size > LARGE_BYTES or size > MAX_MEMBER_BYTES


def _paths_in(options: ScanOptions, extension: str) -> list[str]:
    """Those of the columns that are taken from a member."""
    return [path for wanted, path in options.columns if wanted == extension]


def _probe_of(options: ScanOptions, extension: str) -> tuple[object, bool] | None:
    """How a member's shape or its columns are found, if it has any."""
    if _paths_in(options, extension):
        return extension, False
    codec = indexed_as(extension)
    return (codec, extension.endswith(".gz")) if codec.is_probed else None


def _describe_unranged(size: int) -> str:
    return (
        f"its layout cannot be read by range, and {size:,} bytes is past the limit of "
        f"{MAX_MEMBER_BYTES:,} for a member that is read whole (cut it up, or encode it anew)"
    )
