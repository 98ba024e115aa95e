"""The `fields` argument goes in. For each key of a batch, its members and their codec come out.

A new kind of field is a subclass of `BaseField`. Naming it in `FIELD_CLASSES` lets the commands'
`--field` take it too.

base         what other code may ask of any field, and the plain `Field`
annotations  `Mask` and `Boxes`, which move with the main image
array        `Array`, a raster or a volume
images       `Picture` and `Video`
audio        `Audio`
"""

from collections.abc import Mapping

from shardpipe.codecs.base import Shape
from shardpipe.errors import ShardpipeError
from shardpipe.fields.annotations import Boxes, Mask
from shardpipe.fields.array import Array
from shardpipe.fields.audio import Audio
from shardpipe.fields.base import WITH_LENGTHS, BaseField, Choices, Collate, Field, ParsedFields
from shardpipe.fields.images import Picture, Video
from shardpipe.geometry import Size

__all__ = [
    "Array",
    "Audio",
    "BaseField",
    "Boxes",
    "Choices",
    "Collate",
    "Field",
    "Mask",
    "ParsedFields",
    "Picture",
    "Video",
]

GEOMETRY_KEYS = ("original_size", "target_size", "crop_top_left")
OWN_KEYS = ("__key__", "__url__", "valid", "flipped", *GEOMETRY_KEYS)
FIELD_CLASSES = Field, Mask, Picture, Boxes, Video, Audio, Array

Fields = Mapping[str, str | BaseField]  # as a user gives them


def parse_fields(fields: object) -> dict[str, BaseField]:
    """Read the `fields` argument."""
    example = '{"image": "jpg;png", "caption": "txt"}'
    if not isinstance(fields, Mapping):
        raise ShardpipeError(f"fields maps names to extensions, as {example}, not {fields!r}.")
    parsed = {}
    for name, value in fields.items():
        field = value if isinstance(value, BaseField) else Field(value)
        if name in OWN_KEYS:
            raise ShardpipeError(f'fields: "{name}" is a key of every batch. Pick another name.')
        if isinstance(field.extensions, BaseField):
            raise ShardpipeError(
                f'fields: "{name}" has one field inside another. Each takes extensions, such as '
                '"jpg". Do any further work in a transform.'
            )
        if not isinstance(name, str) or not field.choices:
            raise ShardpipeError(
                f"fields: {name!r}: {field.extensions!r} is not of the form {example}."
            )
        if field.collation in WITH_LENGTHS and f"{name}_length" in fields:
            raise ShardpipeError(
                f'fields: collating "{name}" adds the key "{name}_length". Pick another name for '
                "it."
            )
        for key in (f"{name}_{suffix}" for suffix in field.added_keys):
            if key in fields:
                raise ShardpipeError(
                    f'fields: "{name}" adds the key "{key}". Pick another name for it.'
                )
        field.check(name)
        parsed[name] = field
    return parsed


def has_video(fields: Fields | ParsedFields | None) -> bool:
    """Whether the index must have the shapes of videos. `fields` need not be parsed yet."""
    values = fields.values() if isinstance(fields, Mapping) else ()
    return any(isinstance(field, BaseField) and field.has_frames for field in values)


def has_audio(fields: ParsedFields) -> bool:
    return any(field.has_sound for field in fields.values())


def main_video(fields: ParsedFields) -> str | None:
    """The `Video` field that picks the bucket: the one named "video", or else the first.

    One with a size of its own comes last.
    """
    names = [name for name, field in fields.items() if field.has_frames]
    return min(names, key=lambda n: (not fields[n].follows_crop, n != "video"), default=None)


def explain_stretch(name: str, field: BaseField | None, size: Size, main: Size) -> str:
    """Why a member of another aspect ratio cannot follow the main image, and the ways on."""
    return (
        f'"{name}" is {size[1]}x{size[0]}, and would be stretched over a main picture of '
        f"{main[1]}x{main[0]}. {(field or BaseField).stretch_advice}"
    )


def explain_left_behind(name: str, shape: Shape, main: Size) -> str:
    """Why an array that lies over the main picture is refused, and the ways on."""
    return (
        f'"{name}", of shape {shape}, lies over the picture of {main[1]}x{main[0]}, and would not '
        "follow its crop and flip. An npy follows them as a Mask or an Array, and an array inside "
        "npz or safetensors as Mask(..., path=NAME). To get it as it is, and move it yourself by "
        '"affine" if need be, pass Field(..., as_stored=True).'
    )
