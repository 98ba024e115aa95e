"""`Buckets.by`: samples sorted by a field or a column that the user names."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.fields import Choices, ParsedFields
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.lengths import Edges, bucket_numbers
from shardpipe.plan.population import CHUNK, Population
from shardpipe.schedule.grouping.base import Bucket, Refusals, Ungrouped
from shardpipe.schedule.layout import MATCH, Layout
from shardpipe.schedule.precomputed import holds_scalars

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
        reason = f'it has no single array or number in "{self.measured}" to be grouped by'
        return {} if self._optional else {reason: shapes[:, 0] == 0}

    def sorted_by(self, layout: Layout, decode: bool) -> list[Choices]:
        choices = layout.members.get(self.measured, ())
        return [choices] if self._can_measure(choices) else []

    def combined(self, stored: list[Ints]) -> Ints:
        return stored[0]

    def shapes(self, selection: "Selection", sorted_by: list[Choices]) -> tuple[Ints, Ints]:
        is_column = self.measured in selection.columns
        if is_column and sorted_by and not holds_scalars(selection.manifest, sorted_by[0]):
            raise self._error(
                "names both a column and an array field. Give the field another name in fields=, "
                "and then name the one that you mean."
            )
        if is_column:
            return self._of_column(selection.column(self.measured))
        if not sorted_by:
            members = selection.members.items()
            arrays = [name for name, own in members if MATCH not in name and self._can_measure(own)]
            raise self._error(
                "names no column, and no field of npy, npz or safetensors. The columns are "
                f"{abridge(list(selection.columns), 30)}. Such fields: "
                f"{abridge(arrays) or 'none'}. A value in each sample's JSON becomes a column with "
                "`shardpipe index --column json.NAME`."
            )
        for extension in sorted_by[0]:
            lacks_shapes = selection.manifest.fields[extension].shape is None
            if codec_for(extension).has_tensors and lacks_shapes:
                raise self._error(
                    f"needs the shapes of the .{extension} members, and {selection.manifest} has "
                    "none. Run `shardpipe index` again."
                )
        return super().shapes(selection, sorted_by)

    def _of_column(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        raise self._error("names a column, and so needs edges, such as edges=[64, 128, 512].")

    def _error(self, rest: str) -> ShardpipeError:
        return ShardpipeError(printable(f'Buckets.by("{self.measured}") {rest}'))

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
        return super().refusals(shapes) | {
            f'its "{self.measured}" is negative, and so is no length': shapes[:, 1] < 0,
            reason: self._numbers(shapes) == len(self._edges),
        }

    def lengths(self, selection: "Selection") -> NDArray[Any]:
        """Of each sample of a finished selection."""
        if self.measured in selection.columns:
            return np.asarray(np.nan_to_num(selection.column(self.measured)))
        return np.asarray(selection.manifest.shape_sides[selection.population.shape_of, 0])

    def _of_column(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        """Durations are nearly all distinct, so a sample's edge stands for its length."""
        if values.dtype.kind not in "iuf":
            raise self._error(
                "needs lengths, and that column does not hold numbers. If it holds them as text, "
                'convert it: data.with_column("length", data.column(NAME).astype(float)).'
            )
        shapes = np.array([*([1, edge] for edge in self._edges), [1, np.inf], [1, -1], [0, 0]])
        shape_of = np.empty(len(values), np.min_scalar_type(len(shapes)))
        for start in range(0, len(values), CHUNK):
            some = values[start : start + CHUNK]
            numbers = np.where(some < 0, len(shapes) - 2, bucket_numbers(self._edges, some))
            shape_of[start : start + CHUNK] = np.where(np.isnan(some), len(shapes) - 1, numbers)
        return shape_of, shapes

    def _numbers(self, shapes: Ints) -> Ints:
        return bucket_numbers(self._edges, shapes[:, 1])

    def _can_measure(self, choices: Choices) -> bool:
        return super()._can_measure(choices) and not any(codec_for(e).spatial for e in choices)
