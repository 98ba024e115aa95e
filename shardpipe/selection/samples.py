"""The samples that a stream uses, and their rows."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints, Subset
from shardpipe.codecs.table import has_frames, image_precedence, is_spatial
from shardpipe.codecs.video.timing import are_clips, are_revised
from shardpipe.codecs.window import Window
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.fields import Choices, Fields, ParsedFields, parse_fields
from shardpipe.fields.annotations import with_recorded_keypoints
from shardpipe.geometry import Size
from shardpipe.job import VISIT_COLUMN, FieldMembers, Large, Row, Rows
from shardpipe.manifest.fingerprints import digests, fingerprints
from shardpipe.manifest.keys import Hashes
from shardpipe.manifest.main_image import having, main_image
from shardpipe.manifest.view import View
from shardpipe.plan.population import Population
from shardpipe.plan.sequence import Repeats, Share
from shardpipe.plan.store import Store
from shardpipe.selection.catalog import catalog_of
from shardpipe.selection.filters import OnLeftOut, SampleFilter, explain_mixed_splits, presence_in
from shardpipe.selection.grouping import Grouping, shape_numbers
from shardpipe.selection.layout import (
    Columns,
    Layout,
    has_boxes,
    recorded_fields,
    with_masks,
)
from shardpipe.selection.stored import digest_of, origin_of, store_for
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.shard import Extents
from shardpipe.storage.stretches import LARGE_BYTES

ExtraColumns = Mapping["Selection", Columns]

# Windows are shuffled singly. Very many are planned in at least so many scattered blocks instead.
SCATTERED_BLOCKS, MAX_SCATTERED_BLOCK = 1 << 16, 256

_NO_SAMPLE = (
    "has no sample. Either a filter has left none, or it is the empty side of a split. That draws "
    "a lot for each sample, or for each file of windows, so a few need a larger share or a seed."
)


class BaseSelection(ABC):
    """The samples that a stream uses: those of one view, or of the several in a `Mix`.

    They are numbered from 0 with no gaps, as the plan wants them.

    Attributes:
        names: Those of a Mix's sources. A plain source has none.
        population: The bucket of each sample.
        dataset: The digest of the data. That of a saved view is of the manifest it was cut from.
        digest: Of all else that the order depends on.
    """

    names: list[str]
    grouping: Grouping
    population: Population
    dataset: str
    digest: str
    cache: Cache | None

    def __len__(self) -> int:
        return len(self.population)

    def store(self, size: int, settings: Callable[[], object] = tuple) -> Store:
        """Where to keep what follows from these samples and settings, by work on `size` samples."""
        return store_for(self.cache, size, self.origin, settings)

    def origin(self) -> list[str]:
        """Digests of all that it was made from."""
        return [part._origin for part in self.parts]

    @property
    @abstractmethod
    def parts(self) -> "list[Selection]":
        """One for each source."""

    @abstractmethod
    def with_parts(self, convert: "Callable[[Selection], Selection]") -> "BaseSelection":
        """The same source, with another selection in place of each part."""

    @abstractmethod
    def shares(self) -> tuple[Share, ...]:
        """What each part gives to an epoch."""

    @abstractmethod
    def owners(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The part that each sample is of, and its number there."""

    @abstractmethod
    def rows(self, numbers: Ints, seeds: list[int], extra: ExtraColumns | None = None) -> Rows:
        """What is read of some samples. `extra` has further columns for each part."""


