"""Reads one shard from end to end, and groups its members into samples by key."""

import posixpath
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby

from shardpipe.codecs.table import indexed_as
from shardpipe.manifest.indexing.large import take_member
from shardpipe.manifest.indexing.members import Measured, ShardIndexer, is_large
from shardpipe.manifest.indexing.shard_scan import Fault, ScanOptions, ShardScan
from shardpipe.storage.compression import STREAM_ERRORS, decompress_shard
from shardpipe.storage.sequential import open_sequential
from shardpipe.storage.tar import TarEntry, TarError, TarWalk, split_name, why_ignored

_MAX_LINK_DEPTH = 8


def scan(url: str, options: ScanOptions) -> ShardScan:
    """The sound samples of a shard, and every fault found on the way."""
    return _Scan(url, options).run()


class _Scan:
    """A scan under way: the entries met so far, and the result that is made from them."""

    def __init__(self, url: str, options: ScanOptions) -> None:
        self._url = url
        self._options = options
        self._indexer = ShardIndexer(options)
        self._result, self._probed_as = self._indexer.result, self._indexer.probed_as
        self._entries: list[TarEntry] = []
        self._names: list[tuple[str, str] | None] = []  # (key, extension), or None if ignored
        self._contents: dict[int, Measured] = {}  # by entry number, once known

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
        for key, members in samples.items():
            self._indexer.add(key, members)
        return self._indexer.finish()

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
                self._contents[link] = Measured(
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

    def _group(self) -> dict[str, dict[str, Measured]]:
        """Samples in order of their first member, without those that have a fault."""
        samples: dict[str, dict[str, Measured]] = {}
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

    def _salvage(self, samples: dict[str, dict[str, Measured]]) -> dict[str, dict[str, Measured]]:
        """The samples before a break that are surely whole: no member can lie beyond it."""
        runs = [(key, len(list(run))) for key, run in groupby(n[0] for n in self._names if n)]
        most = max((length for _, length in runs), default=0)
        neighbours = most > 1 and len(runs) == len(dict(runs))
        if not neighbours or self._result.compression:  # a broken stream cannot be unpacked to read
            return {}
        return {key: samples[key] for key, _ in runs[:-1] if len(samples.get(key, ())) == most}

    def _read(self, tar: TarWalk, entry: TarEntry, extension: str) -> Measured:
        if entry.kind == "sparse":
            return Measured(fault="is stored as a sparse file (repack without that option)")
        if is_large(entry.size):
            return self._probe_as(tar, entry, [extension])[0]
        return self._indexer.measure(entry.offset, extension, tar.read(entry.size))

    def _explain_size(self, entry: TarEntry, extension: str) -> str | None:
        return self._indexer.explain_size(entry.size, extension)

    def _probe_as(self, tar: TarWalk, entry: TarEntry, extensions: list[str]) -> list[Measured]:
        """An entry of any size, under each of some names."""
        causes = [self._explain_size(entry, extension) for extension in extensions]
        if cause := next(filter(None, causes), None):
            return [Measured(fault=cause)] * len(extensions)
        size = min(indexed_as(extension).stretch_bytes for extension in extensions)
        is_needed = any(map(self._probed_as, extensions))
        with take_member(tar, entry, size, is_needed) as taken:
            return self._indexer.measure_large(entry.offset, entry.size, extensions, *taken)


def _normalize(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
