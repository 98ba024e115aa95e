"""Which members are read for which keys of a batch, and which of them is the main picture."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import (
    OWN_KEYS,
    BaseField,
    Boxes,
    Choices,
    Field,
    Fields,
    Mask,
    ParsedFields,
    Picture,
    Video,
    main_video,
    parse_fields,
)
from shardpipe.manifest.main_image import Presence, main_image
from shardpipe.manifest.read import Roles

FIT_RECORD = "fit.json"  # beside a picture that `pack --resize` has fitted; it is no batch key
MATCH = "\0"  # in the name of a column, between a field's name and an extension that it matches


class Layout(NamedTuple):
    """The members that a stream reads, and their names.

    A field with a star has a column with no member, and then one for each extension that matches.
    """

    members: dict[str, Choices]  # by column: mostly, by batch key
    picture: Choices  # the main picture or clip, which picks the bucket and the crop
    named: bool  # by `fields`, and not by default
    reads_picture: bool  # or, for boxes, needs its size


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
    if fields is not None:
        return _named(fields, extensions, picture, decode)

    members: dict[str, Choices] = {"image": picture} if decode and picture else {}
    for extension in extensions:
        if extension in OWN_KEYS or (extension in members and extension not in picture):
            name = printable(extension)
            raise ShardpipeError(
                f'The member ".{name}" has the name of one of the batch\'s own keys. Rename it: '
                f'fields={{"my_{name}": "{name}", ...}}.'
            )
        if not (decode and extension in picture):
            members[extension] = (extension,)
    return Layout(members, picture, False, picture in members.values())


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


def matches(patterns: Choices, extensions: Iterable[str]) -> list[str]:
    """The extensions that match, with "2.jpg" before "10.jpg"."""
    pattern = "|".join(re.escape(choice).replace(r"\*", ".*") for choice in patterns)
    found = [e for e in extensions if re.fullmatch(pattern, e) and e != FIT_RECORD]
    return sorted(found, key=lambda e: (re.sub("[0-9]+", lambda run: run[0].zfill(20), e), e))


def has_boxes(fields: ParsedFields | None) -> bool:
    return any(isinstance(field, Boxes) for field in (fields or {}).values())


def videos_in(fields: ParsedFields) -> dict[str, Video]:
    """The main one first."""
    videos = [(name, field) for name, field in fields.items() if isinstance(field, Video)]
    return dict(sorted(videos, key=lambda pair: pair[0] != main_video(fields)))


def has_only_views(fields: ParsedFields) -> bool:
    """Whether there are `Picture` fields, and none that the stream's own crop applies to."""
    own = any(isinstance(field, Picture) for field in fields.values())
    return own and not any(field.follows_crop for field in fields.values())


def _named(fields: ParsedFields, extensions: list[str], default: Choices, decode: bool) -> Layout:
    members: dict[str, Choices] = {}
    for name, field in fields.items():
        if field.is_pattern:
            found = matches(field.choices, extensions)
            members |= {name: ()} | {f"{name}{MATCH}{e}": (e,) for e in found}
        else:
            members[name] = tuple(choice for choice in field.choices if choice in extensions)

    def precedence(name: str) -> tuple[bool, bool, bool]:
        return not fields[name].follows_crop, isinstance(fields[name], Mask), name != "image"

    # A picture that stays bytes, or that a user's function decodes, can still pick the bucket.
    names = [n for n, field in fields.items() if isinstance(field, Field | Mask) and field.required]
    names = [name for name in names if members[name] and all(map(is_spatial, members[name]))]
    main = main_video(fields) or min(names, key=precedence, default=None)
    picture = default if main is None else members[main]
    reads_picture = main is not None or has_boxes(fields)
    if decode and FIT_RECORD in extensions and reads_picture:
        members[FIT_RECORD] = (FIT_RECORD,)
    return Layout(members, picture, True, reads_picture)
