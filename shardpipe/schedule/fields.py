"""Which members become which keys of a batch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardpipe.codecs.base import Codec
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.table import codec_for, is_spatial, preference
from shardpipe.errors import ShardpipeError, printable

GEOMETRY_KEYS = ("original_size", "target_size", "crop_top_left")
OWN_KEYS = ("__key__", "__url__", "valid", "flipped", *GEOMETRY_KEYS)
FIT_RECORD = "fit.json"  # beside a picture that `pack --resize` has fitted; it is no batch key

Choices = tuple[str, ...]  # extensions, of which a sample's first is taken


@dataclass(frozen=True)
class Mask:
    """A field whose values must stay intact: `fields={"image": "jpg", "seg": Mask("seg.png")}`.

    It gets the main picture's scale, crop and flip, by nearest neighbour, and comes as
    `[B, C, H, W]` of the stored values. A palette gives its indices, and 16 bits give `int32`.

    Args:
        extensions: Of a picture, or of an npy that is `[H, W]` or `[H, W, C]`. Several are joined
            by ";", and a sample gives the first that it has.
    """

    extensions: str

    def codec(self, extension: str) -> Codec:
        return MaskOf(codec_for(extension))


Fields = Mapping[str, str | Mask]


class Layout(NamedTuple):
    """The members that a stream reads, and their names."""

    members: dict[str, Choices]  # by batch key
    picture: Choices  # the main picture, which picks the bucket and the crop
    named: bool  # by `fields`, and not by default

    @property
    def reads_picture(self) -> bool:
        return self.picture in self.members.values()


def parse_fields(fields: object) -> dict[str, Choices]:
    """Read the `fields` argument."""
    example = '{"image": "jpg;png", "caption": "txt"}'
    if not isinstance(fields, Mapping):
        raise ShardpipeError(f"fields maps names to extensions, as {example}, not {fields!r}.")
    parsed = {}
    for name, value in fields.items():
        text = value.extensions if isinstance(value, Mask) else value
        if name in OWN_KEYS:
            raise ShardpipeError(f'fields: "{name}" is a key of every batch. Pick another name.')
        if not isinstance(name, str) or not isinstance(text, str) or not text.strip(" .;"):
            raise ShardpipeError(f"fields: {name!r}: {text!r} is not of the form {example}.")
        parsed[name] = tuple(filter(None, (part.strip(" .").lower() for part in text.split(";"))))
        if isinstance(value, Mask) and not all(codec_for(e).maskable for e in parsed[name]):
            raise ShardpipeError(
                f'fields: the mask "{name}" must be a picture or an npy: {text!r}.'
            )
    return parsed


def masks_in(fields: Fields | None) -> frozenset[str]:
    return frozenset(name for name, value in (fields or {}).items() if isinstance(value, Mask))


def lay_out(
    fields: dict[str, Choices] | None,
    extensions: Iterable[str],
    decode: bool,
    together: Callable[[str, str], bool],
    masks: frozenset[str] = frozenset(),
) -> Layout:
    """Name the members. `together` says whether any sample has both of two extensions."""
    extensions = sorted(extensions)
    picture = _main_picture(extensions, together)
    if fields is not None:
        names = sorted(fields, key=lambda name: (name in masks, name != "image"))
        pictures = (fields[n] for n in names if all(map(is_spatial, fields[n])))
        picture = next(pictures, picture)
        fitted = decode and FIT_RECORD in extensions and picture in fields.values()
        return Layout(fields | ({FIT_RECORD: (FIT_RECORD,)} if fitted else {}), picture, True)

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
    return Layout(members, picture, False)


def _main_picture(extensions: list[str], together: Callable[[str, str], bool]) -> Choices:
    """Formats that take turns are one picture. A `png` beside a `jpg` is a second one."""
    chosen: list[str] = []
    for extension in sorted(filter(is_spatial, extensions), key=preference):
        if not any(together(extension, other) for other in chosen):
            chosen.append(extension)
    return tuple(chosen)
