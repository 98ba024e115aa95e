"""A job's images decoded as one column, straight into the batch, with no object for each sample.

This serves the commonest job: one image a row, beside members that load by column. Like
`decode.columns`, it reports nothing. If a row is at fault, the job is made again by row.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.picture.fit import plan_picture
from shardpipe.codecs.table import has_pixels
from shardpipe.crops.resizing import CenterCrop, Letterbox, RandomResizedCrop, center_crop
from shardpipe.decode.columns import Columns, loads_by_column
from shardpipe.decode.patches import cut_sizes
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import group_by_bytes, size_keys_of
from shardpipe.fields import GEOMETRY_KEYS
from shardpipe.geometry import Geometry, Size
from shardpipe.job import ColumnRole, ColumnSpec, Job
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extents

# Each of these gives one geometry, from no more than a row's size and seed.
_CROPS = type(center_crop), RandomResizedCrop, CenterCrop, Letterbox


class ImageJob(NamedTuple):
    """A job, cut into its images and the rest."""

    whole: Job
    column: ColumnSpec
    size: Size  # of each row
    rest: Job

    @classmethod
    def of(cls, job: Job, recipe: Recipe) -> "ImageJob | None":
        """None unless each part of the job can be loaded by column."""
        rows = job.rows
        if not (recipe.decode and all(rows.sizes) and type(recipe.crop) in _CROPS):
            return None
        # Rows with columns of their own, or that are still to be checked, need a look at each.
        if rows.own_columns or not recipe.checked.issuperset(rows.columns):
            return None
        if not all(isinstance(column.contents, Extents) for column in rows.columns.values()):
            return None
        size = None if cut_sizes(rows, recipe.crop) else common_size(job, recipe)
        column = next((spec for spec in rows.columns if _has_images(job, spec, recipe)), None)
        names = {spec.name for spec in rows.columns}
        if not (size and column) or names & {*GEOMETRY_KEYS, "affine"}:
            return None
        others = {spec: members for spec, members in rows.columns.items() if spec != column}
        rest = job._replace(rows=replace(rows, sizes=[None] * len(rows), columns=others))
        are_values = all(spec.role is ColumnRole.VALUE for spec in others)
        return (
            cls(job, column, size, rest) if are_values and loads_by_column(rest, recipe) else None
        )

    def crop(self, recipe: Recipe, part: slice) -> list[Geometry]:
        """The geometry of some rows."""
        rows = self.whole.rows
        sizes: list[Any] = rows.sizes[part]
        seeds = rows.seeds[part]
        return list(map(recipe.crop, sizes, repeat(self.size), seeds, map(recipe.flips, seeds)))

    def decode(
        self, recipe: Recipe, reader: Reader, part: slice, geometries: list[Geometry], out: Any
    ) -> None:
        """Fill `out`, the memory of some rows."""
        assert recipe.decode
        background, profile = recipe.decode.background, recipe.decode.color_profile
        resizes = self.whole.target
        extents = Extents._make(own[part] for own in self.whole.rows.columns[self.column].contents)
        for group in group_by_bytes(extents.sizes):
            contents = reader.read_all(Extents._make(own[group] for own in extents))
            # Each step is done for all of a group before the next: see `Codec.begin`.
            fills = [
                plan_picture(data, Context(resizes and own, own.flipped, background, row, profile))[
                    1
                ]
                for data, own, row in zip(contents, geometries[group], out[group], strict=True)
            ]
            for fill in fills:
                fill()

    def join(
        self, recipe: Recipe, rest: Columns, geometries: Sequence[Geometry], out: NDArray[np.uint8]
    ) -> Columns:
        """All the columns, in the order that a sample has them."""
        images = {self.column.name: torch.from_numpy(PictureCodec().view(out))}
        keys = [size_keys_of(geometry, recipe) for geometry in geometries]
        values: dict[str, Any] = {name: [own[name] for own in keys] for name in keys[0]}
        every = rest.values | images
        values |= {spec.name: every[spec.name] for spec in self.whole.rows.columns}
        return Columns(values, rest.stacked | images)


def common_size(job: Job, recipe: Recipe) -> Size | None:
    """The size that all of a job's images will have, if that is known before they are read."""
    if sizes := cut_sizes(job.rows, recipe.crop):
        # A Mix may have tiles of several sizes, or beside whole images.
        is_alike = len(sizes) == 1 and all(job.rows.windows or ())
        return sizes.pop() if is_alike else None
    if job.target or len(set(job.rows.sizes)) > 1:
        return job.target
    extensions = (set(column.extensions) for column in job.rows.columns.values())
    spatial_columns = sum(any(e and has_pixels(e) for e in own) for own in extensions)
    return job.rows.sizes[0] if spatial_columns == 1 else None  # the index has only the main one's


def _has_images(job: Job, spec: ColumnSpec, recipe: Recipe) -> bool:
    if spec.role is not ColumnRole.VALUE or recipe.collation(spec.name):
        return False
    return all(
        own and not own.endswith(".gz") and type(recipe.codec(spec.name, own)) is PictureCodec
        for own in set(job.rows.columns[spec].extensions)
    )