class Selection(BaseSelection):
    """The samples of a view that have all the fields and keep to the buckets' limits.

    `on_left_out` is told each reason for leaving samples out. Only in `training` do the view's
    repeats count. With `skip`, a video that the index could not read is left out. `first_rules`
    selects as the first two releases did, so that their states can be resumed. With a `cache`, a
    large dataset is gone through once for all the ranks of a machine.

    Attributes:
        given: The view, in training without the samples that are repeated 0 times.
        view: That, less the samples that are left out.
        fields: The argument, parsed, or None.
        decoded_as: Those or, with none, the fields that the manifest's roles stand for.
        members: The extensions of each batch key, from the `layout`.
        shaped: The extensions of the member whose shape is used, if any is.
        shape_of: That member's shape in each sample, as a number into the manifest's shapes.
        left_out: A line for each reason why samples are left out.
        refusal: Why no batch may be made, if that is so. It is not raised here, since a state of
            an earlier release may yet be loaded.
    """

    def __init__(
        self,
        view: View,
        fields: Fields | ParsedFields | None,
        decode: bool,
        grouping: Grouping,
        on_left_out: OnLeftOut | None = None,
        training: bool = True,
        skip: bool = False,
        first_rules: bool = False,
        cache: Cache | None = None,
    ) -> None:
        self.cache = cache
        self.given = view.visited() if training else view
        self.manifest = manifest = view.manifest
        self.names, self.catalog = [], catalog_of(manifest)
        self.dataset = (manifest.extras.parent or manifest).dataset
        self.grouping, self.decode = grouping, decode
        self._training, self._skip, self._first_rules = training, skip, first_rules
        if not len(self.given):
            why = "repeats every sample 0 times." if len(view) else _NO_SAMPLE
            raise ShardpipeError(f"The view of {manifest} {why}")

        recorded = recorded_fields(manifest.roles)
        self.fields = None if fields is None else with_masks(fields, recorded)
        self.fields = self.fields and with_recorded_keypoints(self.fields, manifest.roles)
        self._argument = None if fields is None else dict(fields)
        self.layout = layout = self._lay_out(fields)
        self.members, self.shaped = layout.members, grouping.member(layout, decode)
        self.decoded_as: ParsedFields = self.fields or {}
        if fields is None and decode and layout.reads_picture:
            self.decoded_as = {e: field for e, field in recorded.items() if e in self.members}

        # The manifest's own columns serve as they are, where no sample is left out.
        given = [self.given.samples, *(field.shape for field in manifest.fields.values())]
        store = self.store(0 if on_left_out else len(manifest))
        self._take(store.get("selection", (), partial(self._select, on_left_out), given))

    def __reduce__(self) -> tuple[object, ...]:
        """The tables are mapped again, not copied."""
        return Selection, self._arguments(self._first_rules)

    def by_first_rules(self) -> "Selection":
        return Selection(*self._arguments(True))

    @property
    def parts(self) -> "list[Selection]":
        return [self]

    def with_parts(self, convert: "Callable[[Selection], Selection]") -> "Selection":
        return convert(self)

    def shares(self) -> tuple[Share, ...]:
        quota = round(self.repeats.mean) if self.repeats else len(self)
        share = Share("", len(self), quota, self.manifest.block, self.repeats, alone=True)
        block = min(len(self) // SCATTERED_BLOCKS, MAX_SCATTERED_BLOCK)
        if self.manifest.extras.windows and not self.repeats and block > 1:
            share = share._replace(block=block, scattered=True)
        return (share,)

    def owners(self, numbers: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(numbers), numbers

    def rows(self, numbers: Ints, seeds: list[int], extra: ExtraColumns | None = None) -> Rows:
        manifest, samples = self.manifest, self.view.numbers(numbers)
        urls = [manifest.shards[shard].url for shard in manifest.shard_numbers(samples).tolist()]
        read = self.layout.columns | extra[self] if extra else self.layout.columns
        columns = {spec: FieldMembers(*manifest.members(c, samples)) for spec, c in read.items()}
        keys, sizes = manifest.keys(samples), self._sizes(numbers)
        stretches = manifest.stretches.of(cast(Extents, own.contents) for own in columns.values())
        windows = self._windows(samples)
        return Rows(keys, urls, seeds, sizes, columns, windows=windows, stretches=stretches)

    def row(self, number: int, seed: int) -> Row:
        """One of `rows`, at less cost."""
        numbers = np.array([number])
        manifest, sample = self.manifest, self.view.numbers(numbers).item()
        read = self.layout.columns.items()
        key, url = manifest.key(sample), manifest.shard_of(sample).url
        (size,) = self._sizes(numbers)
        members = {spec: manifest.member(choices, sample) for spec, choices in read}
        (window,) = self._windows(np.array([sample])) or [None]
        digests = [own[1].digest for own in members.values() if own and own[1].size > LARGE_BYTES]
        large = Large.of(dict(manifest.stretches.entries(digests))) if digests else None
        return Row(key, url, seed, size, {**members}, window=window, large=large)

    def check_crop_and_flip(self, crop: object, flip: bool) -> None:
        """Refuse a stream's arguments if they would do nothing to these samples."""
        self.catalog.check_crop_and_flip(self.layout, crop, flip)

    @property
    def samples(self) -> Ints | None:
        """The manifest's number of each, or None if all are selected."""
        return cast(Ints | None, self.view.samples)

    @cached_property
    def picture_sizes(self) -> Ints:
        """[shape, 2]: the height and width of a main image with each of the manifest's shapes."""
        if not self.layout.array:
            return self.manifest.shape_sides[:, :2]
        return self.layout.as_pictures(self.manifest.shape_table())[:, 1:3]

    def has(self, choices: Choices) -> Flags:
        """Which of the manifest's samples have a member."""
        return having(self.manifest, choices)

    def count_lacking(self, choices: Choices) -> int:
        """How many of the selected samples lack a member."""
        if any(self.manifest.fields[extension].sample is None for extension in choices):
            return 0
        return len(self) - int(np.count_nonzero(self.view.by_index(self.has(choices))))

    def shapes_of(self, choices: Choices) -> Ints:
        """The number of a member's shape in each selected sample."""
        return shape_numbers(self.view, choices)

    def lengths(self) -> NDArray[Any]:
        """Of each sample, where the buckets are by length."""
        if (name := self.grouping.measured) and name in self.view.columns:
            return np.asarray(np.nan_to_num(self.view.cells(name).array()))
        return np.asarray(self.manifest.shape_sides[self.population.shape_of, 0])

    def fingerprint_chunks(self) -> Iterator[Hashes]:
        return self._own(fingerprints(self.manifest))

    def fingerprints(self, wanted: Flags | None = None) -> Hashes:
        """Those of all samples, or of some."""
        return _gather(self.fingerprint_chunks(), wanted)

    def digests(self, wanted: Flags | None = None) -> Hashes:
        """Likewise. They tell apart the few samples that share a fingerprint, or else are 0."""
        return _gather(self._own(digests(self.manifest)), wanted)

    def in_dataset(self) -> Flags:
        """Which samples of `dataset` are selected."""
        if not (parent := self.manifest.extras.parent):
            return self.view.all_flags()
        flags = np.zeros(parent.samples, np.bool_)
        flags[self.view.by_index(parent.numbers)] = True
        return flags

    def has_revised_videos(self) -> bool:
        """Whether the first two releases gave one of its videos another size or frame count."""
        is_revised = are_revised(self.manifest.shape_sides)
        videos = self.grouping.videos if self.grouping.splits and is_revised.any() else ()
        return any(is_revised[self.shapes_of(self.members[name])].any() for name in videos)

    def explain_unmatched(self, name: str) -> str:
        """The message for a field that matches no member."""
        assert self.fields
        return (
            f'fields: no sample has "{";".join(self.fields[name].choices)}", wanted for "{name}". '
            f"The samples of {self.manifest} have {abridge(sorted(self.manifest.fields), 30)}."
        )

    @cached_property
    def _origin(self) -> str:
        settings = self.fields, self.layout, self.decode, self.grouping
        rules = self._training, self._skip, self._first_rules
        return digest_of([origin_of(self.given), settings, rules])

    def _select(self, on_left_out: OnLeftOut | None) -> "_Selected":
        """All the work that takes a pass over the samples."""
        grouping, layout, decode = self.grouping, self.layout, self.decode
        usable = SampleFilter(self.given, layout.extensions, on_left_out)
        refusal = usable.keep_having(self._required()) or usable.explain_missed(self.fields or {})
        if self._training and not refusal:
            refusal = explain_mixed_splits(usable.view)
        refusal = None if self._first_rules else refusal
        for name in grouping.videos:
            usable.keep_readable_clips(name, self.members[name], self._skip)
        shape_of, shapes = grouping.shapes(usable.view, layout, decode)
        is_main = grouping.sorted_by(layout, decode) == [self.shaped]
        if self._first_rules and (animated := self._animations(usable.view)) is not None:
            stills = np.column_stack([np.full(len(shapes), 2), shapes[:, 1:3], [1] * len(shapes)])
            shape_of = shape_of + len(shapes) * animated
            shapes, is_main = np.concatenate([shapes, stills]), False
        shape_of = usable.keep_within_limits(grouping, shape_of, shapes)

        population = grouping.population(shape_of, shapes)
        if VISIT_COLUMN in layout.columns:
            population = replace(population, pinned=True)
        own = None
        if self.shaped:
            own = shape_of if is_main else shape_numbers(usable.view, self.shaped)
        repeats = self._repeats(usable.view)
        selected = _Selected(
            usable.view.samples, usable.left_out, refusal, population, own, repeats
        )
        self._take(selected)
        return selected._replace(digest=self._digest())

    def _take(self, selected: "_Selected") -> None:
        samples, self.left_out, self.refusal, self.population = selected[:4]
        self.shape_of, self.repeats, self.digest = selected[4:]
        is_all = samples is self.given.samples
        self.view = self.given if is_all else replace(self.given, samples=samples)

    def _arguments(self, first_rules: bool) -> tuple[Any, ...]:
        settings = self._training, self._skip, first_rules, self.cache
        return self.given, self._argument, self.decode, self.grouping, None, *settings

    def _sizes(self, numbers: Ints) -> list[Size | None]:
        if self.shape_of is None or self.shaped != self.layout.picture:
            return [None] * len(numbers)
        sides = self.picture_sizes[self.shape_of[numbers]].tolist()
        return [(height, width) if height else None for height, width in sides]

    def _windows(self, samples: Ints) -> list[Window | None] | None:
        table = self.manifest.extras.windows
        return table.windows(samples) if table else None

    def _own(self, chunks: Iterator[Hashes]) -> Iterator[Hashes]:
        return (hashes[flags] for hashes, flags in zip(chunks, self.view.flags(), strict=True))

    def _digest(self) -> str:
        """Of what the dataset's own digest does not cover, and the order depends on."""
        grouped_by = self.shaped if self.grouping.splits else ()
        marks = []  # that keep a state of the first rules from fitting where they differ
        if not self._first_rules:
            if len(grouped_by) > 1:  # a saved view knows no extension that its samples lack
                grouped_by = tuple(e for e in grouped_by if presence_in(self.given).count(e, ()))
            marks += ["refused"] * bool(self.refusal)
            marks += ["encoded"] * (VISIT_COLUMN in self.layout.columns)
            marks += ["animated"] * (self._animations(self.view) is not None)
        marks += ["revised"] * self.has_revised_videos()
        digest = hashlib.sha256(json.dumps(sorted(grouped_by) + marks).encode())
        parent = self.manifest.extras.parent
        if parent or self.samples is not None:
            dtype = np.min_scalar_type(parent.samples if parent else len(self.manifest))
            for span, flags in zip(self.view.spans(), self.view.flags(), strict=True):
                numbers = span.start + np.flatnonzero(flags)
                digest.update((parent.numbers[numbers] if parent else numbers).astype(dtype).data)
        for field in (self.manifest.fields[extension] for extension in grouped_by):
            if field.shard is not None:  # joined from elsewhere
                digest.update(self.given.own_rows(field, field.crc).data)
        digest.update(self.grouping.digest(self.population))
        digest.update(self.repeats.digest() if self.repeats else b"")
        return digest.hexdigest()[:16]

    def _lay_out(self, fields: Fields | ParsedFields | None) -> Layout:
        parsed = self.fields
        if self._first_rules:
            parsed, image = None if fields is None else parse_fields(fields), self._first_image()
        else:
            image = main_image(presence_in(self.given), but=self.manifest.roles)
        return self.catalog.lay_out(parsed, self.decode, image, self._first_rules)

    def _first_image(self) -> Choices:
        """The main image by the first rules: formats that no sample has together."""
        chosen: Choices = ()
        for extension in sorted(filter(is_spatial, self.manifest.fields), key=image_precedence):
            if not (chosen and (self.has((extension,)) & self.has(chosen)).any()):
                chosen += (extension,)
        return chosen

    def _animations(self, view: View) -> Flags | None:
        """The samples with an animation for a `Video`, if any. The first rules made them stills."""
        found, is_clip_shape = None, are_clips(self.manifest.shape_sides)
        for name in self.grouping.videos:
            if any(map(is_spatial, choices := self.members[name])):
                clips = view.by_index(self.has(tuple(filter(has_frames, choices))))
                own = is_clip_shape[shape_numbers(view, choices)] & ~clips
                found = own if found is None else found | own
        return found if found is not None and found.any() else None

    def _repeats(self, view: View) -> Repeats | None:
        if not (self._training and (counts := view.counts)):
            return None
        repeats = Repeats(view.by_index(counts.group_of), counts.rates, counts.unit)
        if repeats.mean < 1:
            raise ShardpipeError(
                f"The repeats come to {repeats.mean:.2g} visits an epoch, and an epoch needs one."
            )
        return None if repeats.are_all_one else repeats

    def _required(self) -> dict[str, Choices]:
        """The members that a sample must have, by the words that name them in a message."""
        needs = {}
        for name, field in (self.fields or {}).items():
            if field.required:
                if not self.members[name]:
                    raise ShardpipeError(self.explain_unmatched(name))
                needs[f'"{name}"'] = self.members[name]
        if self.grouping.splits or (self.decode and has_boxes(self.fields)):
            if not self.shaped:
                raise ShardpipeError(self.catalog.explain_no_picture(self.grouping.splits))
            needs["a clip" if self.grouping.videos else "a picture"] = self.shaped
        return needs


class _Selected(NamedTuple):
    """What a pass over the samples finds: attributes of a `Selection`, and its view's samples."""

    samples: Subset | None
    left_out: list[str]
    refusal: str | None
    population: Population
    shape_of: Ints | None
    repeats: Repeats | None
    digest: str = ""


def _gather(chunks: Iterator[Hashes], wanted: Flags | None) -> Hashes:
    found, done = [], 0
    for hashes in chunks:
        found.append(hashes if wanted is None else hashes[wanted[done : done + len(hashes)]])
        done += len(hashes)
    return np.concatenate(found)
