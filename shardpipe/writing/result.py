"""A `Writer`'s files in its folder: claimed, stored a shard at a time, and joined by a manifest.

Until the manifest is there, each rank has a mark among the tars, which keeps `index` and streams
from taking those for all. Each shard's index waits in `records`, so no rank holds more than one.
"""

import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, warn
from shardpipe.manifest.format import RECORDS
from shardpipe.manifest.indexing.build import write_draft
from shardpipe.manifest.indexing.member_columns import ColumnSource, member_windows
from shardpipe.manifest.indexing.merge import Merged
from shardpipe.manifest.indexing.overlap import find_overlap
from shardpipe.manifest.indexing.review import Notes
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.overwrite import check_replaceable
from shardpipe.manifest.read import open_if_sound
from shardpipe.manifest.windows.shapes import with_findings
from shardpipe.manifest.write import local_or_uploaded, rewrite
from shardpipe.ranks.launch import Ranks
from shardpipe.storage.locations.folders import UNWRITTEN
from shardpipe.writing.columns import gather_columns
from shardpipe.writing.output import MANIFEST, OutputFolder
from shardpipe.writing.repeats import Distinct, without_copies

_SHARD = r"shard-((?P<rank>\d{5,})-)?(\d{6,}|rest)\.tar"
_FILE = re.compile(rf"({RECORDS}/|\.)?{_SHARD}(\.scan|\.\w{{8}}\.tmp|{re.escape(UNWRITTEN)})?")
_TABLES = re.compile(r"manifest\.[0-9a-f]{8}\.tables")


class RankFiles:
    """What one rank has in the output. Its shards are numbered from 0."""

    def __init__(self, output: OutputFolder, ranks: Ranks) -> None:
        self._output, self._ranks = output, ranks
        self._mark, self._token = _mark_of(ranks), uuid.uuid4().hex

    def tar(self, number: int) -> str:
        return _tar_of(self._ranks, number)

    def claim(self, overwrite: bool) -> None:
        """Refuse or remove an earlier run's files. Other ranks may be writing theirs by now."""
        output, names = self._output, self._output.names()
        earlier = sorted(name for name in names if self._answers_for(name))
        if MANIFEST in names:
            self._check_manifest()
            earlier = [MANIFEST, *filter(_TABLES.fullmatch, names), *earlier]
        if earlier and not overwrite:
            shown = abridge([name for name in earlier if "/" not in name and name[0] != "."], 3)
            whose = "" if MANIFEST in names else ", of a Writer that is at work or did not finish"
            raise ShardpipeError(
                f"{output} already holds {shown}{whose}. Choose another folder, or pass "
                "overwrite=True to replace them."
            )
        output.write(self._mark, self._token)  # first, since a kill may leave some of the others
        output.remove(name for name in earlier if name != self._mark)

    def store(self, number: int, tar: Path, scan: ShardScan) -> None:
        self.check_claim()
        with self._output.draft(name := _scan_of(self.tar(number))) as draft:
            scan.save(draft)
            self._output.put({self.tar(number): tar, name: draft})

    def check_claim(self) -> None:
        if not self._has_claim():
            raise ShardpipeError(
                f"Another Writer has begun to write to {self._output}, or its files were removed. "
                "Give each Writer a folder of its own."
            )

    def withdraw(self) -> None:
        """For a rank that has failed with nothing stored, so that a second try is not refused."""
        if self._ranks.world_size == 1 and self._has_claim():
            self._output.remove([self._mark])

    def _has_claim(self) -> bool:
        return (
            self._output.has(self._mark) and self._output.read(self._mark).decode() == self._token
        )

    def _answers_for(self, name: str) -> bool:
        """Each rank answers for its own files, and rank 0 for those of no present rank too."""
        if not (match := _FILE.fullmatch(name)):
            return False
        rank = int(match["rank"] or 0)
        return self._ranks.rank == (rank if rank < self._ranks.world_size else 0)

    def _check_manifest(self) -> None:
        place = self._output.manifest
        if check_replaceable(place) and (manifest := open_if_sound(place)):
            urls = (entry["url"] for entry in manifest.whole_head(place)["shards"])
            if not all(re.fullmatch(_SHARD, url) for url in urls):
                raise ShardpipeError(
                    f"{place} is not one that a Writer wrote, and would be lost. Choose another "
                    "folder."
                )


