"""The samples of a view that a stream uses, and their rows."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints, Subset
from shardpipe.codecs.table import is_clip, is_spatial, preference
from shardpipe.codecs.video.timing import are_clips
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.fields import Choices, Fields, ParsedFields, parse_fields
from shardpipe.geometry import Size
from shardpipe.job import FieldMembers, Rows
from shardpipe.manifest.fingerprints import digests, fingerprints
from shardpipe.manifest.format import PRECOMPUTED, VISIT_COLUMN
from shardpipe.manifest.keys import Hashes
from shardpipe.manifest.main_image import Presence, clip_members, having, main_image
from shardpipe.manifest.view import View
from shardpipe.plan.sequence import Repeats, Share
from shardpipe.selection.grouping import Grouping
from shardpipe.selection.layout import Layout, has_boxes, lay_out, recorded_fields, with_masks
from shardpipe.selection.precomputed import bucket_advice, lay_out_values


class Selection:
    """The samples of a view that have all the fields and keep to the buckets' limits.

    They are numbered from 0 with no gaps, as the plan wants them. `on_left_out` is told each reason
    for leaving samples out, with the manifest's numbers of those samples. Only in `training` do the
    view's repeats count. With `skip`, a clip that the index could not read is left out.

    `first_rules` selects as the first two releases did, so that their states can be resumed.

    Attributes:
        given: The view, in training without the samples that are repeated 0 times.
        view: That, less the samples that are left out.
        dataset: The digest of the manifest or, for a saved view, of the one that it was cut from.
        fields: The argument, parsed, or None.
        decoded_as: Those or, with none, the fields that the manifest's roles stand for.
        members: The extensions to read, as in a `Layout`.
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
        on_left_out: Callable[[str, Ints], object] | None = None,
        training: bool = True,
        skip: bool = False,
        first_rules: bool = False,
    ) -> None:
        self.given = self.view = view.visited() if training else view
        self.manifest = manifest = view.manifest
        self.dataset = (manifest.extras.parent or manifest).dataset
        self.grouping, self.decode, self._training = grouping, decode, training
        if not len(self.view):
            why = "repeats every sample 0 times" if len(view) else "has no sample"
            raise ShardpipeError(f"The view of {manifest} {why}.")
        self.left_out: list[str] = []
        self.refusal: str | None = None
        self._on_left_out, self._skip, self._first_rules = on_left_out, skip, first_rules

        layout = self._lay_out(fields)
        self._argument = None if fields is None else dict(fields)
        self.members, self.shaped = layout.members, grouping.member(layout, decode)
        sorted_by = grouping.sorted_by(layout, decode)
        self._has_size = bool(self.shaped) and self.shaped == layout.picture
        needs = self._required()
        if grouping.splits or (decode and has_boxes(self.fields)):
            if not self.shaped and grouping.splits and PRECOMPUTED in manifest.head:
                raise ShardpipeError(bucket_advice(manifest))
            if not self.shaped:
                purpose = "to put in buckets" if grouping.splits else "for the boxes to follow"
                for_clips = (
                    ' For clips, pass fields={"video": Video("mp4")} and buckets with frames=, or '
                    "to a command --frames 17,33."
                )
                raise ShardpipeError(
                    f"There is no picture {purpose}: the samples have "
                    f"{abridge(sorted(manifest.fields))}."
                    + (for_clips if clip_members(manifest) else "")
                )
            needs["a clip" if grouping.videos else "a picture"] = self.shaped

        self._keep_having(needs)
        self._keep_readable_clips()
        shape_of, shapes = grouping.shapes(self, sorted_by)
        is_main = sorted_by == [self.shaped]
        if first_rules and (animated := self._animations()) is not None:
            stills = np.column_stack([np.full(len(shapes), 2), shapes[:, 1:3], [1] * len(shapes)])
            shape_of = shape_of + len(shapes) * animated
            shapes, is_main = np.concatenate([shapes, stills]), False
        shape_of = self._within_limits(shape_of, shapes)
        self.population = grouping.population(shape_of, shapes)
        if VISIT_COLUMN in self.members:
            self.population = replace(self.population, pinned=True)
        self.shape_of: Ints | None = None
        if self.shaped:
            self.shape_of = shape_of if is_main else self.shapes_of(self.shaped)
        self.repeats = self._repeats()
        self.digest = self._digest()

    def __reduce__(self) -> tuple[object, ...]:
        """The tables are mapped again, not copied."""
        return Selection, self._arguments(self._first_rules)

    def by_first_rules(self) -> "Selection":
        return Selection(*self._arguments(True))

    def _arguments(self, first_rules: bool) -> tuple[Any, ...]:
        settings = self._training, self._skip, first_rules
        return self.given, self._argument, self.decode, self.grouping, None, *settings

    def __len__(self) -> int:
        return len(self.population)

    @property
    def parts(self) -> "list[Selection]":
        """One for each manifest, as in a `MixedSelection`."""
        return [self]

    @property
    def samples(self) -> Ints | None:
        """The manifest's number of each, or None if all are selected."""
        return cast(Ints | None, self.view.samples)

    @property
    def columns(self) -> list[str]:
        return list(self.view.columns)

    def also_reading(self, members: dict[str, Choices]) -> "Selection":
        """The same samples, with more columns in their rows."""
        other = object.__new__(Selection)
        vars(other).update(vars(self), members=self.members | members)
        return other

    def shares(self) -> tuple[Share, ...]:
        quota = round(self.repeats.mean) if self.repeats else len(self)
        return (Share("", len(self), quota, self.manifest.block, self.repeats, alone=True),)

    def owners(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The part that each sample is of, and its number there, as in a `MixedSelection`."""
        return np.zeros_like(numbers), numbers

    def rows(self, numbers: Ints, seeds: list[int]) -> Rows:
        manifest = self.manifest
        samples = self.view.numbers(numbers)
        urls = [manifest.shards[shard].url for shard in manifest.shard_numbers(samples).tolist()]
        columns = {
            name: FieldMembers(*manifest.members(c, samples)) for name, c in self.members.items()
        }
        return Rows(manifest.keys(samples), urls, seeds, self._sizes(numbers), columns)

    def _sizes(self, numbers: Ints) -> list[Size | None]:
        if self.shape_of is None or not self._has_size:
            return [None] * len(numbers)
        sides = self.manifest.shape_sides[self.shape_of[numbers], :2].tolist()
        return [(height, width) if height else None for height, width in sides]

    def column(self, name: str) -> NDArray[Any]:
        """One of the view's, for the samples that are selected, as `Dataset.column` gives it."""
        return self.view.cells(name).array()

    def fingerprint_chunks(self) -> Iterator[Hashes]:
        return self._own(fingerprints(self.manifest))

    def fingerprints(self, wanted: Flags | None = None) -> Hashes:
        """Those of all samples, or of some."""
        return _gathered(self.fingerprint_chunks(), wanted)

    def digests(self, wanted: Flags | None = None) -> Hashes:
        """Likewise. They tell apart the few samples that share a fingerprint, or else are 0."""
        return _gathered(self._own(digests(self.manifest)), wanted)

    def _own(self, chunks: Iterator[Hashes]) -> Iterator[Hashes]:
        return (hashes[flags] for hashes, flags in zip(chunks, self.view.flags(), strict=True))

    def in_dataset(self) -> Flags:
        """Which samples of `dataset` are selected."""
        if not (parent := self.manifest.extras.parent):
            return self.view.all_flags()
        flags = np.zeros(parent.samples, np.bool_)
        flags[self.view.by_index(parent.numbers)] = True
        return flags

    def _digest(self) -> str:
        """Of what the dataset's own digest does not cover, and the order depends on."""
        grouped_by = self.shaped if self.grouping.splits else ()
        marks = []  # that keep a state of the first rules from fitting where they differ
        if not self._first_rules:
            if len(grouped_by) > 1:  # a saved view knows no extension that its samples lack
                grouped_by = tuple(e for e in grouped_by if self._presence().count(e, ()))
            marks += ["refused"] * bool(self.refusal)
            marks += ["encoded"] * (VISIT_COLUMN in self.members)
            marks += ["animated"] * (self._animations() is not None)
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
        """It also sets `fields` and `decoded_as`."""
        manifest, recorded = self.manifest, recorded_fields(self.manifest.roles)
        self.fields = named = None if fields is None else with_masks(fields, recorded)
        if self._first_rules:
            named, image = None if fields is None else parse_fields(fields), self._first_image()
        else:
            image = main_image(self._presence(), but=manifest.roles)
        if PRECOMPUTED in manifest.head:
            layout = lay_out_values(named, manifest, self.decode, image, not self._first_rules)
        else:
            layout = lay_out(named, manifest.fields, self.decode, image)
        if self.fields is not None:
            self.decoded_as = self.fields
        else:
            follows = self.decode and layout.reads_picture
            self.decoded_as = {e: f for e, f in recorded.items() if follows and e in layout.members}
        return layout

    def _presence(self) -> Presence:
        """Of the view, so that it selects the same once it is saved."""
        flags = None if self.given.samples is None else self.given.all_flags
        return Presence.of_manifest(self.manifest, flags)

    def _first_image(self) -> Choices:
        """The main image by the first rules: formats that no sample has together."""
        chosen: Choices = ()
        for extension in sorted(filter(is_spatial, self.manifest.fields), key=preference):
            if not (chosen and (self.has((extension,)) & self.has(chosen)).any()):
                chosen += (extension,)
        return chosen

    def _animations(self) -> Flags | None:
        """The samples with an animation for a `Video`, if any. The first rules made them stills."""
        found, is_clip_shape = None, are_clips(self.manifest.shape_sides)
        for name in self.grouping.videos:
            if any(map(is_spatial, choices := self.members[name])):
                clips = self.view.by_index(self.has(tuple(filter(is_clip, choices))))
                own = is_clip_shape[self.shapes_of(choices)] & ~clips
                found = own if found is None else found | own
        return found if found is not None and found.any() else None

    def _repeats(self) -> Repeats | None:
        if not (self._training and (counts := self.view.counts)):
            return None
        repeats = Repeats(self.view.by_index(counts.group_of), counts.rates, counts.unit)
        if repeats.mean < 1:
            raise ShardpipeError(
                f"The repeats come to {repeats.mean:.2g} visits an epoch, and an epoch needs one."
            )
        return None if repeats.are_all_one else repeats

    def _required(self) -> dict[str, Choices]:
        """The members that a sample must have, by the words that name them in a message."""
        fields = {name: field for name, field in (self.fields or {}).items() if field.required}
        for name in fields:
            if not self.members[name]:
                raise ShardpipeError(self.no_sample_has(name))
        return {f'"{name}"': self.members[name] for name in fields}

    def _keep_readable_clips(self) -> None:
        for name in self.grouping.videos:
            clips = (self.manifest.fields[e] for e in self.members[name] if is_clip(e))
            if any(field.shape is None for field in clips):
                raise ShardpipeError(
                    f'fields: "{name}" is a Video, and {self.manifest} does not have the frames of '
                    "its clips. Index the tars again with `shardpipe index --video` (video=True)."
                )
            if (unread := self.shapes_of(self.members[name]) == 0).any():
                samples = self.view.numbers(np.flatnonzero(unread))
                if unread.all() or not self._skip:
                    raise ShardpipeError(
                        f"The index could not read the clip of {len(samples):,} sample(s) for "
                        f'"{name}". The first is {self.manifest.name_of(int(samples[0]))}. '
                        "`shardpipe index --video` says why, and with --skip-bad leaves them out."
                        + ' Or pass on_error="skip".'
                        * (not unread.all())
                    )
                self._leave_out(samples, "its clip cannot be read")
                self.view = self.view.only(~self.view.by_number(unread))

    def no_sample_has(self, name: str) -> str:
        """The message for a field that matches no member."""
        assert self.fields
        return (
            f'fields: no sample has "{";".join(self.fields[name].choices)}", wanted for "{name}". '
            f"The samples of {self.manifest} have {abridge(sorted(self.manifest.fields), 30)}."
        )

    def has(self, choices: Choices) -> NDArray[np.bool_]:
        return having(self.manifest, choices)

    def _keep_having(self, needs: dict[str, Choices]) -> None:
        """Leave out the samples that lack something."""
        lacked = {}
        for what, choices in needs.items():
            if any(self.manifest.fields[extension].sample is None for extension in choices):
                continue
            has = self.has(choices)
            if len(lacking := np.flatnonzero(self.view.all_flags() & ~has)):
                self._leave_out(lacking, f"it lacks {what} ({abridge(choices)})")
                self.view, lacked[what] = self.view.only(has), choices
        if not len(self.view):
            raise ShardpipeError(f"No sample has all of {abridge(list(needs))}.")
        if 2 * len(self.view) < len(self.given) and not self._first_rules:
            self.refusal = self._mostly_lacking(lacked)

    def _mostly_lacking(self, needs: dict[str, Choices]) -> str:
        presence, manifest = self._presence(), self.manifest
        counts = sorted((-presence.count(e, ()), e) for e in manifest.fields)
        present = abridge([f"{extension} ({-count:,})" for count, extension in counts if count])
        listed = dict.fromkeys(";".join(choices) for choices in needs.values())
        condition = " and ".join(f"has('{choices}')" for choices in listed)
        return printable(
            f"{len(self.given) - len(self.view):,} of {len(self.given):,} samples of {manifest} "
            f"lack {' or '.join(f'{what} ({abridge(own)})' for what, own in needs.items())}, so "
            f"most would be left out. They have {present}. "
            'In fields=, name every format, as in "jpg;png", or use Field(..., optional=True). To '
            f'use only the {len(self.view):,}, make the source Dataset(...).where("{condition}").'
        )

    def _within_limits(self, shape_of: Ints, shapes: Ints) -> Ints:
        """Leave out the samples that the grouping refuses, and return the shapes of the others."""
        for reason, broken in self.grouping.refusals(shapes).items():
            if not (broken.any() and (out := broken[shape_of]).any()):
                continue
            refused = self.view.by_number(out)
            self._leave_out(cast(Ints, Subset(refused)), reason)
            if out.all():
                what = "sample" if self.grouping.measured or self.grouping.videos else "picture"
                raise ShardpipeError(f"No {what} is left. {' '.join(self.left_out)}")
            self.view = self.view.narrowed(~refused[span] for span in self.view.spans())
            del refused
            shape_of = shape_of[~out]
        return shape_of

    def _leave_out(self, samples: Ints, reason: str) -> None:
        if self._on_left_out:
            self._on_left_out(reason, np.asarray(samples))
        manifest, first = self.manifest, samples[:1].astype(np.int64)
        url = manifest.shards[manifest.shard_numbers(first)[0]].url
        pointer = " `shardpipe inspect --left-out` lists them all, given the same settings."
        self.left_out.append(
            f"{len(samples):,} of {len(self.given):,} samples are left out. The first is "
            + describe(url, manifest.keys(first)[0], f"{reason}.")
            + (pointer if 1 < len(samples) < len(self.given) else "")
        )

    def shapes_of(self, choices: Choices) -> Ints:
        """The number of each sample's shape: where possible, the manifest's own column."""
        fields = [self.manifest.fields[extension] for extension in choices]
        shapes = fields[0].shape
        if shapes is None or fields[0].sample is not None:
            dtype = np.min_scalar_type(len(self.manifest.shape_sides))
            shapes = np.zeros(len(self.manifest), dtype)
            for field in reversed(fields):
                where = slice(None) if field.sample is None else field.sample
                shapes[where] = 0 if field.shape is None else field.shape
        return self.view.by_index(shapes)


def _gathered(chunks: Iterator[Hashes], wanted: Flags | None) -> Hashes:
    found, done = [], 0
    for hashes in chunks:
        found.append(hashes if wanted is None else hashes[wanted[done : done + len(hashes)]])
        done += len(hashes)
    return np.concatenate(found)
