"""The columns that the index itself gives. They are worked out as they are read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.table import is_clip, is_spatial, preference
from shardpipe.codecs.video.timing import are_clips, clip_columns
from shardpipe.manifest.columns import Cells, Where
from shardpipe.manifest.main_image import Extensions, Presence, main_clip, main_image
from shardpipe.manifest.read import FieldTable, Manifest

ColumnReader = Callable[[Where], Cells]  # by the manifest's numbers of samples


def main_members(manifest: Manifest) -> Extensions:
    """A sample's first of these is its clip, or else its main image."""
    presence = Presence.of_manifest(manifest)
    return main_clip(presence) + main_image(presence, but=manifest.roles)


def built_in_columns(manifest: Manifest) -> dict[str, ColumnReader]:
    """The sizes are those of a sample's clip or else of its main image, upright."""
    others = sorted((e for e in manifest.fields if is_clip(e) or is_spatial(e)), key=_rank)
    tables = (manifest.fields[e] for e in dict.fromkeys([*main_members(manifest), *others]))
    fields, sides = [field for field in tables if field.shape is not None], manifest.shape_sides
    by_shape = {"width": sides[:, 1], "height": sides[:, 0]}
    moving = are_clips(sides)
    if moving.any() and any(moving[field.shape].any() for field in fields):
        by_shape |= clip_columns(sides)
    columns: dict[str, ColumnReader] = {
        name: partial(_of_shape, len(manifest), fields, values) for name, values in by_shape.items()
    }
    return columns | {"bytes": partial(_bytes, manifest)}


def _rank(extension: str) -> tuple[Any, ...]:
    return (0, "." in extension, extension) if is_clip(extension) else (1, preference(extension))


def _of_shape(length: int, fields: list[FieldTable], by_shape: NDArray[Any], where: Where) -> Cells:
    shapes: Ints = np.zeros(_count(length, where), np.uint8)  # shape 0 is none
    for field in fields:
        assert field.shape is not None
        shapes = np.where(shapes, shapes, _for_samples(field, field.shape, length, where))
    return Cells("number", by_shape[shapes], shapes > 0)


def _bytes(manifest: Manifest, where: Where) -> Cells:
    total = np.zeros(_count(len(manifest), where), np.int64)
    for field in manifest.fields.values():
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
