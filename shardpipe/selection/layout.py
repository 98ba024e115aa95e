"""Which members are read for which keys of a batch, and which of them is the main image."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import (
    OWN_KEYS,
    BaseField,
    Boxes,
    Choices,
    Fields,
    Mask,
    ParsedFields,
    main_video,
    parse_fields,
)
from shardpipe.fields.array import Array, main_array
from shardpipe.geometry import Size
from shardpipe.job import ColumnRole, ColumnSpec
from shardpipe.manifest.main_image import Presence, main_image
from shardpipe.manifest.read import Roles

FIT_RECORD = "fit.json"  # the member beside an image that `pack --resize` has fitted

Columns = dict[ColumnSpec, Choices]


class Layout(NamedTuple):
    """The members that a stream reads, and what each is for."""

    columns: Columns
    picture: Choices  # the main image or video, which picks the bucket and the crop
    named: bool  # by `fields`, and not by default
    reads_picture: bool  # or, for boxes, needs its size
    array: Array | None = None  # the field that is the main image, if it is an `Array`

    @property
    def members(self) -> dict[str, Choices]:
        """The extensions of each batch key. A field with a star has none of its own."""
        return {c.name: own for c, own in self.columns.items() if c.role is ColumnRole.VALUE}

    @property
    def extensions(self) -> set[str]:
        """All that are read."""
        return {extension for choices in self.columns.values() for extension in choices}

    def as_pictures(self, shapes: Ints) -> Ints:
        """A table of stored shapes, with the main image's height and width as the first sides."""
        return self.array.as_pictures(shapes) if self.array else shapes

    def size_of(self, shape: Shape) -> Size | None:
        """The same for one shape. It is None for an array whose shape is unknown."""
        if self.array:
            shape = self.array.as_pictures(np.array([[len(shape), *shape, 0, 0]]))[0, 1:].tolist()
        return (shape[0], shape[1]) if shape[0] else None


def lay_out(
    fields: ParsedFields | None,
    extensions: Iterable[str],
    decode: bool,
    picture: Choices | None = None,
) -> Layout:
    """Name the members. `picture` is the main image by default: with None, that of one sample."""
    extensions = sorted(extensions)
    if picture is None:
        picture = main_image(Presence.of_sample(extensions))
    picture = tuple(extension for extension in picture if extension in extensions)
    if fields is None:
        return _lay_out_all(extensions, picture, decode)
    return _lay_out_fields(fields, extensions, picture, decode)


def recorded_fields(roles: Roles) -> dict[str, Mask | Boxes]:
    """By extension: how to read the members whose role `pack` has recorded."""
    fields: dict[str, Mask | Boxes] = {}
    for extension, role in roles.items():
        is_map = codec_for(extension).maskable  # a paired clip is not
        if role["kind"] == "mask" and is_map:
            fields[extension] = Mask(extension)
        elif role["kind"] == "depth" and is_map:
            fields[extension] = Mask(extension, fill=0)
        elif role["kind"] == "boxes":
            fields[extension] = Boxes(extension, format=role.get("format", ""))
    return fields


def with_masks(fields: Fields | ParsedFields, recorded: Mapping[str, BaseField]) -> ParsedFields:
    """Parse `fields`. Bare extensions that name only recorded masks stand for a `Mask`."""
    parsed = parse_fields(fields)
    for name, value in fields.items():
        if isinstance(value, str) and name != "image":
            masks = [m for m in map(recorded.get, parsed[name].choices) if isinstance(m, Mask)]
            if len(masks) == len(parsed[name].choices):
                parsed[name] = Mask(value, fill=masks[0].fill)
    return parsed


def has_boxes(fields: ParsedFields | None) -> bool:
    return any(isinstance(field, Boxes) for field in (fields or {}).values())


def videos_in(fields: ParsedFields) -> dict[str, BaseField]:
    """The main one first."""
    videos = [(name, field) for name, field in fields.items() if field.has_frames]
    return dict(sorted(videos, key=lambda pair: pair[0] != main_video(fields)))


def has_only_views(fields: ParsedFields) -> bool:
    """Whether there are `Picture` fields, and none that the stream's own crop applies to."""
    own = any(field.own_crop for field in fields.values())
    return own and not any(field.follows_crop for field in fields.values())


def _lay_out_all(extensions: list[str], picture: Choices, decode: bool) -> Layout:
    """Each member goes by its extension, but a main image that is decoded is "image"."""
    has_image = decode and bool(picture)
    columns: Columns = {ColumnSpec("image"): picture} if has_image else {}
    for extension in extensions:
        if has_image and extension in picture:
            continue
        if extension in OWN_KEYS or (has_image and extension == "image"):
            name = printable(extension)
            raise ShardpipeError(
                f'The member ".{name}" has the name of one of the batch\'s own keys. Rename it: '
                f'fields={{"my_{name}": "{name}", ...}}.'
            )
        role = ColumnRole.FIT if has_image and extension == FIT_RECORD else ColumnRole.VALUE
        columns[ColumnSpec(extension, role)] = (extension,)
    return Layout(columns, picture, False, picture in columns.values())


def _lay_out_fields(
    fields: ParsedFields, extensions: list[str], default: Choices, decode: bool
) -> Layout:
    columns: Columns = {}
    for name, field in fields.items():
        if field.is_pattern:
            columns[ColumnSpec(name)] = ()
            for extension in matches(field.choices, extensions):
                columns[ColumnSpec(name, ColumnRole.MATCH, extension)] = (extension,)
        else:
            columns[ColumnSpec(name)] = tuple(e for e in field.choices if e in extensions)
    members = {name: columns[ColumnSpec(name)] for name in fields}

    def precedence(name: str) -> tuple[bool, bool, bool]:
        return not fields[name].follows_crop, fields[name].is_annotation, name != "image"

    # An image that stays bytes, or that a user's function decodes, can still pick the bucket.
    names = [name for name, field in fields.items() if field.required and not field.own_size]
    names = [name for name in names if members[name] and all(map(is_spatial, members[name]))]
    names = [name for name in names if not isinstance(fields[name], Array)]
    main = main_video(fields) or main_array(fields) or min(names, key=precedence, default=None)
    picture = default if main is None else members[main]
    reads_picture = main is not None or has_boxes(fields)
    if decode and FIT_RECORD in extensions and reads_picture:
        columns[ColumnSpec(FIT_RECORD, ColumnRole.FIT)] = (FIT_RECORD,)
    array = fields.get(main or "")
    return Layout(
        columns, picture, True, reads_picture, array if isinstance(array, Array) else None
    )


def matches(patterns: Choices, extensions: Iterable[str]) -> list[str]:
    """The extensions that match, with "2.jpg" before "10.jpg"."""
    pattern = "|".join(re.escape(choice).replace(r"\*", ".*") for choice in patterns)
    found = [e for e in extensions if re.fullmatch(pattern, e) and e != FIT_RECORD]
    return sorted(found, key=lambda e: (re.sub("[0-9]+", lambda run: run[0].zfill(20), e), e))
