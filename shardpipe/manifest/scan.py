"""Reads one shard from end to end, and groups its members into samples by key."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from shardpipe.manifest.names import Split, kind_of, split_name, why_ignored
from shardpipe.manifest.part import MEMBER, Fault, Part
from shardpipe.manifest.probe import MAX_MEMBER_BYTES, shape_of
from shardpipe.manifest.tar import BLOCK, Entry, TarError, TarWalk
from shardpipe.storage.compression import STREAM_ERRORS, unpacking
from shardpipe.storage.whole import open_whole

MAX_LINK_DEPTH = 8


class _Content(NamedTuple):
    offset: int = 0
    size: int = 0
    crc: int = 0
    shape: tuple[int, ...] = ()
    fault: str | None = None


def scan(url: str, split: Split) -> Part:
    """The sound samples of a shard, and every fault found on the way."""
    return _Scan(url, split).run()


class _Scan:
    def __init__(self, url: str, split: Split) -> None:
        self._url = url
        self._split = split
        self._part = Part()
        self._entries: list[Entry] = []
        self._names: list[tuple[str, str] | None] = []  # (key, extension), or None if ignored
        self._contents: dict[int, _Content] = {}  # by entry number, once known

    def run(self) -> Part:
        broken = None
        try:
            self._read_entries()
            self._follow_links()
        except FileNotFoundError:
            broken = "no such file"
        except TarError as error:
            broken = str(error)
        except EOFError:
            broken = f"the {self._part.compression} stream is cut short"
        except STREAM_ERRORS as error:
            broken = f"cannot be read: {getattr(error, 'strerror', None) or error}"
        samples = self._group()
        if broken:
            samples = self._salvage(samples)
            last = next((name for name in reversed(self._names) if name), None)
            where = f' (last sample reached: "{last[0]}")' if last else ""
            self._part.faults.append(Fault(None, broken + where))
        self._tabulate(samples)
        return self._part

    @contextmanager
    def _walk(self) -> Iterator[TarWalk]:
        with open_whole(self._url) as (file, size, version):
            self._part.size, self._part.version = size, version
            stream, self._part.compression = unpacking(file)
            yield TarWalk(stream)

    def _read_entries(self) -> None:
        with self._walk() as tar:
            for entry in tar:
                if entry.kind == "folder":
                    continue
                why = "devices and pipes" if entry.kind == "special" else why_ignored(entry.name)
                if why:
                    count, first = self._part.ignored.get(why, (0, entry.name))
                    self._part.ignored[why] = count + 1, first
                name = None if why else split_name(entry.name, self._split)
                self._entries.append(entry)
                self._names.append(name)
                if entry.kind in ("file", "sparse"):  # ignored ones too: a link may lead to them
                    self._contents[len(self._names) - 1] = _read(
                        tar, entry, name[1] if name else ""
                    )
            self._part.unpacked_size = tar.position

    def _follow_links(self) -> None:
        """Give each link its target's bytes, probed for what the link's own name says they are."""
        links = [i for i, name in enumerate(self._names) if name and i not in self._contents]
        if not links:
            return
        numbers = {_normal(entry.name): i for i, entry in enumerate(self._entries)}
        unprobed: dict[int, list[int]] = {}  # links, by their target's offset
        for link in links:
            target = self._target(link, numbers)
            if target is None:
                cause = f'links to "{self._entries[link].target}", which is no file in this tar'
                self._contents[link] = _Content(fault=cause)
                continue
            content = self._contents[target]
            if _probed_as(self._extension(link)) in (None, _probed_as(self._extension(target))):
                self._contents[link] = content
            else:
                unprobed.setdefault(self._entries[target].offset, []).append(link)
        while unprobed:  # rare enough to be worth no memory in the first pass
            with self._walk() as tar:
                for entry in tar:
                    if entry.offset in unprobed:
                        link = unprobed[entry.offset].pop()
                        self._contents[link] = _read(tar, entry, self._extension(link))
            unprobed = {offset: links for offset, links in unprobed.items() if links}

    def _target(self, number: int, numbers: dict[str, int]) -> int | None:
        for _ in range(MAX_LINK_DEPTH):
            entry = self._entries[number]
            if entry.kind in ("file", "sparse"):
                return number
            folder = posixpath.dirname(entry.name) if entry.kind == "symlink" else ""
            number = numbers.get(_normal(posixpath.join(folder, entry.target)), number)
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
                self._part.faults.append(Fault(key, f".{extension}: {fault}"))
            members[extension] = content
        faulty = {fault.key for fault in self._part.faults}
        return {key: members for key, members in samples.items() if key not in faulty}

    def _salvage(self, samples: dict[str, dict[str, _Content]]) -> dict[str, dict[str, _Content]]:
        """The samples before a break that are surely whole: no member can lie beyond it."""
        runs = [key for key, _ in groupby(name[0] for name in self._names if name)]
        most = max(map(len, samples.values()), default=0)
        neighbours = most > 1 and len(runs) == len(set(runs))
        if not neighbours or self._part.compression:  # a broken stream cannot be unpacked to read
            return {}
        return {key: samples[key] for key in runs[:-1] if len(samples.get(key, ())) == most}

    def _tabulate(self, samples: dict[str, dict[str, _Content]]) -> None:
        fields: dict[str, int] = {}
        shapes: dict[tuple[int, ...], int] = {}
        rows = [
            (
                *(sample, fields.setdefault(extension, len(fields)), 0, offset // BLOCK, size, crc),
                shapes.setdefault(shape if _probed_as(extension) else (), len(shapes)),
            )
            for sample, members in enumerate(samples.values())
            for extension, (offset, size, crc, shape, _) in members.items()
        ]
        part = self._part
        part.keys, part.fields, part.shapes = list(samples), list(fields), list(shapes)
        part.members = np.array(rows, MEMBER)


def _read(tar: TarWalk, entry: Entry, extension: str) -> _Content:
    if entry.kind == "sparse":
        return _Content(fault="is stored as a sparse file (repack without that option)")
    if entry.size > MAX_MEMBER_BYTES:
        return _Content(fault=f"{entry.size:,} bytes is past the limit of {MAX_MEMBER_BYTES:,}")
    if not _probed_as(extension):
        crc = 0
        for chunk in tar.chunks(entry.size):
            crc = crc32(chunk, crc)
        return _Content(entry.offset, entry.size, crc)
    data = tar.read(entry.size)
    try:
        return _Content(entry.offset, entry.size, crc32(data), shape_of(extension, data))
    except ValueError as error:
        return _Content(entry.offset, entry.size, crc32(data), fault=str(error))


def _probed_as(extension: str) -> tuple[str, bool] | None:
    """How a member's shape is found, if it has one."""
    kind = kind_of(extension)
    return (kind, extension.endswith(".gz")) if kind in ("picture", "array") else None


def _normal(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
