"""The arguments that say how rows become a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardpipe.codecs.base import Codec
from shardpipe.codecs.table import codec_for
from shardpipe.crops import CROP_CLASSES, Crop, CropArgument, crop_of
from shardpipe.decode.settings import Decode, OnError, Skip
from shardpipe.errors import ShardpipeError, one_of, warn
from shardpipe.fields import Collate, Field, Fields, ParsedFields, Picture, Video, parse_fields
from shardpipe.schedule.grouping import Grouping
from shardpipe.schedule.rows import Sample


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become a batch. It is the same for every job of a stream."""

    decode: Decode | None
    crop: Crop
    flip: bool
    fields: ParsedFields  # empty if every member is read under its own extension
    transform: Callable[[Sample], Sample] | None
    batch_transform: Callable[[Sample], Any] | None
    skip: Skip | None
    training: bool = True  # whether a clip's start is drawn from the seed, or is its middle
    measured: str | None = None  # the field or column that `Buckets.by` names
    valid_only: bool = False  # a batch that has a valid row has no others, for a trainer's model
    _codecs: dict[tuple[str, str], Codec] = field(default_factory=dict, init=False)

    @classmethod
    def from_arguments(
        cls,
        grouping: Grouping,
        *,
        decode: bool | Decode,
        crop: CropArgument,
        flip: bool,
        fields: Fields | None,
        transform: Callable[[Sample], Sample] | None,
        batch_transform: Callable[[Sample], Any] | None,
        on_error: OnError,
        training: bool = True,
    ) -> "Recipe":
        parsed = {} if fields is None else parse_fields(fields)
        one_of("flip", flip, True, False)
        _check_geometry(crop, flip, parsed, grouping)
        check_transform("transform", transform)
        check_transform("batch_transform", batch_transform)
        if isinstance(decode, Decode):
            decode.check(crop, parsed)
        else:
            one_of("decode", decode, True, False)
        if not isinstance(on_error, Skip):
            one_of("on_error", on_error, "raise", "skip")
        return cls(
            decode=decode if isinstance(decode, Decode) else Decode() if decode else None,
            crop=crop_of(crop),
            flip=bool(flip),
            fields=parsed,
            transform=transform,
            batch_transform=batch_transform,
            skip=on_error if isinstance(on_error, Skip) else Skip() if on_error == "skip" else None,
            training=training,
            measured=grouping.measured,
        )

    def flips(self, seed: int) -> bool:
        """Whether the visit with this seed is mirrored."""
        return self.flip and seed >> 63 == 1

    def codec(self, name: str, extension: str) -> Codec:
        """The one that decodes a member under a batch key."""
        if name not in self.fields:
            return codec_for(extension)
        if (name, extension) not in self._codecs:
            self._codecs[name, extension] = self.fields[name].codec(extension, name, self.fields)
        return self._codecs[name, extension]

    def absent(self, name: str) -> Any:
        """The value of a batch key in a sample that has no member for it."""
        if name not in self.fields:
            return None
        if self.fields[name].is_pattern:
            return []
        return self.fields[name].absent() if self.decode else None

    def collation(self, name: str) -> Collate | None:
        """How a field wants its column made, or None for the codec's own way."""
        if name not in self.fields:
            return None
        asked = self.fields[name].collation
        return asked if self.decode or not asked else "list"  # bytes cannot be stacked


def _check_geometry(crop: object, flip: bool, fields: ParsedFields, grouping: Grouping) -> None:
    """Refuse crops that would be dropped in silence."""
    if isinstance(crop, CROP_CLASSES) and not grouping.resizes:
        raise ShardpipeError(
            f'crop={type(crop).__name__}() needs a size to fit to, such as buckets=["224x224"].'
        )
    own = [name for name, field in fields.items() if isinstance(field, Picture)]
    followers = {name: field for name, field in fields.items() if field.follows_crop}
    if not own or any(isinstance(field, Field | Video) for field in followers.values()):
        return
    if followers:
        raise ShardpipeError(
            f'fields: "{next(iter(followers))}" follows the main picture, not the Picture '
            f'"{own[0]}". Make that a plain field, and give the stream its size and crop, as '
            'buckets=["224x224"].'
        )
    if flip or crop != "center":
        warn(f'The stream\'s crop and flip do nothing to "{own[0]}". Give them to its Picture.')


def check_transform(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise ShardpipeError(f"{name} must be a function or None, not {function!r}.")
