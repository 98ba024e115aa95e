"""Reads one shard from end to end, and groups its members into samples by key."""

import posixpath
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.picture.common import Unsupported
from shardpipe.codecs.table import indexed_as, indexed_shape
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.indexing.large import take_member
from shardpipe.manifest.indexing.member_columns import ColumnSource, values_in
from shardpipe.manifest.indexing.shard_scan import MEMBER, Fault, ScanOptions, ShardScan
from shardpipe.storage.compression import MAX_MEMBER_BYTES, STREAM_ERRORS, decompress_shard
from shardpipe.storage.sequential import open_sequential
from shardpipe.storage.shard import checksums
from shardpipe.storage.stretches import (
    LARGE_BYTES,
    MAX_LARGE_BYTES,
    MIN_RANGED_BYTES,
    Content,
    measure_stretches,
)
from shardpipe.storage.tar import TAR_BLOCK, TarEntry, TarError, TarWalk, split_name, why_ignored

_MAX_LINK_DEPTH = 8
_LONG_SECONDS = 60

_Extent = tuple[int, int, int, int]  # offset, size, CRC-32 and digest


def scan(url: str, options: ScanOptions) -> ShardScan:
    """The sound samples of a shard, and every fault found on the way."""
    return _Scan(url, options).run()


class _Content(NamedTuple):
    """Where an entry's bytes are and what a probe found in them, or else its fault."""

    offset: int = 0
    size: int = 0
    crc: int = 0
    digest: int = 0
    shape: tuple[int, ...] = ()
    fault: str | None = None
    undecodable: str | None = None  # why, if it is sound all the same


