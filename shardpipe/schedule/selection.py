"""The samples of a manifest that a stream uses, and their rows."""

import hashlib
import json
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.table import is_clip
from shardpipe.errors import ShardpipeError, abridge, describe
from shardpipe.fields import Choices, Fields, ParsedFields, parse_fields
from shardpipe.geometry import Size
from shardpipe.manifest.read import Manifest
from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints
from shardpipe.plan.sequence import Share
from shardpipe.plan.subset import Subset
from shardpipe.schedule.grouping import Grouping
from shardpipe.schedule.layout import has_boxes, lay_out
from shardpipe.schedule.rows import Column, Rows


class Selection:
    """The samples of a manifest that have all the fields and keep to the buckets' limits.

    They are numbered from 0 with no gaps, as the plan wants them. `on_left_out` is told each reason
    for leaving samples out, with the manifest's numbers of those samples.

    Attributes:
        samples: The manifest's number of each, or None if all are selected.
        members: The extensions to read, as in a `Layout`.
        shaped: The extensions of the member whose shape is used, if any is.
        shape_of: That member's shape in each sample, as a number into the manifest's shapes.
        left_out: A line for each reason why samples are left out.
    """

    def __init__(
        self,
        manifest: Manifest,
        fields: Fields | ParsedFields | None,
        decode: bool,
        grouping: Grouping,
        on_left_out: Callable[[str, Ints], object] | None = None,
    ) -> None:
        self.manifest, self.dataset, self.grouping = manifest, manifest.dataset, grouping
        self.decode = decode
        self.left_out: list[str] = []
        self._on_left_out = on_left_out

        self.fields = None if fields is None else parse_fields(fields)
        layout = lay_out(self.fields, manifest.fields, decode, self._together)
        self.members, self.shaped = layout.members, grouping.member(layout, decode)
        sorted_by = grouping.sorted_by(layout, decode)
        self._has_size = bool(self.shaped) and self.shaped == layout.picture
        self.shaped_by_default = not (layout.named and self.shaped in self.members.values())
        needs = self._required()
        self._check_clips()
        if grouping.splits or (decode and has_boxes(self.fields)):
            if not self.shaped:
                purpose = "to put in buckets" if grouping.splits else "for the boxes to follow"
                raise ShardpipeError(
                    f"There is no picture {purpose}: the samples have "
                    f"{abridge(sorted(manifest.fields))}."
                )
            needs["a picture"] = self.shaped

        self.samples = self._having(needs)
        shape_of, shapes = grouping.shapes(self, sorted_by)
        shape_of = self._within_limits(shape_of, shapes)
        self.population = grouping.population(shape_of, shapes)
        self.shape_of: Ints | None = None
        if self.shaped:
            is_main = sorted_by == [self.shaped]
            self.shape_of = shape_of if is_main else self.shapes_of(self.shaped)
        self.digest = self._digest()

    def __reduce__(self) -> tuple[object, ...]:
        """The tables are mapped again, not copied."""
        return Selection, (self.manifest, self.fields, self.decode, self.grouping)

    def __len__(self) -> int:
        return len(self.population)

    @property
    def parts(self) -> "list[Selection]":
        """One for each manifest, as in a `MixedSelection`."""
        return [self]

    def shares(self) -> tuple[Share, ...]:
        return (Share("", len(self), len(self), self.manifest.block),)

    def rows(self, numbers: Ints, seeds: list[int]) -> Rows:
        manifest = self.manifest
        samples = numbers if self.samples is None else self.samples[numbers].astype(np.int64)
        urls = [manifest.shards[shard].url for shard in manifest.shard_numbers(samples).tolist()]
        columns = {name: Column(*manifest.members(c, samples)) for name, c in self.members.items()}
        return Rows(manifest.keys(samples), urls, seeds, self._sizes(numbers), columns)

    def _sizes(self, numbers: Ints) -> list[Size | None]:
        if self.shape_of is None or not self._has_size:
            return [None] * len(numbers)
        sides = self.manifest.shape_sides[self.shape_of[numbers], :2].tolist()
        return [(height, width) if height else None for height, width in sides]

    def _digest(self) -> str:
        """Of what the manifest's own digest does not cover, and the order depends on."""
        grouped_by = self.shaped if self.grouping.splits else ()
        digest = hashlib.sha256(json.dumps(sorted(grouped_by)).encode())
        if self.samples is not None:
            for start in range(0, len(self.samples), CHUNK):
                digest.update(self.samples[start : start + CHUNK].data)
        for field in (self.manifest.fields[extension] for extension in grouped_by):
            digest.update(b"" if field.shard is None else field.crc.data)  # joined from elsewhere
        digest.update(self.grouping.digest(self.population))
        return digest.hexdigest()[:16]

    def _required(self) -> dict[str, Choices]:
        """The members that a sample must have, by the words that name them in a message."""
        fields = {name: field for name, field in (self.fields or {}).items() if field.required}
        for name in fields:
            if not self.members[name]:
                raise ShardpipeError(self.no_sample_has(name))
        return {f'"{name}"': self.members[name] for name in fields}

    def _check_clips(self) -> None:
        for name in self.grouping.videos:
            clips = (self.manifest.fields[e] for e in self.members[name] if is_clip(e))
            if any(field.shape is None for field in clips):
                raise ShardpipeError(
                    f'fields: "{name}" is a Video, and {self.manifest} does not have the frames of '
                    "its clips. Index the tars again with `shardpipe index --video` (video=True)."
                )

    def no_sample_has(self, name: str) -> str:
        """The message for a field that matches no member."""
        assert self.fields
        return (
            f'fields: no sample has "{";".join(self.fields[name].choices)}", wanted for "{name}". '
            f"The samples of {self.manifest} have {abridge(sorted(self.manifest.fields), 30)}."
        )

    def _together(self, first: str, second: str) -> bool:
        return bool((self.has((first,)) & self.has((second,))).any())

    def has(self, choices: Choices) -> NDArray[np.bool_]:
        has = np.zeros(len(self.manifest), np.bool_)
        for extension in choices:
            samples = self.manifest.fields[extension].sample
            has[slice(None) if samples is None else samples] = True
        return has

    def _having(self, needs: dict[str, Choices]) -> Ints | None:
        """The samples that have all that is needed, or None if every one does."""
        manifest, kept = self.manifest, None
        for what, choices in needs.items():
            if any(manifest.fields[extension].sample is None for extension in choices):
                continue
            has = self.has(choices)
            lacking = np.flatnonzero(~has if kept is None else kept & ~has)
            if len(lacking):
                self._leave_out(lacking, f"it lacks {what} ({abridge(choices)})")
                kept = has if kept is None else kept & has
        if kept is None:
            return None
        if not kept.any():
            raise ShardpipeError(f"No sample has all of {abridge(list(needs))}.")
        return np.flatnonzero(kept).astype(np.min_scalar_type(len(manifest)))

    def _within_limits(self, shape_of: Ints, shapes: Ints) -> Ints:
        """Leave out the samples that the grouping refuses, and return the shapes of the others."""
        kept = None  # [sample of the manifest]
        for reason, broken in self.grouping.refusals(shapes).items():
            if not (broken.any() and (out := broken[shape_of]).any()):
                continue
            if kept is None:
                kept = np.zeros(len(self.manifest), np.bool_)
                kept[slice(None) if self.samples is None else self.samples] = True
            refused = np.zeros_like(kept)
            refused[kept] = out
            self._leave_out(np.asarray(Subset(refused)), reason)
            if out.all():
                what = "sample" if self.grouping.measured or self.grouping.videos else "picture"
                raise ShardpipeError(f"No {what} is left. {' '.join(self.left_out)}")
            kept ^= refused
            del refused
            shape_of = shape_of[~out]
        if kept is not None:
            # An array of the numbers would be the largest thing that a rank holds.
            self.samples = cast(Ints, Subset(kept))
        return shape_of

    def _leave_out(self, samples: Ints, reason: str) -> None:
        if self._on_left_out:
            self._on_left_out(reason, samples)
        manifest, first = self.manifest, samples[:1].astype(np.int64)
        url = manifest.shards[manifest.shard_numbers(first)[0]].url
        pointer = " `shardpipe inspect --left-out` lists them all, given the same settings."
        self.left_out.append(
            f"{len(samples):,} of {len(manifest):,} samples are left out. The first is "
            + describe(url, manifest.keys(first)[0], f"{reason}.")
            + (pointer if 1 < len(samples) < len(manifest) else "")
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
        if self.samples is None:
            return shapes
        starts = range(0, len(self.samples), CHUNK)
        return np.concatenate([shapes[self.samples[start : start + CHUNK]] for start in starts])
