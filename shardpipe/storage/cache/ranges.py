"""The cache of fetched ranges: one file for each, named by its offsets in the shard.

No entry is ever believed. Each member is checked against its CRC-32 as it is read, and fetched
again if it fails, so whatever a crash or a full disk leaves behind can cost time but not truth.
An entry is made, and locked, before its bytes are asked for: whoever else needs them waits.
"""

import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from shardpipe.errors import log
from shardpipe.storage.cache.folder import NoRoom, Quota
from shardpipe.storage.files import locked
from shardpipe.storage.shard import Data, Extent

CELL = 1 << 26  # bytes of a shard whose entries share a folder, so that listing it stays quick
MAX_WAIT = 60.0  # seconds, for an entry that a suspended process is filling

# One request for members in order of offset. It yields those that pass their check.
_Fetch = Callable[[Sequence[Extent]], Iterable[tuple[Extent, Data]]]


class _RangeFile(NamedTuple):
    """The file that holds one range of a shard."""

    start: int
    stop: int
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / f"{self.start}-{self.stop}.range"


class RangeCache:
    """A folder of fetched ranges within a quota, which any number of processes may share."""

    def __init__(self, quota: Quota) -> None:
        self.quota = quota
        self._warned = False
        with suppress(OSError), quota.ledger() as ledger:
            if ledger.used > quota.limit:
                ledger.make_room(0)

    def read(
        self, key: str, extents: Sequence[Extent], wanted: Container[Extent], fetch: _Fetch
    ) -> dict[Extent, Data]:
        """See that neighbouring members are in the cache, and return the sound ones of `wanted`."""
        found: dict[Extent, Data] = {}
        for cell, members in groupby(extents, lambda extent: extent.offset // CELL):
            folder = self.quota.root / "ranges" / f"{key}-{cell}"
            runs = _by_entry(list(members), folder)
            if not all(entry for entry, _ in runs):
                runs = self._fill(folder, [e for _, run in runs for e in run], wanted, fetch, found)
            for entry, run in runs:
                if needed := [extent for extent in run if extent in wanted]:
                    found.update(self._load(entry, needed, fetch))
        return found

    def _fill(
        self,
        folder: Path,
        extents: list[Extent],
        wanted: Container[Extent],
        fetch: _Fetch,
        found: dict[Extent, Data],
    ) -> list[tuple[_RangeFile | None, list[Extent]]]:
        """Fetch what no entry holds, keeping the wanted in `found`. Returns the rest."""
        rest: list[tuple[_RangeFile | None, list[Extent]]] = []
        with ExitStack() as stack:
            ours = []
            try:
                with self.quota.ledger() as ledger:
                    for held, run in _by_entry(extents, folder):
                        if held:
                            rest.append((held, run))
                            continue
                        entry = _RangeFile(run[0].offset, run[-1].end, folder)
                        partial = entry.path.with_suffix(".part")  # unseen until it is locked
                        descriptor = ledger.create(partial, entry.stop - entry.start)
                        stack.callback(os.close, descriptor)
                        stack.enter_context(locked(descriptor))
                        partial.replace(entry.path)
                        ours.append((entry, descriptor, run))
            except (OSError, NoRoom) as error:
                self._warn_once(error)
                taken = {extent for _, run in rest for extent in run}
                taken |= {extent for _, _, run in ours for extent in run}
                rest.append((None, [extent for extent in extents if extent not in taken]))
            try:
                while ours:
                    entry, descriptor, run = ours[-1]
                    for extent, data in fetch(run):
                        self._store(entry, descriptor, extent, data)
                        if extent in wanted:
                            found[extent] = data
                    ours.pop()
            finally:
                for entry, _, _ in ours:
                    entry.path.unlink(missing_ok=True)
        return rest

    def _load(
        self, entry: _RangeFile | None, extents: list[Extent], fetch: _Fetch
    ) -> Iterator[tuple[Extent, Data]]:
        """Members from an entry. Those that it lacks are fetched, and mend it."""
        found: dict[Extent, Data] = {}
        descriptor = None
        try:
            with suppress(OSError):  # evicted since it was listed, or unreadable
                if entry:
                    descriptor = os.open(entry.path, os.O_RDWR)
                    with suppress(TimeoutError), locked(descriptor, shared=True, timeout=MAX_WAIT):
                        pass  # whoever was filling it has finished
                    for extent in extents:
                        data: Data = os.pread(descriptor, extent.size, extent.offset - entry.start)
                        if extent.matches(data):
                            found[extent] = data
                    os.utime(descriptor)
            yield from found.items()
            if missing := [extent for extent in extents if extent not in found]:
                for extent, data in fetch(missing):
                    if entry and descriptor is not None:
                        self._store(entry, descriptor, extent, data)
                    yield extent, data
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _store(self, entry: _RangeFile, descriptor: int, extent: Extent, data: Data) -> None:
        try:
            os.pwrite(descriptor, data, extent.offset - entry.start)
        except OSError as error:
            self._warn_once(error)
            with suppress(OSError):
                entry.path.unlink()

    def _warn_once(self, error: Exception) -> None:
        if isinstance(error, OSError) and not self._warned:
            self._warned = True
            log.warning(
                f"shardpipe: cannot write to the cache in {self.quota.root}: {error.strerror}. "
                "What it cannot keep is fetched again when needed."
            )


def _by_entry(extents: list[Extent], folder: Path) -> list[tuple[_RangeFile | None, list[Extent]]]:
    """Runs of members, each with the entry that holds it, if one does."""
    names = []
    with suppress(OSError):
        names = os.listdir(folder)
    spans = (re.fullmatch(r"([0-9]+)-([0-9]+)\.range", name) for name in names)
    entries = [_RangeFile(int(span[1]), int(span[2]), folder) for span in spans if span]
    near = [e for e in entries if e.start <= extents[-1].offset and extents[0].offset <= e.stop]

    def holder(extent: Extent) -> _RangeFile | None:
        return next((e for e in near if e.start <= extent.offset and extent.end <= e.stop), None)

    return [(entry, list(run)) for entry, run in groupby(extents, holder)]