class _Scan:
    """A scan under way: the entries met so far, and the result that is made from them."""

    def __init__(self, url: str, options: ScanOptions) -> None:
        self._url = url
        self._options = options
        self._result = ShardScan()
        self._entries: list[TarEntry] = []
        self._names: list[tuple[str, str] | None] = []  # (key, extension), or None if ignored
        self._contents: dict[int, _Content] = {}  # by entry number, once known
        self._paths = cache(partial(_paths_in, options))
        self._probed_as = cache(partial(_probe_of, options))

    def run(self) -> ShardScan:
        broken = self._attempt(self._read_entries)
        unprobed = self._follow_links()
        if unprobed and not broken:
            broken = self._attempt(lambda: self._probe_again(unprobed))
        samples = self._group()
        if broken:
            samples = self._salvage(samples)
            if keys := [name[0] for name in self._names if name]:
                broken += (
                    f' (last sample reached: "{keys[-1]}"; surely whole: {len(samples):,} of the '
                    f"{len(set(keys)):,} so far)"
                )
            self._result.faults.append(Fault(None, broken))
        self._tabulate(samples)
        return self._result

    def _attempt(self, read: Callable[[], None]) -> str | None:
        """Why a pass over the shard broke off, if it did."""
        try:
            read()
        except FileNotFoundError:
            return "no such file"
        except TarError as error:
            return str(error)
        except EOFError:
            return f"the {self._result.compression} stream is cut short"
        except STREAM_ERRORS as error:
            return f"cannot be read: {getattr(error, 'strerror', None) or error}"
        return None

    @contextmanager
    def _walk(self) -> Iterator[TarWalk]:
        with open_sequential(self._url) as (file, size, version):
            self._result.size, self._result.version = size, version
            stream, self._result.compression = decompress_shard(file)
            yield TarWalk(stream, seekable=stream is file and file.seekable(), name=self._url)

    def _read_entries(self) -> None:
        spellings: dict[str, str] = {}  # "./a.jpg" and an appended "a.txt" are one sample
        with self._walk() as tar:
            for entry in tar:
                if entry.kind == "folder":
                    continue
                name, extension = None, ""
                if why := "special entries" if entry.kind == "special" else why_ignored(entry.name):
                    count, first = self._result.ignored.get(why, (0, entry.name))
                    self._result.ignored[why] = count + 1, first
                else:
                    key, extension = split_name(entry.name, self._options.split)
                    name = spellings.setdefault(key.removeprefix("./"), key), extension
                self._entries.append(entry)
                self._names.append(name)
                if self._result.compression and (cause := self._explain_size(entry, extension)):
                    # To get past it, all of it would have to be unpacked.
                    raise TarError(f'"{entry.name}": {cause}')
                if entry.kind in ("file", "sparse"):  # ignored ones too: a link may lead to them
                    self._contents[len(self._names) - 1] = self._read(tar, entry, extension)
            self._result.unpacked_size = tar.position

    def _follow_links(self) -> dict[int, list[int]]:
        """Give each link its target's bytes.

        Returns, by their target's offset, the links whose own name calls for another probe.
        """
        links = [
            number
            for number, entry in enumerate(self._entries)
            if entry.kind in ("hardlink", "symlink") and self._names[number]
        ]
        numbers: dict[str, list[int]] = {}
        for number, entry in enumerate(self._entries if links else ()):
            numbers.setdefault(_normalize(entry.name), []).append(number)
        unprobed: dict[int, list[int]] = {}
        for link in links:
            target = self._target(link, numbers)
            if target is None:
                self._contents[link] = _Content(
                    fault=f'links to "{self._entries[link].target}", which is no file in this tar '
                    "(tar -h stores the file instead)"
                )
                continue
            content = self._contents[target]
            probes = None, self._probed_as(self._extension(target))
            was_read = bool(content.offset)
            if self._probed_as(self._extension(link)) in probes or not was_read:
                self._contents[link] = content
            else:
                unprobed.setdefault(content.offset, []).append(link)
        return unprobed

    def _probe_again(self, links: dict[int, list[int]]) -> None:
        """A second pass: rare enough to be worth no memory in the first."""
        with self._walk() as tar:
            for entry in tar:
                if entry.offset in links and entry.kind == "file":
                    own = links.pop(entry.offset)
                    contents = self._probe_as(tar, entry, list(map(self._extension, own)))
                    self._contents.update(zip(own, contents, strict=True))
        if links:
            raise TarError("the tar changed while it was read")

    def _target(self, number: int, numbers: dict[str, list[int]]) -> int | None:
        for _ in range(_MAX_LINK_DEPTH):
            entry = self._entries[number]
            folder = posixpath.dirname(entry.name) if entry.kind == "symlink" else ""
            found = numbers.get(_normalize(posixpath.join(folder, entry.target)), [])
            # As on extraction: a hard link is to what has the name so far, a symbolic one at last.
            count = bisect_left(found, number) if entry.kind == "hardlink" else len(found)
            if not count:
                break
            number = found[count - 1]
            if self._entries[number].kind not in ("hardlink", "symlink"):
                return number if number in self._contents else None
        return None

    def _extension(self, number: int) -> str:
        name = self._names[number]
        return name[1] if name else ""

    def _group(self) -> dict[str, dict[str, _Content]]:
        """Samples in order of their first member, without those that have a fault."""
        samples: dict[str, dict[str, _Content]] = {}
        for number, name in enumerate(self._names):
            if name is None or number not in self._contents:
                continue
            (key, extension), content = name, self._contents[number]
            members = samples.setdefault(key, {})
            fault = "appears twice in the tar" if extension in members else content.fault
            if fault:
                self._result.faults.append(Fault(key, f".{extension}: {fault}"))
            members[extension] = content
        faulty = {fault.key for fault in self._result.faults}
        return {key: members for key, members in samples.items() if key not in faulty}

    def _salvage(self, samples: dict[str, dict[str, _Content]]) -> dict[str, dict[str, _Content]]:
        """The samples before a break that are surely whole: no member can lie beyond it."""
        runs = [(key, len(list(run))) for key, run in groupby(n[0] for n in self._names if n)]
        most = max((length for _, length in runs), default=0)
        neighbours = most > 1 and len(runs) == len(dict(runs))
        if not neighbours or self._result.compression:  # a broken stream cannot be unpacked to read
            return {}
        return {key: samples[key] for key, _ in runs[:-1] if len(samples.get(key, ())) == most}

    def _tabulate(self, samples: dict[str, dict[str, _Content]]) -> None:
        fields: dict[str, int] = {}
        shapes: dict[tuple[int, ...], int] = {}
        rows = []
        for sample, (key, members) in enumerate(samples.items()):
            for extension, (offset, size, crc, digest, shape, _, why) in members.items():
                if why:
                    self._result.undecodable.append(Fault(key, f".{extension}: {why}"))
                field = fields.setdefault(extension, len(fields))
                shape_number = shapes.setdefault(
                    shape if self._probed_as(extension) else (), len(shapes)
                )
                block = offset // TAR_BLOCK
                rows.append((sample, field, 0, block, size, crc, digest, shape_number))
        result = self._result
        result.keys, result.fields, result.shapes = list(samples), list(fields), list(shapes)
        result.members = np.array(rows, MEMBER)
        used = set(result.members["digest"].tolist() if result.stretches else ())
        result.stretches = {d: own for d, own in result.stretches.items() if d in used}

    def _read(self, tar: TarWalk, entry: TarEntry, extension: str) -> _Content:
        if entry.kind == "sparse":
            return _Content(fault="is stored as a sparse file (repack without that option)")
        if entry.size > min(LARGE_BYTES, MAX_MEMBER_BYTES):
            return self._probe_as(tar, entry, [extension])[0]
        if not self._probed_as(extension):
            return _Content(entry.offset, entry.size, *checksums(tar.chunks(entry.size)))
        data = tar.read(entry.size)
        content = self._probe((entry.offset, entry.size, *checksums([data])), extension, data)
        if entry.size > MIN_RANGED_BYTES and self._is_long_recording(extension, content.shape):
            with suppress(ValueError):
                _, outline = indexed_as(extension).outline(data)
                stretches, _ = measure_stretches([data], len(data))
                self._result.stretches[content.digest] = stretches._replace(outline=outline).dump()
        return content

    def _is_long_recording(self, extension: str, shape: tuple[int, ...]) -> bool:
        """However small one is, to list all its packets would cost more than a window of it."""
        is_recording = indexed_as(extension).has_sound and self._is_outlined(extension) and shape
        return bool(is_recording and shape[0] > _LONG_SECONDS * shape[1])

    def _explain_size(self, entry: TarEntry, extension: str) -> str | None:
        limit = MAX_LARGE_BYTES if self._is_outlined(extension) else MAX_MEMBER_BYTES
        return (
            f"{entry.size:,} bytes is past the limit of {limit:,}" if entry.size > limit else None
        )

    def _is_outlined(self, extension: str) -> bool:
        is_plain = not (extension.endswith(".gz") or self._paths(extension))
        return is_plain and indexed_as(extension).has_outline

    def _probe_as(self, tar: TarWalk, entry: TarEntry, extensions: list[str]) -> list[_Content]:
        """An entry of any size, under each of some names."""
        causes = [self._explain_size(entry, extension) for extension in extensions]
        if cause := next(filter(None, causes), None):
            return [_Content(fault=cause)] * len(extensions)
        size = min(indexed_as(extension).stretch_bytes for extension in extensions)
        is_needed = any(map(self._probed_as, extensions))
        with take_member(tar, entry, size, is_needed) as (data, stretches, digest):
            extent = entry.offset, entry.size, int(stretches.crcs[-1]), digest
            found = [self._outline(extent, extension, data) for extension in extensions]
        if entry.size > LARGE_BYTES:
            outline = max((outline for _, outline in found), key=len)
            known = self._result.stretches.get(digest, b"")
            stored = stretches._replace(outline=outline).dump()
            self._result.stretches[digest] = stored if outline or not known else known
        return [content for content, _ in found]

    def _outline(self, extent: _Extent, extension: str, data: Content) -> tuple[_Content, bytes]:
        if not self._probed_as(extension):
            return _Content(*extent), b""
        fits = len(data) <= MAX_MEMBER_BYTES
        if len(data) > LARGE_BYTES and self._is_outlined(extension):
            try:
                shape, outline = indexed_as(extension).outline(data)
            except (ValueError, ShardpipeError) as error:
                if not fits:  # any other is judged as a small member is
                    return _Content(fault=str(error)), b""
            else:
                if outline or fits:
                    return _Content(*extent, shape), outline
                return _Content(fault=_describe_unranged(len(data))), b""
        return self._probe(extent, extension, data[:]), b""

    def _probe(self, extent: _Extent, extension: str, data: bytes) -> _Content:
        if paths := self._paths(extension):
            for path, value in zip(paths, values_in(data, extension, paths), strict=True):
                found = self._result.values.setdefault(str(ColumnSource(extension, path)), [])
                found.append((extent[0], value))
            return _Content(*extent)
        try:
            return _Content(*extent, indexed_shape(extension, data, self._options.video))
        except Unsupported as error:
            return _Content(*extent, error.shape, undecodable=str(error))
        except ValueError as error:
            return _Content(*extent, fault=str(error))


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


def _normalize(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
