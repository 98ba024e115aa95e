"""The samples of a manifest that a stream uses, and their rows."""

import hashlib
import json
import warnings
from itertools import compress
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import ShardpipeError, abridge, describe
from shardpipe.formats.names import kind_of
from shardpipe.manifest.read import Manifest
from shardpipe.plan.buckets import Buckets, nearest, refusals
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import Population
from shardpipe.plan.sequence import Share
from shardpipe.schedule.fields import Choices, Fields, lay_out, masks_in, parse_fields
from shardpipe.schedule.job import Size
from shardpipe.schedule.rows import Column, Table

MAX_CHECKED_SHARDS = 10_000  # at the start; every other is checked when it is opened

Grouping = Buckets | Literal["stored"] | None


class Selection:
    """Samples are numbered from 0 with no gaps, as the plan wants them."""

    def __init__(
        self, manifest: Manifest, fields: Fields | None, decode: bool, buckets: Grouping
    ) -> None:
        self.manifest, self.shards, self.dataset = manifest, manifest.shards, manifest.dataset
        self._arguments = manifest, fields, decode, buckets
        self.left_out: list[str] = []  # one line for each reason

        named = None if fields is None else self._existing(parse_fields(fields))
        layout = lay_out(named, manifest.fields, decode, self._together, masks_in(fields))
        self.members = layout.members
        self.names = list(layout.members)
        reads_picture = layout.picture in layout.members.values()
        # The member whose shape picks the bucket.
        self._shaped = layout.picture if buckets or (decode and reads_picture) else ()
        if buckets == "stored" and not (reads_picture or (fields is None and layout.picture)):
            self._shaped = next(filter(_all_arrays, layout.members.values()), layout.picture)
        if buckets and not self._shaped:
            raise ShardpipeError(
                "There is no picture to put in buckets: the samples have "
                f"{abridge(sorted(manifest.fields))}."
            )

        named_it = fields is not None and self._shaped in layout.members.values()
        self.default_shaped = () if named_it else self._shaped

        needs = {f'"{name}"': layout.members[name] for name in fields or ()}
        self.samples = self._having(needs | ({"a picture": self._shaped} if buckets else {}))
        self._shape_of = self.shapes_of(self._shaped) if self._shaped else None
        if isinstance(buckets, Buckets):
            self._apply_limits(buckets)
        if self._shape_of is None or buckets is None:
            count = len(manifest if self.samples is None else self.samples)
            self.population = Population.ungrouped(count)
        elif isinstance(buckets, Buckets):
            sizes = manifest.shape_sides[:, :2]
            self.population = Population.resized(self._shape_of, sizes, buckets)
        else:
            self.population = Population.stored(self._shape_of, manifest.shape_table())

        digest = hashlib.sha256(json.dumps(sorted(self._shaped) if buckets else []).encode())
        digest.update(b"" if self.samples is None else self.samples.data)
        for field in (manifest.fields[extension] for extension in self._shaped if buckets):
            digest.update(b"" if field.shard is None else field.crc.data)  # joined from elsewhere
        self.digest = digest.hexdigest()[:16]

    @property
    def parts(self) -> "list[Selection]":
        return [self]

    def __reduce__(self) -> tuple[object, ...]:
        return Selection, self._arguments  # the tables are mapped again, not copied

    def __len__(self) -> int:
        return len(self.population)

    def check(self) -> None:
        """Report, before the run, what is left out and any shard that is gone."""
        for line in self.left_out:
            warnings.warn(line, stacklevel=4)
        used = list(compress(self.shards, self.manifest.shard_used))
        for shard in used[:: -(-len(used) // MAX_CHECKED_SHARDS)]:
            shard.check()

    def sources(self) -> tuple[Share, ...]:
        return (Share("", len(self), len(self), self.manifest.block),)

    def rows(self, numbers: Ints, seeds: list[int]) -> Table:
        manifest = self.manifest
        samples = numbers if self.samples is None else self.samples[numbers].astype(np.int64)
        urls = [manifest.shards[shard].url for shard in manifest.shard_numbers(samples).tolist()]
        columns = {name: Column(*manifest.members(c, samples)) for name, c in self.members.items()}
        return Table(manifest.keys(samples), urls, seeds, self._sizes(numbers), columns)

    def _sizes(self, numbers: Ints) -> list[Size | None]:
        if self._shape_of is None or _all_arrays(self._shaped):
            return [None] * len(numbers)
        sides = self.manifest.shape_sides[self._shape_of[numbers], :2].tolist()
        return [(height, width) if height else None for height, width in sides]

    def _existing(self, fields: dict[str, Choices]) -> dict[str, Choices]:
        known = self.manifest.fields
        for name, choices in fields.items():
            if not any(extension in known for extension in choices):
                raise ShardpipeError(
                    f'fields: no sample has "{";".join(choices)}", wanted for "{name}". The '
                    f"samples of {self.manifest} have {abridge(sorted(known), 30)}."
                )
        return {name: tuple(e for e in choices if e in known) for name, choices in fields.items()}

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

    def _apply_limits(self, buckets: Buckets) -> None:
        sizes = self.manifest.shape_sides[:, :2]
        for reason, broken in refusals(buckets, sizes, nearest(buckets, sizes)).items():
            assert self._shape_of is not None
            if (out := broken[self._shape_of]).any():
                total = len(self.manifest)
                samples = self.samples
                if samples is None:
                    samples = np.arange(total, dtype=np.min_scalar_type(total))
                self._leave_out(samples[out], reason)
                self.samples, self._shape_of = samples[~out], self._shape_of[~out]
                if out.all():
                    raise ShardpipeError(f"No picture is left. {' '.join(self.left_out)}")

    def _leave_out(self, samples: Ints, reason: str) -> None:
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
        return shapes if self.samples is None else shapes[self.samples]


def _all_arrays(choices: Choices) -> bool:
    return all(kind_of(extension) == "array" for extension in choices)
