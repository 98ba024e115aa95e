"""`buckets=Packs(...)`: the length of each sample, from the index, and which are too long."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Ints
from shardpipe.codecs.base import Shape
from shardpipe.crops import Crop
from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import ParsedFields
from shardpipe.manifest.view import View
from shardpipe.plan.packs import Packs
from shardpipe.plan.population import Population
from shardpipe.selection.grouping import ByLengthOf, Refusals
from shardpipe.selection.layout import Layout
from shardpipe.selection.tokens import image_tokens

MAX_LISTED = 1 << 20  # up to this, every length is a shape, which spares a sort of all samples
_NEGATIVE, _MISSING = -1, -2  # in place of a length


class InPacks(ByLengthOf):
    """One bucket for all. A sample's shape has one side: its length, with its images' tokens."""

    budget: int

    def __init__(self, fields: ParsedFields, packs: Packs, crop: Crop) -> None:
        if packs.by is None and not crop.keeps_whole:
            raise ShardpipeError(
                "Packs(None, ...) counts only the tokens of images, and so needs a crop that gives "
                "them some, such as crop=NativeSize(28). Or name the field or column to count."
            )
        super().__init__(fields, packs.by)
        self._fields, self._crop, self.budget = fields, crop, packs.budget
        self.rule = f"packs of {packs.budget}" + (f", {crop!r}" if crop.keeps_whole else "")

    def shapes(self, view: View, layout: Layout, decode: bool) -> tuple[Ints, Ints]:
        if self.measured:
            shape_of, shapes = super().shapes(view, layout, decode)
        else:
            shape_of, shapes = np.broadcast_to(np.uint8(0), len(view)), np.array([[1, 0]])
        own = np.where(shapes[:, 0] > 0, shapes[:, 1].astype(np.int64), _MISSING)  # [shape]
        if self._optional:
            own[own == _MISSING] = 0
        images = image_tokens(view, layout, self._fields, self._crop)
        if not (self.measured or images.any()):
            raise ShardpipeError(
                "Packs(None, ...) counts only the tokens of images, and no field is an image or a "
                "video that NativeSize applies to. Name the field or column to count."
            )
        lengths = np.empty(len(view), np.int32)
        for start in range(0, len(view), CHUNK):
            part = slice(start, start + CHUNK)
            some = own.take(shape_of[part])
            lengths[part] = np.where(some < 0, some, some + images[part]).clip(max=self.budget + 1)
        return _as_shapes(lengths)

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.packed(shape_of, shapes[:, 1].clip(0, self.budget), self.budget)

    def refusals(self, shapes: Ints) -> Refusals:
        too_long = f"it is longer than the budget of a pack, {self.budget:,}"
        return super().refusals(shapes) | {too_long: shapes[:, 1] > self.budget}

    def digest(self, population: Population) -> bytes:
        digest = hashlib.sha256()
        for start in range(0, len(population), CHUNK):
            digest.update(population.lengths(slice(start, start + CHUNK)).astype("<u4").data)
        return digest.digest()

    def bucket_of(self, sides: Shape) -> Any:
        raise NotImplementedError("only a plan can pack")

    def _of_numbers(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        lengths = np.empty(len(values), np.int32)
        for start in range(0, len(values), CHUNK):
            some = values[start : start + CHUNK].astype(np.float64)
            some = np.where(some < 0, _NEGATIVE, some.clip(max=self.budget + 1))
            some[np.isnan(some)] = _MISSING
            if len(fractions := some[some % 1 > 0]):
                raise self._error(
                    f"counts whole tokens, and that column has {fractions[0]:g}. Add one in the "
                    'unit of the budget: data.with_column("length", np.ceil(...)).'
                )
            lengths[start : start + CHUNK] = some
        return _as_shapes(lengths)

    def _error(self, rest: str) -> ShardpipeError:
        return ShardpipeError(printable(f'Packs("{self.measured}", ...) {rest}'))


def _as_shapes(lengths: Ints) -> tuple[Ints, Ints]:
    """The number of each length's shape, and the table of shapes. It uses up `lengths`."""
    if (longest := int(lengths.max())) < MAX_LISTED:
        distinct = np.arange(_MISSING, longest + 1)
        lengths -= _MISSING
    else:
        distinct, lengths = np.unique(lengths, return_inverse=True)
    shape_of = lengths.astype(np.min_scalar_type(len(distinct)))
    has_length = distinct != _MISSING
    return shape_of, np.column_stack([has_length, distinct * has_length]).astype(np.int64)
