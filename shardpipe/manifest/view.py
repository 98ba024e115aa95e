"""A `View`: some samples of a manifest, with their columns and repeats, as a plain value.

Streams and commands read one. The conditions, splits and weights that make one are in `dataset`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints, Subset, chunks_of
from shardpipe.codecs.table import has_frames, has_pixels, image_precedence, is_recording
from shardpipe.codecs.video.timing import are_clips, clip_columns
from shardpipe.codecs.window import WINDOW
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.checksums import CHECKSUM, Checksums
from shardpipe.manifest.columns import Cells, Column, Where
from shardpipe.manifest.format import Counts
from shardpipe.manifest.main_image import Presence, clip_members, has_clips, main_members
from shardpipe.manifest.read import FieldTable, Manifest

ColumnReader = Callable[[Where], Cells]  # by the manifest's numbers of samples


@dataclass(frozen=True, eq=False)
class View:
    """Some samples of a manifest, in its order. It never changes.

    An index counts along the view, and a sample's number along the manifest. Columns and counts go
    by number, so that a narrower view can share them.
    """

    manifest: Manifest
    samples: Subset | None = None  # None if it has all
    added: Mapping[str, Column] = dataclasses.field(default_factory=dict)  # beside its own
    own_counts: Counts | None = None  # in place of the manifest's own
    own_splits: tuple[str, ...] = ()  # beside the manifest's own
    own_filters: frozenset[str] = frozenset()  # likewise, for `filtered_by`
    bad_windows: int = 0  # the samples that it lacks because the manifest's `left_out` names them

    def __getstate__(self) -> dict[str, Any]:
        """The manifest's columns are mapped again, not copied."""
        return {name: value for name, value in vars(self).items() if name != "columns"}

    def __len__(self) -> int:
        return len(self.manifest if self.samples is None else self.samples)

    @property
    def unselected(self) -> int:
        """How many of the manifest's samples a user's choice has left out."""
        return len(self.manifest) - len(self) - self.bad_windows

    @property
    def counts(self) -> Counts | None:
        return self.own_counts or self.manifest.extras.counts

    @property
    def splits(self) -> list[str]:
        """The `by` of each split with the default seed that these samples are one side of."""
        return [*self.manifest.head.get("splits", ()), *self.own_splits]

    @property
    def filtered_by(self) -> frozenset[str]:
        """The columns that were named by the conditions that these samples have met."""
        return self.own_filters.union(self.manifest.head.get("filtered_by", ()))

    @cached_property
    def columns(self) -> dict[str, ColumnReader]:
        return {**built_in_columns(self.manifest), **self.manifest.extras.columns, **self.added}

    @property
    def taken_names(self) -> set[str]:
        """The columns whose name no precomputed value or measured field may have.

        The index's `checksum`, and `seconds` where only recordings give it, make way for those.
        """
        built_in = built_in_columns(self.manifest).keys()
        yielding = {CHECKSUM} if "frames" in built_in else {CHECKSUM, "seconds"}
        return {*(built_in - yielding), *self.manifest.extras.columns, *self.added}

    def reader(self, name: object) -> ColumnReader:
        """The reader of a column that a user has named."""
        if isinstance(name, str) and name == CHECKSUM:
            read = self.columns.get(name)
            if read is None or (isinstance(read, Checksums) and not read.are_complete()):
                raise ShardpipeError(
                    f"{self.manifest} has no checksums: its samples were indexed before release "
                    "0.3.0. Run `shardpipe index` on their tars again, which keeps the columns."
                )
        if not isinstance(name, str) or name not in self.columns:
            way_out = "`shardpipe index` adds others, with --column or --table."
            if self.manifest.path.parent.name == "manifests" and not self.manifest.origin:  # cached
                way_out += " If a Writer or `pack` wrote the tars, pass their manifest.json."
            if clip_members(self.manifest) and not has_clips(self.manifest):
                way_out += " For those of clips, index again with PyAV installed."
            raise ShardpipeError(
                printable(f"There is no column {name!r:.80}. The columns of {self.manifest} are ")
                + f"{abridge(sorted(self.columns), 50)}. {way_out}"
            )
        return self.columns[name]

    def cells(self, name: object) -> Cells:
        """A whole column, by index."""
        read = self.reader(name)
        return read(slice(None) if self.samples is None else np.asarray(self.samples))

    def filled_cells(self, name: object) -> Cells:
        """A column that must have a value for each sample."""
        return self.refuse_gaps(str(name), self.cells(name))

    def refuse_gaps(self, name: str, cells: Cells) -> Cells:
        if cells.present.all():
            return cells
        first, count = int(cells.present.argmin()), np.count_nonzero(~cells.present)
        raise ShardpipeError(
            printable(
                f'"{name}" has no value for {count:,} sample(s), such as {self.name_at(first)}. '
                f'Give them one, or leave them out first with where("{name} is not None").'
            )
        )

    def numbers(self, indexes: Ints) -> Ints:
        """The manifest's numbers of the samples at some indexes."""
        return indexes if self.samples is None else self.samples[indexes].astype(np.int64)

    def indexes(self, numbers: Ints) -> Ints:
        """The reverse, leaving out samples that are not in the view."""
        if self.samples is None:
            return numbers
        indexes = self.samples.count_before(numbers)
        return indexes[self.samples.count_before(numbers + 1) > indexes]

    def name_at(self, index: int) -> str:
        return self.manifest.name_of(int(self.numbers(np.array([index]))[0]))

    def spans(self) -> Iterator[slice]:
        """The manifest's numbers, `CHUNK` at a time."""
        return chunks_of(len(self.manifest))

    def flags(self) -> Iterator[Flags]:
        """For each of the `spans`: which of its samples are in the view."""
        if self.samples is not None:
            return self.samples.flags()
        return (np.ones(span.stop - span.start, np.bool_) for span in self.spans())

    def all_flags(self) -> Flags:
        """For each sample of the manifest: whether it is in the view."""
        return np.concatenate(list(self.flags()))

    def by_index(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a value for each sample of the manifest to one for each sample of the view."""
        if self.samples is None:
            return values
        own, done = np.empty(len(self), values.dtype), 0
        for span, flags in zip(self.spans(), self.flags(), strict=True):
            found = np.flatnonzero(flags)
            own[done : done + len(found)] = values[span].take(found)
            done += len(found)
        return own

    def by_number(self, values: NDArray[Any]) -> NDArray[Any]:
        """The reverse, with zeros for the other samples."""
        if self.samples is None:
            return values
        every = np.zeros(len(self.manifest), values.dtype)
        every[self.all_flags()] = values
        return every

    def own_rows(self, field: FieldTable, values: Ints) -> Ints:
        """Those of a field's rows that are for the view's samples."""
        if self.samples is None or field.sample is None:
            return self.by_index(values)
        return values[self.all_flags()[field.sample]]

    def narrowed(self, wanted: Iterable[Flags]) -> "View":
        """Without the samples that are not `wanted`, which are flags like those of `flags`."""
        both = (ours & theirs for ours, theirs in zip(self.flags(), wanted, strict=True))
        samples = Subset.of_chunks(len(self.manifest), both)
        return self if len(samples) == len(self) else replace(self, samples=samples)

    def only(self, wanted: Flags) -> "View":
        """`wanted` has a flag for each sample of the manifest."""
        return self.narrowed(wanted[span] for span in self.spans())

    def visited(self) -> "View":
        """Without the samples that are repeated 0 times."""
        if not (counts := self.counts) or counts.rates.all():
            return self
        return self.narrowed(counts.rates[counts.group_of[span]] > 0 for span in self.spans())

    def shard_samples(self) -> Ints:
        """How many of the view's samples each shard has."""
        counts = self.manifest.shard_samples
        if self.samples is None:
            return counts
        return np.diff(self.samples.count_before(counts.cumsum()), prepend=0)

    def shards_used(self) -> Flags:
        """Whether each shard may be read: it has samples of the view, or members to join."""
        joined = self.manifest.shard_used & (self.manifest.shard_samples == 0)
        used: Flags = (self.shard_samples() > 0) | joined
        return used


class HasView:
    """What a stream sees of a `Dataset`, which lies in a higher layer since it decodes samples."""

    _view: View


def view_of(dataset: HasView) -> View:
    """A function, so that users have no such attribute to rely on."""
    return dataset._view


def refuse_pair(source: object) -> None:
    """Call this wherever one source is expected."""
    if isinstance(source, tuple | list) and any(isinstance(part, HasView) for part in source):
        raise ShardpipeError(
            "A source is one Dataset, not several. split() gives two, so unpack them: "
            "train, val = data.split(0.1). To train on several, use a Mix."
        )


def built_in_columns(manifest: Manifest) -> dict[str, ColumnReader]:
    """The columns that the index itself gives. They are worked out as they are read.

    The sizes are those of a sample's video or else of its main image, upright.
    """
    others = sorted((e for e in manifest.fields if has_pixels(e)), key=_rank)
    main = main_members(Presence.of_manifest(manifest), but=manifest.roles)
    tables = (manifest.fields[e] for e in dict.fromkeys([*main, *others]))
    fields, sides = [field for field in tables if field.shape is not None], manifest.shape_sides
    by_shape = {"width": sides[:, 1], "height": sides[:, 0]}
    moving = are_clips(sides)
    if moving.any() and any(moving[field.shape].any() for field in fields):
        by_shape |= clip_columns(sides)
    columns: dict[str, ColumnReader] = {
        name: partial(_read_by_shape, len(manifest), fields, values)
        for name, values in by_shape.items()
    }
    if recordings := _recordings(manifest):
        # A recording's samples over its rate, in each sample that has no length from a video.
        seconds = sides[:, 0] / np.maximum(sides[:, 1], 1)
        heard = partial(_read_by_shape, len(manifest), recordings, seconds)
        shown = columns.get("seconds")
        columns["seconds"] = partial(_read_length, shown, heard) if shown else heard
    main_fields = [*(manifest.fields[extension] for extension in main), *recordings]
    if (checksums := Checksums(manifest, main_fields)).are_recorded():
        columns[CHECKSUM] = checksums
    return columns | {"bytes": partial(_read_bytes, manifest)}


def _rank(extension: str) -> tuple[Any, ...]:
    """Sorts videos first, and then images, each with the likeliest main one first."""
    if has_frames(extension):
        return 0, "." in extension, extension
    return 1, image_precedence(extension)


def _read_by_shape(
    length: int, fields: list[FieldTable], by_shape: NDArray[Any], where: Where
) -> Cells:
    shapes: Ints = np.zeros(_count(length, where), np.uint8)  # shape 0 is none
    for field in fields:
        assert field.shape is not None
        shapes = np.where(shapes, shapes, _for_samples(field, field.shape, length, where))
    return Cells("number", by_shape[shapes], shapes > 0)


def _recordings(manifest: Manifest) -> list[FieldTable]:
    """Those that the index has measured, with `wav` before `noise.wav`."""
    extensions = sorted(filter(is_recording, manifest.fields), key=lambda e: ("." in e, e))
    return [field for e in extensions if (field := manifest.fields[e]).shape is not None]


def _read_length(shown: ColumnReader, heard: ColumnReader, where: Where) -> Cells:
    video, sound = shown(where), heard(where)
    is_heard = sound.present & (video.values == 0)  # as beside a cover image
    return Cells("number", np.where(is_heard, sound.values, video.values), is_heard | video.present)


def _read_bytes(manifest: Manifest, where: Where) -> Cells:
    total = np.zeros(_count(len(manifest), where), np.int64)
    for extension, field in manifest.fields.items():
        if not (extension == WINDOW and manifest.extras.windows):  # which is in no tar
            total += _for_samples(field, field.size, len(manifest), where)
    return Cells("number", total, np.ones(len(total), np.bool_))


def _for_samples(field: FieldTable, values: Ints, length: int, where: Where) -> Ints:
    """One of a field's arrays, with 0 for a sample that lacks the field."""
    if field.sample is None:
        return values[where]
    rows = field.rows(np.arange(*where.indices(length)) if isinstance(where, slice) else where)
    return np.where(rows >= 0, values[rows], 0)


def _count(length: int, where: Where) -> int:
    return len(range(length)[where] if isinstance(where, slice) else where)
