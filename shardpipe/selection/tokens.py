"""The tokens that a sample's images and videos come to under `NativeSize`, from the index alone."""

from collections.abc import Iterator

import numpy as np

from shardpipe.arrays import CHUNK, Ints
from shardpipe.codecs.table import is_spatial
from shardpipe.codecs.video.timing import most_frames
from shardpipe.crops import Crop, NativeSize
from shardpipe.fields import BaseField, Choices, ParsedFields, main_video
from shardpipe.fields.array import main_array
from shardpipe.job import ColumnRole
from shardpipe.manifest.view import View
from shardpipe.selection.grouping import shape_numbers
from shardpipe.selection.layout import Layout, recorded_fields

MAX_TOKENS = (1 << 32) - 1  # a sample with more counts as so many


def image_tokens(view: View, layout: Layout, fields: ParsedFields, crop: Crop) -> Ints:
    """For each sample of a view, the sum over its images and videos. Other crops give zeros."""
    if not isinstance(crop, NativeSize):
        return np.broadcast_to(np.uint32(0), len(view))
    fields = fields or recorded_fields(view.manifest.roles)
    table, video = view.manifest.shape_table().astype(np.int64), main_video(fields)
    table = np.pad(table, [(0, 0), (0, max(0, 3 - table.shape[1]))])
    array = main_array(fields)
    sides, total = table[:, 1:], np.zeros(len(view), np.uint32)
    for name, choices in _counted_columns(layout, fields):
        sizes = layout.as_pictures(table) if name == array else table
        frame_tokens = crop.tokens(sizes[:, 1:3])  # [shape]
        shape_of = timed_by = shape_numbers(view, choices)
        steps: Ints = np.ones(len(sides), np.int64)  # [shape]: the tokens along time
        if video and (field := fields.get(name)) and field.has_frames:
            if name != video and field.fps in (None, "fit"):  # it keeps to the main video's times
                field, timed_by = fields[video], shape_numbers(view, layout.members[video])
            steps = crop.time_steps(most_frames(sides, field.fps))
        for start in range(0, len(view), CHUNK):
            part = slice(start, start + CHUNK)
            own = frame_tokens.take(shape_of[part]) * steps.take(timed_by[part])
            total[part] = np.minimum(total[part] + own, MAX_TOKENS)
    return total


def is_counted(fields: ParsedFields, name: str, extension: str) -> bool:
    """Whether a member adds to its sample's length. An `Array` does if it is the main image."""
    return has_tokens(fields.get(name), extension) or name == main_array(fields)


def has_tokens(field: BaseField | None, extension: str) -> bool:
    """Whether a member is an image or a video that `NativeSize` gives a size of its own."""
    if field is None:
        return is_spatial(extension)
    return field.follows_crop and (field.has_frames or (field.is_plain and is_spatial(extension)))


def _counted_columns(layout: Layout, fields: ParsedFields) -> Iterator[tuple[str, Choices]]:
    for column, choices in layout.columns.items():
        own = tuple(e for e in choices if is_counted(fields, column.name, e))
        if own and column.role in (ColumnRole.VALUE, ColumnRole.MATCH):
            yield column.name, own
