"""`WindowManifest`: a manifest's samples, each repeated once for every window that it has.

Its arrays are worked out from the files' as they are read. Only the shapes are kept whole, since a
plan sorts all samples by them.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints, Runs, lazy_array, ranges
from shardpipe.codecs.window import WINDOW
from shardpipe.manifest.columns import Cells, Column, TextValues, Where
from shardpipe.manifest.format import Extras
from shardpipe.manifest.read import FieldTable, Manifest
from shardpipe.manifest.view import ColumnReader, built_in_columns
from shardpipe.manifest.windows.cuts import Cuts
from shardpipe.manifest.windows.shapes import CUT_SIDES, cut_shapes
from shardpipe.manifest.windows.stored import FILE, WindowTable
from shardpipe.storage.options import Signer


class WindowManifest(Manifest):
    """Every window of some `cuts` as a sample.

    The bad ones are among them: a view leaves those out, and `left_out` names them. So a window
    has the same number in all views, as any sample has.
    """

    def __init__(self, files: Manifest, cuts: Cuts, left_out: list[dict[str, Any]]) -> None:
        vars(self).update(vars(files))  # the shards, and all else that windows do not change
        self._files, self._cuts, self._runs, self._left_out = files, cuts, cuts.runs, left_out
        self.dataset = hashlib.sha256(f"{files.dataset} {cuts.name}".encode()).hexdigest()[:32]
        self.table_columns = cuts.columns  # which no checksum in `head` covers
        self.block = 1  # windows are shuffled singly, or a batch would be all of one file
        self.head = files.head | {"dataset": self.dataset, "samples": len(self), "block": 1}
        self.head["left_out"] = files.head["left_out"] + left_out

        self._shard_ends = self._runs.edges[files.shard_samples.cumsum()]
        self.shard_samples = np.diff(self._shard_ends, prepend=0)
        self.shard_used = (self.shard_samples > 0) | self._joined
        cut, sides = cuts.cut_shapes or cut_shapes(files, cuts)
        sides = sides.reshape(-1, files.shape_sides.shape[1])
        self.shape_sides = np.concatenate([files.shape_sides, sides])
        self._shape_ranks = np.append(files._shape_ranks, np.full(len(sides), CUT_SIDES, np.uint8))
        fields = {name: self._spread_field(name, own, cut) for name, own in files.fields.items()}
        fields[WINDOW] = fields.get(cuts.form.member) or self._blank_field()
        self.fields = {name: field for name, field in fields.items() if field}

        windows = WindowTable(
            [cuts.form],
            np.broadcast_to(np.uint8(1), len(self)),
            lazy_array(len(self), self._runs.places),
            lazy_array(len(self), cuts.bounds),
            cuts.documents,
        )
        self.extras = Extras(self._columns(), windows=windows)

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowManifest, (self._files, self._cuts, self._left_out)

    def with_signer(self, signer: Signer) -> "WindowManifest":
        return WindowManifest(self._files.with_signer(signer), self._cuts, self._left_out)

    def __len__(self) -> int:
        return len(self._runs)

    def keys(self, samples: Ints) -> list[str]:
        samples = samples.astype(np.int64)
        files, places = self._files.keys(self._runs.groups(samples)), self._runs.places(samples)
        return list(map("{}@{}".format, files, places.tolist()))

    def key(self, sample: int) -> str:
        return self.keys(np.array([sample]))[0]

    def key_bytes(self, start: int, stop: int) -> tuple[NDArray[np.uint8], Ints]:
        windows = slice(start, min(stop, len(self)))
        files, places = self._runs.groups(windows), self._runs.places(windows)
        text, ends = self._files.key_bytes(int(files[0]), int(files[-1]) + 1)
        used, suffix_of = np.unique(places, return_inverse=True)
        suffixes = TextValues.of([f"@{place}" for place in used.tolist()])
        # Each key is two pieces of one text, which has the files' keys and then the suffixes.
        edges = np.concatenate([[0], ends, len(text) + suffixes.ends])
        pieces = np.column_stack([files - files[0], len(ends) + suffix_of]).ravel()
        lengths = edges[pieces + 1] - edges[pieces]
        text = np.concatenate([text, suffixes.text])[ranges(edges[pieces], lengths)]
        return text, lengths.cumsum()[1::2]

    def check_tables(self) -> None:
        self._files.check_tables()

    def spread_columns(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """The files' columns as their windows', with `file_` before a name that is taken."""
        taken = {FILE, *self._cuts.bound_columns(), *self._cuts.columns}
        spread = {}
        for name, column in columns.items():
            while name in taken or (name in spread):
                name = f"{FILE}_{name}"
            spread[name] = dataclasses.replace(
                column, values=self._runs.spread_lazily(column.values)
            )
        return spread

    def _columns(self) -> dict[str, Column]:
        files, own = self._files, self._cuts.bound_columns()
        keys = TextValues(files._key_text, files._key_ends)
        own[FILE] = Column("text", lazy_array(len(self), self._runs.groups), labels=keys)
        replaced = {
            name: Column("number", lazy_array(len(files), partial(_read_numbers, read)))
            for name, read in built_in_columns(files).items()
            if name in own
        }
        return self.spread_columns({**replaced, **files.extras.columns}) | {
            **self._cuts.columns,
            **own,
        }

    def _spread_field(
        self, extension: str, field: FieldTable, cut: Mapping[str, Ints]
    ) -> FieldTable | None:
        """None if no window has it. `cut` has the shapes of the clips' parts."""
        rows, sample = self._runs, None
        if field.sample is not None:
            counts = self._runs.lengths[field.sample]
            if not len(rows := Runs(counts.cumsum())):
                return None
            if len(rows) < len(self):
                sample = ranges(self._runs.edges[field.sample], counts)
                sample = sample.astype(np.min_scalar_type(len(self)))
        if (shape := cut.get(extension)) is not None:
            shape = shape if sample is None else shape[sample]
        elif field.shape is not None:
            shape = np.repeat(field.shape, rows.lengths)
        held = field.held and dataclasses.replace(
            field.held, varying=rows.spread_lazily(field.held.varying)
        )
        if held and field.all_held:
            return FieldTable.of_held(held, sample, shape)
        arrays: dict[str, Any] = {n: rows.spread_lazily(own) for n, own in field.arrays().items()}
        arrays |= {"sample": sample, "shape": shape, "held": held}
        return FieldTable(**arrays)

    def _blank_field(self) -> FieldTable:
        """The member `window` where no document lists it. It has no bytes in any tar."""
        zeros = np.broadcast_to(np.uint8(0), len(self))
        return FieldTable(offset=zeros, size=zeros, crc=zeros)


def _read_numbers(read: ColumnReader, files: Where) -> NDArray[np.float64]:
    cells: Cells = read(files)
    return np.where(cells.present, cells.values, np.nan)
