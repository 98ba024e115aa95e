"""The columns that the index itself gives. They are worked out as they are read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.table import is_clip, is_spatial, preference
from shardpipe.codecs.video.timing import clip_columns
from shardpipe.manifest.columns import Cells, Where
from shardpipe.manifest.read import FieldTable, Ints, Manifest

ColumnReader = Callable[[Where], Cells]  # by the manifest's numbers of samples


def built_in_columns(manifest: Manifest) -> dict[str, ColumnReader]:
    """The sizes are those of a sample's clip or else of its main picture, upright."""
    shaped = {name: field for name, field in manifest.fields.items() if field.shape is not None}
    clips = sorted(filter(is_clip, shaped), key=lambda name: ("." in name, name))
    pictures = sorted(filter(is_spatial, shaped), key=preference)
    fields, sides = [shaped[name] for name in clips + pictures], manifest.shape_sides
    by_shape = {"width": sides[:, 1], "height": sides[:, 0]}
    by_shape |= clip_columns(sides) if clips else {}
    columns: dict[str, ColumnReader] = {
        name: partial(_of_shape, len(manifest), fields, values) for name, values in by_shape.items()
    }
    return columns | {"bytes": partial(_bytes, manifest)}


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
