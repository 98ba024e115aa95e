"""`Buckets.by`: samples sorted by a field or a column that the user names."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.fields import Choices, ParsedFields
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.lengths import Edges, bucket_numbers
from shardpipe.plan.population import Population
from shardpipe.schedule.grouping.base import Bucket, Refusals, Ungrouped
from shardpipe.schedule.layout import MATCH, Layout

if TYPE_CHECKING:
    from shardpipe.schedule.selection import Selection


class ByName(Ungrouped):
    """A bucket for each stored shape of a field. Pictures are left as with `buckets=None`."""

    rule = "by shape"
    measured: str

    def __init__(self, fields: ParsedFields, name: str) -> None:
        super().__init__(fields)
        self.measured = name
        self._optional = name in fields and not fields[name].required

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.stored(shape_of, shapes)

    def bucket_of(self, sides: Shape) -> Bucket:
        return Bucket(sides)

    def refusals(self, shapes: Ints) -> Refusals:
        reason = f'it has no single array in "{self.measured}" to be grouped by'
        return {} if self._optional else {reason: shapes[:, 0] == 0}

    def sorted_by(self, layout: Layout, decode: bool) -> list[Choices]:
        choices = layout.members.get(self.measured, ())
        return [choices] if self._can_measure(choices) else []

    def combined(self, stored: list[Ints]) -> Ints:
        return stored[0]

    def shapes(self, selection: "Selection", sorted_by: list[Choices]) -> tuple[Ints, Ints]:
        name, manifest = self.measured, selection.manifest
        if not sorted_by:
            raise self.unknown(selection.members)
        for extension in sorted_by[0]:
            if codec_for(extension).has_tensors and manifest.fields[extension].shape is None:
                raise ShardpipeError(
                    printable(
                        f'Buckets.by("{name}") needs the shapes of the .{extension} members, and '
                        f"{manifest} has none. If each holds exactly one tensor, run `shardpipe "
                        "index` again. Otherwise, group by a column."
                    )
                )
        return super().shapes(selection, sorted_by)

    def unknown(self, members: Mapping[str, Choices]) -> ShardpipeError:
        """The error for a name that cannot be grouped by."""
        arrays = [n for n, own in members.items() if MATCH not in n and self._can_measure(own)]
        return ShardpipeError(
            printable(
                f'Buckets.by("{self.measured}") names no field of npy, npz or safetensors. Those '
                f"that are read: {abridge(arrays) or 'none'}."
            )
        )

    def _can_measure(self, choices: Choices) -> bool:
        return bool(choices) and all(codec_for(extension).is_probed for extension in choices)


class ByLength(ByName):
    """A bucket for each edge. A sample's length is the first side of its shape."""

    def __init__(self, fields: ParsedFields, name: str, edges: Edges) -> None:
        super().__init__(fields, name)
        self.tiers = self._edges = edges
        self.rule = f"{len(edges)} edges, {derive(json.dumps(list(map(float, edges)))):016x}"

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.by_length(shape_of, self._numbers(shapes), self._edges)

    def bucket_of(self, sides: Shape) -> Bucket:
        (number,) = bucket_numbers(self._edges, np.array(sides[:1])).tolist()
        return self.bucket(min(number, len(self._edges) - 1))

    def bucket(self, number: int) -> Bucket:
        return Bucket(number, tier=number, edge=self._edges[number])

    def refusals(self, shapes: Ints) -> Refusals:
        reason = f'its "{self.measured}" is past the last edge, {self._edges[-1]:,}'
        return super().refusals(shapes) | {reason: self._numbers(shapes) == len(self._edges)}

    def lengths(self, selection: "Selection") -> NDArray[Any]:
        """Of each sample of a finished selection."""
        return np.asarray(selection.manifest.shape_sides[selection.population.shape_of, 0])

    def _numbers(self, shapes: Ints) -> Ints:
        return bucket_numbers(self._edges, shapes[:, 1])

    def _can_measure(self, choices: Choices) -> bool:
        return super()._can_measure(choices) and not any(codec_for(e).spatial for e in choices)