def write_result(output: OutputFolder, counts: list[int], windows: ColumnSource | None) -> None:
    """The manifest of all ranks' shards, in the order of the ranks. Each has stored `counts`."""
    everyone = [Ranks(rank, len(counts)) for rank in range(len(counts))]
    tars = [_tar_of(ranks, number) for ranks in everyone for number in range(counts[ranks.rank])]
    if not tars:
        output.remove(map(_mark_of, everyone))
        raise ShardpipeError(f"No sample was written, so {output} has no manifest.")
    with _stored_scans(output, tars) as scans:
        distinct = without_copies(scans, np.repeat(range(len(counts)), counts).tolist())
        if len(counts) > 1 and (overlap := distinct.fault or find_overlap(distinct.scans)):
            raise ShardpipeError(
                f"Several ranks have written the same samples to {output}, and each must write "
                f"only its own. So it has no manifest. {overlap}"
            )
        _write_manifest(output, distinct, windows)
    try:
        output.remove([*map(_mark_of, everyone), *map(_scan_of, tars)])
    except ShardpipeError as error:
        warn(f"{output.manifest} is whole, but files that are no longer needed remain. {error}")
    output.sweep()
    for warning in distinct.warnings:
        warn(f"{output}: {warning}")


def _write_manifest(output: OutputFolder, distinct: Distinct, windows: ColumnSource | None) -> None:
    scans, entries = distinct.scans, {"excluded": distinct.copies} if distinct.copies else {}
    columns = gather_columns(scans())
    with local_or_uploaded(output.path, output.origin) as path:
        if not windows:
            merged = Merged(scans, Notes({}, []), {"columns": columns, **entries}, [])
            merged.write(path, output.origin)
            return
        with write_draft(Merged(scans, Notes({}, []), entries, []), path) as draft:
            extras = draft.extras._replace(columns=columns)
            try:
                listed = member_windows(draft, scans(), windows, (), skip_bad=False)
                extras = extras._replace(window_list=with_findings(draft, listed))
            except ShardpipeError as error:  # which must not cost the columns
                warn(f"{output.manifest} has no windows: {error} `shardpipe index` adds them.")
            rewrite(draft, None, extras, path, output.origin)


@contextmanager
def _stored_scans(output: OutputFolder, tars: list[str]) -> Iterator[ShardScans]:
    """They are gone over several times, so those in a store are copied first."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            Path(folder, tar) if output.origin else output.path.parent / _scan_of(tar)
            for tar in tars
        ]
        for tar, path in zip(tars, paths, strict=True) if output.origin else ():
            path.write_bytes(output.read(_scan_of(tar)))
        sizes = output.sizes(tars)
        for tar, path in zip(tars, paths, strict=True):
            if not path.exists() or ShardScan.load(path).size != sizes[tar]:
                raise ShardpipeError(
                    f"{output.location(tar)} or its record is gone or has changed since it was "
                    "written, so there is no manifest. All ranks must see the same folder."
                )
        yield lambda: zip(map(output.location, tars), map(ShardScan.load, paths), strict=True)


def _tar_of(ranks: Ranks, number: int) -> str:
    return f"{_stem_of(ranks)}-{number:06}.tar"


def _mark_of(ranks: Ranks) -> str:
    return f"{_stem_of(ranks)}-rest.tar{UNWRITTEN}"


def _stem_of(ranks: Ranks) -> str:
    return f"shard-{ranks.rank:05}" if ranks.world_size > 1 else "shard"


def _scan_of(tar: str) -> str:
    return f"{RECORDS}/{tar}.scan"
