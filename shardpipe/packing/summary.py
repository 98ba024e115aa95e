"""The last step: the manifests, the small files beside them, and what the user is told."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.dataset.split import mark_shared_images
from shardpipe.manifest.columns import Cells, Column, Piece, UnstorableValue, assemble, cells_of
from shardpipe.manifest.format import DAMAGED
from shardpipe.manifest.indexing.merge import write_manifest
from shardpipe.manifest.indexing.review import Notes
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.packing.collection import Collection, NoticeCounter
from shardpipe.packing.members import MemberStats
from shardpipe.packing.metadata import LABEL, is_short
from shardpipe.packing.output import MANIFESTS, write_records
from shardpipe.packing.parts import SCAN, Hopeless, hopeless, read_findings
from shardpipe.packing.shards import Shard, Shards


class Summary:
    """The findings of all parts, put together in their order, whoever has made them."""

    def __init__(self, collection: Collection, parts: list[Path], shards: Shards) -> None:
        self._collection, self._shards = collection, shards
        self._faults = list(collection.faults)
        self._members, self._notices = MemberStats(collection), NoticeCounter(collection.count)
        self._labels: set[int | None] = set()
        self._pieces: dict[str, list[Piece]] = {}  # of the samples' own columns, by row
        self._unstorable: set[str] = set()  # these stay out of the manifest
        starts = shards.part_starts.tolist()
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            found = read_findings(part)
            self._faults += found.faults
            self._members.merge(found.members)
            with hopeless():
                self._notices.merge(found.notices)
            self._labels.update(found.labels)
            for name, values in ({LABEL: found.labels} | found.columns).items():
                if any(value is not None for value in values):
                    self._add_piece(name, slice(start, end), values)
        for name, rows in shards.splits.items():
            if not len(rows):
                raise Hopeless(" ".join([f"No sample is left for {name}.", *self._faults[:1]]))

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the result, but for the manifests' paths."""
        collection = self._collection
        collection.roles = self._members.roles
        stored = dict(self._stored_columns())
        splits = {
            name: self._write_manifest(folder, name, self._columns(rows, stored))
            for name, rows in self._shards.splits.items()
        }
        write_records(folder, collection)
        return {
            "splits": splits,
            "classes": collection.classes,
            "empty_classes": [c for n, c in enumerate(collection.classes) if n not in self._labels],
            "box_classes": collection.box_classes,
            "ignored": _count_names(collection.ignored),
            "left_out": self._faults,
            "advice": [*collection.advice, *self._notices.advice()],
            "read_with": self._members.fields(),
        }

    def _write_manifest(
        self, folder: Path, split: str, columns: dict[str, Column]
    ) -> dict[str, Any]:
        """Returns the split's totals."""
        collection, roles = self._collection, self._members.roles
        shards = [shard for shard in self._shards.all if shard.split == split]

        def scans() -> Iterator[tuple[str, ShardScan]]:
            return ((str(folder / s.name), ShardScan.load(s.folder / SCAN)) for s in shards)

        columns = mark_shared_images(scans, roles) | columns
        # So that `inspect` can still tell what the source had and the shards lack.
        notes = Notes(_count_names({**collection.ignored, DAMAGED: self._faults}), [])
        path = folder / MANIFESTS[split]
        write_manifest(path, scans, notes, columns=columns, roles=roles, **collection.entries)
        return _totals(shards)

    def _add_piece(self, name: str, rows: slice, values: list[Any]) -> None:
        with suppress(UnstorableValue):
            if name not in self._unstorable and all(map(is_short, values)):
                piece = Piece(rows, cells_of(name, values, str), str)
                self._pieces.setdefault(name, []).append(piece)
                return
        self._unstorable.add(name)

    def _stored_columns(self) -> Iterator[tuple[str, Column]]:
        """Those that came with the samples, for all rows."""
        for name in sorted(
            self._pieces.keys() - self._unstorable - self._collection.columns.keys()
        ):
            with suppress(UnstorableValue):
                yield name, assemble(name, len(self._shards.numbers), self._pieces.pop(name))

    def _columns(self, rows: Ints, stored: dict[str, Column]) -> dict[str, Column]:
        """Those of a split's samples, in their order."""
        numbers = self._shards.numbers[rows]
        found: dict[str, Cells] = {
            name: cells._replace(values=cells.values[numbers], present=cells.present[numbers])
            for name, cells in self._collection.columns.items()
        }
        found |= {name: column(rows) for name, column in stored.items()}
        if LABEL in stored and not found[LABEL].present.any():
            del found[LABEL]
        return {
            name: assemble(name, len(rows), [Piece(slice(None), cells, str)])
            for name, cells in found.items()
        }


def _count_names(names: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    return {why: {"count": len(some), "first": min(some)} for why, some in names.items() if some}


def _totals(shards: list[Shard]) -> dict[str, Any]:
    fields: Counter[str] = Counter()
    samples = size = 0
    for shard in shards:
        scan = ShardScan.load(shard.folder / SCAN)
        fields.update(
            dict(zip(scan.fields, np.bincount(scan.members["field"]).tolist(), strict=True))
        )
        samples, size = samples + len(scan.keys), size + scan.size
    fields_by_count = dict(fields.most_common())
    return {"samples": samples, "shards": len(shards), "bytes": size, "fields": fields_by_count}
